#!/usr/bin/env python3
"""The time from a kill until every rank has completed its next step, with 100 MB of state.

It needs root, since every job runs in the network namespaces of scripts/with-nodes.
"""

import argparse
import re
import shlex
import statistics
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
WITH_NODES = HERE.parents[1] / "scripts/with-nodes"

# The command of each node. FOLDER stands for a fresh folder.
Job = list[list[str]]


def cohort_jobs(build: Path) -> dict[str, Job]:
    run = [str(build / "bin/cohort"), "run", "--min-ranks=1"]
    rank = str(build / "bin/bench_elastic_rank")
    nodes = ["-n", "2", "--nnodes=2", "--master-addr=10.77.0.1"]
    jobs: dict[str, Job] = {}
    for case in ("level", "behind", "full"):
        jobs[f"shm, {case}"] = [[*run, "-n", "4", rank, "shm", "1", case]]
        replaced = ["--min-ranks=4", "--replace-ranks=1"]
        jobs[f"shm, {case}, waiting for a replacement"] = [
            [*run, "-n", "4", *replaced, rank, "shm", "1", case]
        ]
    for backend in ("gloo", "shm+gloo"):
        for victims, loss in (("1", "rank 0"), ("2", "node 0")):
            for case in ("level", "behind"):
                jobs[f"{backend} on two nodes, {loss}, {case}"] = [
                    [*run, *nodes, f"--node-rank={node}", rank, backend, victims, case]
                    for node in (0, 1)
                ]
    return jobs


def peer_jobs(torch: Path | None, horovod: Path | None) -> dict[str, Job]:
    script = str(HERE / "peer_rank.py")
    jobs: dict[str, Job] = {}
    if torch:
        flags = ["--nproc-per-node=4", "--max-restarts=1", "--master-addr=127.0.0.1"]
        jobs["torchrun"] = [[str(torch / "bin/torchrun"), *flags, script, "torchrun", "FOLDER"]]
    if horovod:
        hosts = ["-np", "4", "--min-np", "3", "-H", "localhost:3,127.0.0.1:1"]
        command = [str(horovod / "bin/python"), script, "horovod", "FOLDER"]
        jobs["Horovod"] = [[str(horovod / "bin/horovodrun"), "--gloo", *hosts, *command]]
    return jobs


def measure(job: Job) -> tuple[float, float | None]:
    """Returns the seconds of the recovery, and of the step after it if the job prints that."""
    with tempfile.TemporaryDirectory() as folder:
        lines = [
            shlex.join(["ip", "netns", "exec", f"node{node}", "timeout", "200", *command]) + " &"
            for node, command in enumerate(job)
        ]
        script = "\n".join([*lines, "wait"]).replace("FOLDER", shlex.quote(folder))
        output = subprocess.run(
            [WITH_NODES, "2", "env", "GLOO_SOCKET_IFNAME=wire", "sh", "-c", script],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        ).stdout
    killed, resumed, following = (
        [float(time) for time in re.findall(rf"{event} (\d+\.\d+)$", output, re.MULTILINE)]
        for event in ("killed", "resumed", "next")
    )
    if not killed or not resumed:
        raise RuntimeError(f"the job did not recover:\n{output}")
    return max(resumed) - min(killed), max(following) - max(resumed) if following else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=HERE.parents[1] / "build/release")
    parser.add_argument("--torch", type=Path, help="the prefix of an environment with PyTorch")
    parser.add_argument("--horovod", type=Path, help="that of one with Horovod, built with Gloo")
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--only", default="", help="a part of the names of the jobs to run")
    arguments = parser.parse_args()

    jobs = cohort_jobs(arguments.build.resolve()) | peer_jobs(arguments.torch, arguments.horovod)
    print("| Job | Median, s | Slowest, s | An ordinary step, s |\n| --- | --: | --: | --: |")
    for name, job in jobs.items():
        if arguments.only not in name:
            continue
        results = [measure(job) for _ in range(arguments.runs)]
        times = [time for time, _ in results]
        steps = [step for _, step in results if step is not None]
        step = f"{statistics.median(steps):.4f}" if steps else ""
        print(
            f"| {name} | {statistics.median(times):.3f} | {max(times):.3f} | {step} |", flush=True
        )


if __name__ == "__main__":
    main()
