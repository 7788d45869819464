"""Fetches each MPI, builds versus_mpi with it, and runs that under the MPI's own launcher."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
NAMES = {
    "openmpi4": "Open MPI 4",
    "openmpi5": "Open MPI 5",
    "mpich5": "MPICH 5",
    "intel": "Intel MPI",
}


@dataclass(frozen=True)
class Sample:
    """The median seconds of one operation and size, in one run of versus_mpi."""

    peer: str
    round: int
    operation: str
    bytes: int
    mpi: float
    cohort: float
    distances: Sequence[float]
    """A cache line's time between the cores of ranks 0 and 1, before and after the calls."""


def output_of(command: Sequence[object], variables: Mapping[str, str]) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(
        words, env={**os.environ, **variables}, capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


class Mpi:
    """All that it fetches or builds goes in the folder `mpi` of cohort's build folder."""

    def __init__(self, name: str, build: Path) -> None:
        self.name = name
        self.program = build / "mpi" / name / "versus_mpi"
        self.program.parent.mkdir(parents=True, exist_ok=True)
        prefix = self.program.parent / "prefix"
        cache = (build / "CMakeCache.txt").read_text().splitlines()
        compiler = next(row.split("=", 1)[1] for row in cache if "CMAKE_CXX_COMPILER:" in row)
        self.variables = dict.fromkeys(("OMPI_CXX", "MPICH_CXX", "I_MPI_CXX"), compiler)
        self.variables |= {"UCX_NET_DEVICES": "lo", "OMPI_MCA_btl_tcp_if_include": "lo"}
        folders = [build / "lib"]
        if name == "openmpi4" and self._system_has_open_mpi_4():
            wrapper, self.launcher = "mpicxx.openmpi", "mpiexec.openmpi"
        else:
            output_of([ROOT / "scripts/fetch-mpi", name, prefix], {})
            wrapper, self.launcher = f"{prefix}/bin/mpicxx", f"{prefix}/bin/mpiexec"
            folders.append(prefix / "lib")
        if name == "intel":
            self.launcher += ".hydra"
            self.variables |= {"I_MPI_ROOT": str(prefix), "I_MPI_FABRICS": "shm"}
        sources = [*HERE.glob("*pp"), *(ROOT / "include/cohort").glob("*.h*")]
        newest = max(source.stat().st_mtime for source in sources)
        if self.program.exists() and self.program.stat().st_mtime > newest:
            return
        command: list[object] = [wrapper, "-std=c++20", "-O3", f"-I{ROOT}/include"]
        command += ["-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX", HERE / "versus_mpi.cpp"]
        command += [f"-L{build}/lib", "-lcohort", *(f"-Wl,-rpath,{path}" for path in folders)]
        output_of([*command, "-o", self.program], self.variables)

    @staticmethod
    def _system_has_open_mpi_4() -> bool:
        wrapper = shutil.which("mpicxx.openmpi")
        return wrapper is not None and "Open MPI 4" in output_of([wrapper, "--showme:version"], {})

    def run(self, ranks: int, round_number: int, arguments: Sequence[object]) -> list[Sample]:
        """Each rank is bound to a core, if there are enough."""
        binding = "core" if ranks <= len(os.sched_getaffinity(0)) else "none"
        flags = ["-launcher", "fork", "-localhost", "127.0.0.1"]
        if self.name.startswith("openmpi"):
            flags = ["--allow-run-as-root", "--oversubscribe"]
        if self.name == "openmpi4":
            flags += ["--mca", "oob_tcp_if_include", "lo"]
        if self.name != "intel":  # Intel's binds by itself.
            flags += ["--bind-to", binding]
        command = [self.launcher, *flags, "-n", ranks, self.program, *arguments]
        lines = output_of(command, self.variables).splitlines()
        return [
            Sample(self.name, round_number, **json.loads(line))
            for line in lines
            if line.startswith('{"operation"')
        ]
