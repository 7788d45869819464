#!/usr/bin/env python3
"""Compares the backend "cohort" with PyTorch's Gloo, from Python, in the same processes.

Each case runs on both in turn, several times over, and the table has the medians. Every result is
verified: a sum against arithmetic, and a model's parameters against the other backend's.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import cohort.torch  # noqa: F401

BACKENDS = ("gloo", "cohort")
SIZES = {"16 B": 16, "4 KB": 4_000, "256 KB": 256_000, "16 MB": 16_000_000}
VOCABULARY, WIDTH, LAYERS, BATCH, LENGTH = 4096, 256, 4, 4, 32

Step = Callable[[], object]
Times = dict[str, list[float]]


def time_in_turns(steps: dict[str, Step], rounds: int, seconds: float) -> Times:
    """Seconds per step in each round, on the slowest rank."""

    def measure(step: Step, count: int) -> float:
        dist.barrier()
        began = time.perf_counter()
        for _ in range(count):
            step()
        elapsed = torch.tensor((time.perf_counter() - began) / count, dtype=torch.float64)
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        return float(elapsed)

    # Both make equally many steps, so that their models can be compared.
    for step in steps.values():
        measure(step, 3)
    count = max(3, int(seconds / max(measure(step, 5) for step in steps.values())))
    times: Times = {name: [] for name in steps}
    for turn in range(rounds):
        for name in sorted(steps, reverse=turn % 2 == 1):
            times[name].append(measure(steps[name], count))
    return times


def compare_all_reduce(groups: dict[str, Any], size: int, rounds: int) -> Times:
    data = torch.zeros(size // 4)

    def step_on(group: Any) -> Step:
        return lambda: dist.all_reduce(data, group=group)

    steps = {name: step_on(group) for name, group in groups.items()}
    times = time_in_turns(steps, rounds, 0.3)
    for step in steps.values():
        data.fill_(dist.get_rank() + 1)
        step()
        assert bool((data == sum(range(dist.get_world_size() + 1))).all())
    return times


def make_transformer() -> nn.Sequential:
    torch.manual_seed(0)
    blocks = [
        nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
        for _ in range(LAYERS)
    ]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))


def with_ddp(group: Any) -> nn.Module:
    return nn.parallel.DistributedDataParallel(make_transformer(), process_group=group)


def with_fsdp(group: Any) -> nn.Module:
    model, mesh = make_transformer(), DeviceMesh.from_group(group, "cpu")
    for part in (*model[1:-1], model):
        fully_shard(part, mesh=mesh)
    return model


def training_step(model: nn.Module) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    random = torch.Generator().manual_seed(dist.get_rank())

    def step() -> None:
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=random)
        optimizer.zero_grad()
        logits = model(tokens[:, :-1]).flatten(0, 1)
        nn.functional.cross_entropy(logits, tokens[:, 1:].flatten()).backward()
        optimizer.step()

    return step


def compare_training(
    groups: dict[str, Any], wrap: Callable[[Any], nn.Module], rounds: int
) -> Times:
    models = {name: wrap(group) for name, group in groups.items()}
    times = time_in_turns({name: training_step(each) for name, each in models.items()}, rounds, 1)
    for pair in zip(*(model.parameters() for model in models.values()), strict=True):
        ours, theirs = (getattr(each, "_local_tensor", each) for each in pair)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
    return times


def run_rank(rank: int, ranks: int, rounds: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("cohort", f"file://{folder}/store", rank=rank, world_size=ranks)
    groups = {name: dist.new_group(backend=name) for name in BACKENDS}
    results = {
        f"all_reduce, {label}": compare_all_reduce(groups, size, rounds)
        for label, size in SIZES.items()
    }
    results["DDP step"] = compare_training(groups, with_ddp, rounds)
    results["FSDP2 step"] = compare_training(groups, with_fsdp, rounds)
    if rank == 0:
        Path(folder, "results").write_text(json.dumps(results))
    dist.destroy_process_group()


def ratios_of(times: Times) -> list[float]:
    return sorted(gloo / ours for gloo, ours in zip(times["gloo"], times["cohort"], strict=True))


def as_time(times: list[float]) -> str:
    median = statistics.median(times)
    return f"{median * 1e6:.1f} us" if median < 1e-3 else f"{median * 1e3:.1f} ms"


def plot(results: dict[str, Times], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    calls, steps = figure.subplots(1, 2, width_ratios=(3, 2))
    for axes, word, unit, scale in ((calls, "all_reduce", "us", 1e6), (steps, "step", "ms", 1e3)):
        cases = {name: times for name, times in results.items() if word in name}
        for offset, backend, colour in ((-0.2, "gloo", "#9aa0a6"), (0.2, "cohort", "#1a73e8")):
            medians = [scale * statistics.median(times[backend]) for times in cases.values()]
            places = [place + offset for place in range(len(cases))]
            bars = axes.bar(places, medians, 0.4, label=backend, color=colour)
        ratios = [statistics.median(ratios_of(times)) for times in cases.values()]
        axes.bar_label(bars, [f"{ratio:.3g}x" for ratio in ratios])
        axes.set_xticks(range(len(cases)), [name.removeprefix("all_reduce, ") for name in cases])
        axes.set_ylabel(f"{unit} per {word}")
    calls.set_yscale("log")
    calls.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--plot", metavar="PNG", help="needs matplotlib")
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(
            run_rank, (arguments.ranks, arguments.rounds, folder), arguments.ranks
        )
        results = json.loads(Path(folder, "results").read_text())
    print(f"PyTorch {torch.__version__}, {arguments.ranks} ranks\n")
    print("| Case | Gloo | cohort | Gloo / cohort | Range |\n| --- | --- | --- | --- | --- |")
    for name, times in results.items():
        ratios = ratios_of(times)
        print(
            f"| {name} | {as_time(times['gloo'])} | {as_time(times['cohort'])} | "
            f"{statistics.median(ratios):.3g}x | {ratios[0]:.3g}x to {ratios[-1]:.3g}x |"
        )
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
