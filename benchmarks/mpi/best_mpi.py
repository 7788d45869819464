#!/usr/bin/env python3
"""Compares cohort's shm backend with the best of four MPIs, which it fetches.

A ratio is an MPI's time over cohort's in the same processes, so above 1 cohort is faster. For each
size it takes each MPI's median ratio over the rounds, and then the lowest of those. The geometric
mean is over a row's cells, and so lies between the lowest and the highest of them.
"""

import argparse
import dataclasses
import json
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from mpis import NAMES, ROOT, Mpi, Sample

OPERATIONS = {
    "all_reduce": "all_reduce",
    "all_reduce_apart": "all_reduce, out of place",
    "reduce_scatter": "reduce_scatter",
    "all_gather": "all_gather",
    "all_to_all": "all_to_all",
    "broadcast": "broadcast",
    "async_wait": "async all_reduce, then wait",
    "async_alone": "async all_reduce, left alone",
    "send_recv": "send_recv",
    "ping_pong": "ping-pong",
}
SIZES = [8, 72, 600, 8_200, 100_000, 400_000, 1_500_000, 12_000_000, 48_000_000]

# Cores count as near if a cache line passes between them in less than this many seconds.
NEAR = 130e-9


def name_size(size: int) -> str:
    unit, name = (10**6, "MB") if size >= 10**6 else (1000, "kB") if size >= 1000 else (1, "B")
    return f"{size / unit:.3g} {name}"


def best_peers(samples: Sequence[Sample], operation: str) -> dict[int, tuple[float, str]]:
    """For each size, the lowest median ratio and the MPI that has it."""
    ratios: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        if sample.operation == operation:
            ratios[sample.bytes][sample.peer].append(sample.mpi / sample.cohort)
    return {
        size: min((statistics.median(rounds), peer) for peer, rounds in peers.items())
        for size, peers in sorted(ratios.items())
    }


def print_table(title: str, samples: Sequence[Sample]) -> None:
    sizes = sorted({sample.bytes for sample in samples})
    rows = [["", *map(name_size, sizes), "Geometric mean"], ["---"] * (len(sizes) + 2)]
    for operation, label in OPERATIONS.items():
        if best := best_peers(samples, operation):
            cells = [f"{best[size][0]:.2f}" if size in best else "" for size in sizes]
            mean = statistics.geometric_mean(ratio for ratio, _ in best.values())
            rows.append([label, *cells, f"{mean:.2f}"])
    print(f"### {title}\n", *("| " + " | ".join(row) + " |" for row in rows), "", sep="\n")


def with_cores(samples: Sequence[Sample], cores: str) -> list[Sample]:
    """The samples before and after which the cores were "near", "far" or "any"."""
    return [
        sample
        for sample in samples
        if all(cores in ("any", "near" if time < NEAR else "far") for time in sample.distances)
    ]


def print_times(samples: Sequence[Sample]) -> None:
    print("| Operation | Size | Best MPI | Its µs | cohort's µs |", "| --- " * 5 + "|", sep="\n")
    for operation, label in OPERATIONS.items():
        for size, (_, peer) in best_peers(samples, operation).items():
            own = [s for s in samples if (s.operation, s.bytes, s.peer) == (operation, size, peer)]
            mpi = statistics.median(sample.mpi for sample in own) * 1e6
            cohort = statistics.median(sample.cohort for sample in own) * 1e6
            print(f"| {label} | {name_size(size)} | {NAMES[peer]} | {mpi:.4g} | {cohort:.4g} |")


def plot(samples: Sequence[Sample], ranks: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for operation, label in OPERATIONS.items():
        best = best_peers(samples, operation)
        if best and operation not in ("all_reduce_apart", "async_alone"):
            axes.loglog(list(best), [ratio for ratio, _ in best.values()], marker=".", label=label)
    axes.axhline(1, color="black", linewidth=1)
    sizes = sorted({sample.bytes for sample in samples})
    axes.set_xticks(sizes, [name_size(size) for size in sizes], fontsize=8)
    low, high = axes.get_ylim()
    ticks = [tick for tick in (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 16) if low <= tick <= high]
    axes.set_yticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_ylabel("best MPI's time / cohort's (higher is better)")
    axes.set_title(f"shm against the best MPI at each size, {ranks} ranks")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("-n", "--ranks", type=int, default=2)
    add("--operations", nargs="+", choices=OPERATIONS, default=list(OPERATIONS))
    add("--mpis", nargs="+", choices=NAMES, default=list(NAMES))
    add("--sizes", nargs="+", type=int, default=SIZES, metavar="BYTES")
    add("--rounds", type=int, default=3)
    add("--read", action="store_true", help="time a pass over the result too")
    add(
        "--cores",
        choices=["any", "near", "far"],
        default="any",
        help="in a virtual machine, wait for the cores to be so, and drop the samples that are not",
    )
    add(
        "--barrier",
        choices=["neutral", "mpi"],
        default="neutral",
        help="what lines the ranks up for each call; an MPI's own may let one rank go early",
    )
    add("--times", action="store_true", help="also list the times, and the best MPI of each size")
    add("--build", type=Path, default=ROOT / "build/release", help="the build folder")
    add("--json", type=Path, help="write every sample there")
    add("--plot", type=Path, help="draw the ratios there; needs matplotlib")
    options = parser.parse_args()
    if options.ranks < 2 or options.rounds < 1:
        parser.error("it needs at least 2 ranks and 1 round")
    if not all(4 <= size <= 2**31 for size in options.sizes):
        parser.error("a size must be from 4 to 2147483648 bytes")
    if not (options.build / "lib/libcohort_shm.so").exists():
        parser.error(f"{options.build} holds no build of cohort; run scripts/demo or scripts/test")
    return options


def main() -> None:
    options = parse_arguments()
    print("Fetching the MPIs, and building with each", file=sys.stderr)
    mpis = [Mpi(name, options.build.resolve()) for name in options.mpis]
    arguments = [",".join(options.operations), "read" if options.read else "call", options.cores]
    arguments += [options.barrier, *options.sizes]
    samples: list[Sample] = []
    for number in range(options.rounds):
        print(f"Round {number + 1} of {options.rounds}", file=sys.stderr)
        for mpi in mpis:
            samples += mpi.run(options.ranks, number, arguments)
    if options.json:
        options.json.write_text(json.dumps([dataclasses.asdict(sample) for sample in samples]))
    samples = with_cores(samples, options.cores)
    if not samples:
        sys.exit(f"The cores were never {options.cores}.")
    distance = statistics.median(sample.distances[0] for sample in samples) * 1e9
    has_cores = options.ranks <= len(os.sched_getaffinity(0))
    cores = f"{distance:.0f} ns from core to core" if has_cores else "more than there are cores"
    print_table(f"{options.ranks} ranks, {cores}", samples)
    if options.times:
        print_times(samples)
    if options.plot:
        plot(samples, options.ranks, options.plot)


if __name__ == "__main__":
    main()
