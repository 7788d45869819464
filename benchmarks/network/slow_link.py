#!/usr/bin/env python3
"""Measures the collectives between network namespaces whose links are shaped to 1 Gbit/s.

It prints each contender's bytes on the links over the least possible, and its time over cohort's.
It needs root, iproute2, Open MPI and a release build. docs/gloo.md describes the method.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from cases import CASES, Case
from jobs import HERE, Job

ROOT = HERE.parent.parent
# The bucket holds one of the 64 kB packets that the kernel hands to an interface, and no more, so
# a link that has been idle gives little for free.
SHAPING = ["root", "tbf", "rate", "1gbit", "burst", "72kb", "latency", "50ms"]
# Each contender makes calls for about this many bytes in each round, and at least one.
BYTES_PER_ROUND = 8_000_000
TORCH_LACKS = ("all_gather_v", "gather_v", "scatter_v")


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)
    link_bytes: int = 0


def shape_links(node_count: int) -> None:
    """Limits what each node sends and, where there is a bridge, what each receives."""
    for node in range(node_count):
        add = ["qdisc", "add", "dev"]
        subprocess.run(["tc", "-n", f"node{node}", *add, "wire", *SHAPING], check=True)
        if node_count > 2:
            subprocess.run(["tc", *add, f"port{node}", *SHAPING], check=True)


def bytes_sent(node_count: int) -> int:
    """Unlike an interface's counter, the shaper's includes the headers of every Ethernet frame."""
    show = ["-s", "-j", "qdisc", "show", "dev", "wire"]
    outputs = [subprocess.check_output(["tc", "-n", f"node{n}", *show]) for n in range(node_count)]
    return sum(json.loads(output)[0]["bytes"] for output in outputs)


def measure(
    jobs: Sequence[Job], case: Case, size: int, rounds: int, calls: int
) -> dict[str, list[float]]:
    """For each contender: its median seconds, and its bytes over the least."""
    nodes = jobs[0].nodes
    root = len(nodes) - 1
    blocks = case.blocks(size, len(nodes))
    # The peers lack scaling, and MPI lacks the 16-bit types. They sum as many bytes of float32.
    tasks = [(jobs[0], case)] + [(job, Case(case.operation)) for job in jobs[1:]]
    tasks = [task for task in tasks if task[0].name != "torch" or case.operation not in TORCH_LACKS]
    results = {job.name: Result() for job, _ in tasks}
    for job, call in tasks:
        job.time(call, blocks, root, 1)
    for _ in range(rounds):
        for job, call in tasks:
            result = results[job.name]
            result.link_bytes -= bytes_sent(len(set(nodes)))
            for _ in range(max(BYTES_PER_ROUND // size // calls, 1)):
                result.seconds.append(job.time(call, blocks, root, calls))
            result.link_bytes += bytes_sent(len(set(nodes)))
    least = calls * case.least_bytes(blocks, nodes, root)
    return {
        name: [statistics.median(result.seconds), result.link_bytes / len(result.seconds) / least]
        for name, result in results.items()
    }


def start_jobs(options: argparse.Namespace, nodes: list[int], cleanup: ExitStack) -> list[Job]:
    """cohort's job comes first."""
    program = options.build / "bin/network_rank"
    backend = "gloo" if len(set(nodes)) == len(nodes) else "shm+gloo"
    jobs = [Job(backend, nodes, cleanup)]
    jobs[-1].start_ranks([program, backend], 29500)
    if options.torch_python is not None:
        jobs.append(Job("torch", nodes, cleanup))
        jobs[-1].start_ranks([options.torch_python, HERE / "torch_rank.py"], 29600)
    jobs.append(Job("mpi", nodes, cleanup))
    jobs[-1].start_mpirun([program, "direct-mpi"])
    return jobs


def print_row(cells: Sequence[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_table(options: argparse.Namespace, jobs: Sequence[Job]) -> None:
    ours, *peers = names = [job.name for job in jobs]
    sizes = ", ".join(f"{size / 1e6:g}" for size in options.sizes)
    print(f"Nodes with {options.inside} ranks. Each cell is for {sizes} MB.\n")
    titles = [f"{name} bytes / least" for name in names]
    titles += [f"{ours} ms", *(f"{peer} time / {ours}" for peer in peers)]
    print_row(["Call", *titles])
    print_row(["---"] * (len(titles) + 1))
    for case in CASES:
        if options.only and case.operation not in options.only:
            continue
        results = [
            measure(jobs, case, size, options.rounds, options.calls) for size in options.sizes
        ]
        cells = [[f"{r[name][1]:.2f}" for r in results if name in r] for name in names]
        cells.append([f"{r[ours][0] * 1e3:.1f}" for r in results])
        for peer in peers:
            cells.append([f"{r[peer][0] / r[ours][0]:.2f}" for r in results if peer in r])
        print_row([str(case), *(" ".join(cell) or "lacks it" for cell in cells)])
    print(flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--build", type=Path, default=ROOT / "build/release", help="cohort's build folder")
    add("--torch-python", type=Path, help="a Python that has PyTorch; without it, only MPI is run")
    add(
        "--nodes",
        nargs="+",
        default=["1,1", "2,2", "1,1,1", "1,1,1,1"],
        help="the layouts to measure, each as the number of ranks on every node",
    )
    add(
        "--sizes",
        nargs="+",
        type=int,
        default=[1_000_000, 5_300_000, 21_000_000],
        help="the bytes of a call's larger buffer",
    )
    add("--only", nargs="+", choices=sorted({case.operation for case in CASES}))
    add("--rounds", type=int, default=5, help="how often the contenders take turns")
    add("--calls", type=int, default=1, help="how many calls in a row are timed together")
    add("--inside", help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    if options.inside is None:
        for layout in options.nodes:
            namespaces = [str(ROOT / "scripts/with-nodes"), str(len(layout.split(",")))]
            if subprocess.call([*namespaces, sys.executable, *sys.argv, "--inside", layout]) != 0:
                sys.exit(1)
        return
    sizes = [int(size) for size in options.inside.split(",")]
    nodes = [node for node, size in enumerate(sizes) for _ in range(size)]
    shape_links(len(sizes))
    with ExitStack() as cleanup:
        print_table(options, start_jobs(options, nodes, cleanup))


if __name__ == "__main__":
    main()
