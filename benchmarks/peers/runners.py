"""Starts each contender once, and returns its median seconds for each case."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

Times = dict[str, float]

HERE = Path(__file__).resolve().parent
DATA = "/usr/share/datasets/fashion-mnist"
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]


def output_of(command: Sequence[object], variables: Mapping[str, str] | None = None) -> str:
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    environment.update({"GLOO_SOCKET_IFNAME": "lo", "OMPI_MCA_btl_tcp_if_include": "lo"})
    environment.update(variables or {})
    words = [str(word) for word in command]
    done = subprocess.run(
        words, env=environment, capture_output=True, text=True, timeout=600, check=False
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def cases_in(output: str) -> Times:
    rows = [json.loads(line) for line in output.splitlines() if line.startswith('{"case"')]
    return {row["case"]: row["median_seconds"] for row in rows}


@dataclass
class Runners:
    programs: Path
    ignite: Path | None
    horovod: Path | None

    def collective(
        self,
        contender: str,
        sizes: Sequence[int],
        operation: str = "all_reduce",
        ranks: int = 2,
        element: str = "float32",
    ) -> Times:
        """Every contender runs under mpirun, which pins ranks except where Gloo needs a thread."""
        name = contender.removesuffix("-unchecked")
        pinned = ranks <= len(os.sched_getaffinity(0)) and "gloo" not in name
        launch = [*MPIRUN, "-n", ranks, "--bind-to", "core" if pinned else "none"]
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            program = [self.programs / "collective_bench", name, operation, element, folder, *sizes]
            variables = {} if name == contender else {"COHORT_CHECKS": "off"}
            return cases_in(output_of([*launch, *program], variables))

    def python_peer(self, task: str, *arguments: object, ranks: int = 2) -> Times:
        """Nothing if that peer's environment was not given."""
        prefix = self.ignite if task.startswith("ignite") else self.horovod
        if prefix is None:
            return {}
        launch: list[object] = [prefix / "bin/mpiexec", "-n", ranks, prefix / "bin/python"]
        if task.startswith("ignite"):
            launch = [prefix / "bin/torchrun", "--standalone", "--local-addr=127.0.0.1"]
            launch += [f"--nproc-per-node={ranks}"]
        return cases_in(output_of([*launch, HERE / "python_peers.py", task, *arguments]))

    def training(self, backend: str) -> Times:
        return cases_in(output_of([self.programs / "training_bench", backend]))

    def epoch(self, ranks: int) -> Times:
        output = output_of([self.programs / "fashion_mnist", "--backend", "shm", "--nproc", ranks])
        return {"epoch": statistics.median(map(float, re.findall(r"seconds=([\d.]+)", output)))}

    def start(self, backend: str | None) -> Times:
        """Whole processes: cohort's spawn on a backend, or else `mpirun -n 2 true`."""
        command: list[object] = [*MPIRUN, "-n", 2, "true"]
        if backend is not None:
            command = [self.programs / "spawn_bench", backend]
        times = []
        for _ in range(11):
            began = time.perf_counter()
            output_of(command)
            times.append(time.perf_counter() - began)
        return {"start": statistics.median(times)}

    def idle_share(self, ranks: int) -> float:
        return float(output_of([self.programs / "idle_bench", ranks]))
