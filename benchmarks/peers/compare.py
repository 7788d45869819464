#!/usr/bin/env python3
"""Runs cohort and its peers in turn, several rounds over, and prints their ratios.

A ratio is the peer's time over cohort's in one round, so above 1 cohort is faster. A cell has its
median over the rounds, and in brackets the lowest and the highest. benchmarks/mpi compares shm with
the MPIs, and benchmarks/network compares across nodes.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from runners import DATA, HERE, Runners, Times

KIB, MIB = 1 << 10, 1 << 20
SIZES = [8, 64, KIB, 8 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB]
FEW_SIZES = [8, KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB]

Rounds = list[Times]


def name_case(case: str) -> str:
    if not case.isdigit():
        return case
    size = int(case)
    unit, name = (MIB, "MiB") if size >= MIB else (KIB, "KiB") if size >= KIB else (1, "B")
    return f"{size // unit} {name}"


def median(rounds: Rounds, case: str) -> float:
    return statistics.median(times[case] for times in rounds)


def show_time(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def ratio(peer: Rounds, ours: Rounds, cases: Sequence[str]) -> str:
    """The median and the range, over the rounds, of the geometric mean over the cases."""
    each = [
        statistics.geometric_mean(theirs[case] / mine[case] for case in cases)
        for theirs, mine in zip(peer, ours, strict=True)
    ]
    figures = (statistics.median(each), min(each), max(each))
    return "{} ({}–{})".format(*(f"{x:.2f}" if figures[0] < 20 else f"{x:.0f}" for x in figures))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")
    print(flush=True)


class Comparison:
    def __init__(self, runners: Runners, rounds: int) -> None:
        self.run = runners
        self.rounds = rounds
        self.results: dict[str, dict[str, Rounds]] = {}

    def measure(self, title: str, contenders: dict[str, Callable[[], Times]]) -> dict[str, Rounds]:
        results: dict[str, Rounds] = {name: [] for name in contenders}
        for _ in range(self.rounds):
            for name, run in contenders.items():
                results[name].append(run())
        for name in [name for name, rounds in results.items() if not rounds[0]]:
            print(f"skipped {name}: see --help for what it needs", file=sys.stderr)
            del results[name]
        self.results[title] = results
        return results

    def compare(
        self,
        title: str,
        contenders: dict[str, Callable[[], Times]],
        pairs: Sequence[tuple[str, str]],
    ) -> dict[str, Rounds]:
        """A row per case: each contender's time, and the ratio for each (peer, ours) pair."""
        results = self.measure(title, contenders)
        pairs = [pair for pair in pairs if set(pair) <= set(results)]
        if not results:
            return results
        cases = list(next(iter(results.values()))[0])
        rows = [
            [name_case(case)]
            + [show_time(median(rounds, case)) for rounds in results.values()]
            + [ratio(results[peer], results[ours], [case]) for peer, ours in pairs]
            for case in cases
        ]
        if len(cases) > 2:
            means = [ratio(results[peer], results[ours], cases) for peer, ours in pairs]
            rows.append(["geometric mean", *[""] * len(results), *means])
        print(f"### {title}\n")
        print_table(["", *results, *[f"{peer} / {ours}" for peer, ours in pairs]], rows)
        return results

    def collectives(
        self, names: Sequence[str], sizes: Sequence[int]
    ) -> dict[str, Callable[[], Times]]:
        return {name: partial(self.run.collective, name, sizes) for name in names}

    def allocate(self) -> None:
        contenders = self.collectives(["shm", "shm-allocate"], FEW_SIZES[2:])
        self.compare("Buffers from allocate", contenders, [("shm", "shm-allocate")])

    def mpi(self) -> None:
        contenders = self.collectives(["direct-mpi", "mpi", "mpi-unchecked"], SIZES)
        self.compare("mpi", contenders, [("direct-mpi", "mpi")])

    def gloo(self) -> None:
        contenders = self.collectives(["direct-gloo", "gloo"], SIZES)
        self.compare("gloo", contenders, [("direct-gloo", "gloo")])

    def python(self) -> None:
        contenders = self.collectives(["shm"], FEW_SIZES)
        for peer in ("ignite", "horovod"):
            contenders[peer] = partial(self.run.python_peer, f"{peer}-all-reduce", *FEW_SIZES)
        self.compare("ignite and Horovod", contenders, [("ignite", "shm"), ("horovod", "shm")])

    def idle(self) -> None:
        share = max(self.run.idle_share(ranks) for ranks in (2, 4, 8, 16))
        print(f"A rank that waits for a second uses at most {share:.2%} of a core.\n")

    def halves(self) -> None:
        contenders: dict[str, Callable[[], Times]] = {
            element: partial(self.run.collective, "shm", [MIB], element=element)
            for element in ("float32", "float16", "bfloat16")
        }
        self.compare("16-bit types", contenders, [("float32", "float16"), ("float32", "bfloat16")])

    def training(self) -> None:
        contenders: dict[str, Callable[[], Times]] = {
            "shm": partial(self.run.training, "shm"),
            "horovod": partial(self.run.training, "horovod"),
            "Horovod": partial(self.run.python_peer, "horovod-training"),
        }
        self.compare("Gradient exchange", contenders, [("Horovod", "shm"), ("Horovod", "horovod")])

    def epoch(self) -> None:
        contenders: dict[str, Callable[[], Times]] = {
            "1 rank": partial(self.run.epoch, 1),
            "2 ranks": partial(self.run.epoch, 2),
            "ignite, 2 ranks": partial(self.run.python_peer, "ignite-epoch", DATA),
        }
        pairs = [("1 rank", "2 ranks"), ("ignite, 2 ranks", "2 ranks")]
        self.compare("Fashion-MNIST", contenders, pairs)

    def start(self) -> None:
        contenders: dict[str, Callable[[], Times]] = {
            backend or "mpirun": partial(self.run.start, backend)
            for backend in (None, "shm", "gloo")
        }
        self.compare("Start-up", contenders, [("mpirun", "shm"), ("mpirun", "gloo")])


SECTIONS = {
    section.__name__: section
    for section in (
        Comparison.allocate,
        Comparison.idle,
        Comparison.halves,
        Comparison.mpi,
        Comparison.gloo,
        Comparison.python,
        Comparison.training,
        Comparison.epoch,
        Comparison.start,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", help=f"of {', '.join(SECTIONS)} (default: all)")
    add("--build", type=Path, default=HERE.parents[1] / "build/release", help="the build folder")
    add("--rounds", type=int, default=5)
    add("--ignite", type=Path, help="a conda environment with pytorch-cpu and pytorch-ignite")
    add("--horovod", type=Path, help="a conda environment with horovod and a CPU pytorch")
    add("--json", type=Path, help="write every round's medians there")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown section {', '.join(sorted(unknown))}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    runners = Runners(options.build.resolve() / "bin", options.ignite, options.horovod)
    comparison = Comparison(runners, options.rounds)
    for section in options.sections or SECTIONS:
        SECTIONS[section](comparison)
    if options.json:
        options.json.write_text(json.dumps(comparison.results, indent=1))


if __name__ == "__main__":
    main()
