#!/usr/bin/env python3
"""Runs cohort and its peers in turn, several rounds over, and prints the ratios of their medians.

A ratio is the peer's time over cohort's, so above 1 cohort is faster. In brackets are the lowest
and highest ratio of any one round.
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
OTHER_OPERATIONS = ["all_gather", "broadcast", "reduce_scatter", "all_to_all", "barrier"]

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
    """The geometric mean over the cases."""
    overall = statistics.geometric_mean(median(peer, case) / median(ours, case) for case in cases)
    each = [
        statistics.geometric_mean(theirs[case] / mine[case] for case in cases)
        for theirs, mine in zip(peer, ours, strict=True)
    ]
    return f"{overall:.2f} ({min(each):.2f}–{max(each):.2f})"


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
        cases = [case for case in next(iter(results.values()))[0] if case != "link"]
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

    def shm(self) -> None:
        contenders = self.collectives(["direct-mpi", "shm", "shm-allocate"], SIZES)
        pairs = [("direct-mpi", "shm"), ("direct-mpi", "shm-allocate")]
        results = self.compare("shm", contenders, pairs)
        large = [str(size) for size in SIZES if size >= 64 * KIB]
        mean = ratio(results["direct-mpi"], results["shm-allocate"], large)
        print(f"From 64 KiB up, the geometric mean for `shm-allocate` is {mean}.\n")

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

    def against_mpi(self, title: str, jobs: Sequence[tuple[str, int]]) -> None:
        """A row per operation and rank count, with the ratio at each size."""
        rows = []
        for operation, ranks in jobs:
            sizes = FEW_SIZES[:1] if operation == "barrier" else FEW_SIZES
            name = f"{operation}, {ranks} ranks"
            run = partial(self.run.collective, sizes=sizes, operation=operation, ranks=ranks)
            results = self.measure(name, {who: partial(run, who) for who in ("direct-mpi", "shm")})
            peer, ours = results.values()
            cells = [f"{median(peer, case) / median(ours, case):.2f}" for case in ours[0]]
            cells += [""] * (len(FEW_SIZES) - len(cells))
            rows.append([name, *cells, ratio(peer, ours, list(ours[0]))])
        print(f"### {title}\n")
        header = [
            "direct-mpi / shm",
            *[name_case(str(size)) for size in FEW_SIZES],
            "geometric mean",
        ]
        print_table(header, rows)

    def operations(self) -> None:
        self.against_mpi("Other collectives", [(operation, 2) for operation in OTHER_OPERATIONS])

    def crowded(self) -> None:
        self.against_mpi("More ranks than cores", [("all_reduce", 4), ("all_reduce", 8)])
        share = max(self.run.idle_share(ranks) for ranks in (2, 4, 8))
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

    def nodes(self) -> None:
        contenders: dict[str, Callable[[], Times]] = {
            name: partial(self.run.across_nodes, name, 16 * MIB) for name in ("gloo", "shm+gloo")
        }
        for name, rounds in self.compare("Two nodes", contenders, [("gloo", "shm+gloo")]).items():
            print(f"`{name}` put {median(rounds, 'link') / MIB:.1f} MiB on the link for each call.")
        print()


SECTIONS = {
    section.__name__: section
    for section in (
        Comparison.shm,
        Comparison.operations,
        Comparison.crowded,
        Comparison.halves,
        Comparison.mpi,
        Comparison.gloo,
        Comparison.python,
        Comparison.training,
        Comparison.epoch,
        Comparison.start,
        Comparison.nodes,
    )
}


def plot(results: dict[str, dict[str, Rounds]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for section, name, label, style in (
        ("ignite and Horovod", "ignite", "ignite on Gloo", "--"),
        ("ignite and Horovod", "horovod", "Horovod", "--"),
        ("shm", "direct-mpi", "Open MPI", "--"),
        ("shm", "shm", "cohort shm", "-"),
        ("shm", "shm-allocate", "cohort shm, allocate()", "-"),
    ):
        if rounds := results.get(section, {}).get(name):
            times = [median(rounds, case) * 1e6 for case in rounds[0]]
            axes.loglog([int(case) for case in rounds[0]], times, style, marker=".", label=label)
    axes.set_xticks(FEW_SIZES, [name_case(str(size)) for size in FEW_SIZES])
    axes.minorticks_off()
    axes.set(ylabel="microseconds (lower is better)", title="all_reduce of float32, 2 ranks")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; nodes needs root (default: all)")
    add("--build", type=Path, default=HERE.parents[1] / "build/release", help="the build folder")
    add("--rounds", type=int, default=5)
    add("--ignite", type=Path, help="a conda environment with pytorch-cpu and pytorch-ignite")
    add("--horovod", type=Path, help="a conda environment with horovod and a CPU pytorch")
    add("--json", type=Path, help="write every round's medians there")
    add("--plot", type=Path, help="draw all_reduce there; needs matplotlib")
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
    if options.plot:
        plot(comparison.results, options.plot)


if __name__ == "__main__":
    main()
