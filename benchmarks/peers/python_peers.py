"""Times ignite and Horovod as collective_bench and training_bench time cohort.

Usage: python_peers.py ignite-all-reduce BYTES... | ignite-epoch DATA_FOLDER
                       | horovod-all-reduce BYTES... | horovod-training

Start it with torchrun for ignite, and with mpiexec for Horovod.
"""

from __future__ import annotations

import gzip
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch


class Ignite:
    def __init__(self) -> None:
        import ignite.distributed

        self.api = ignite.distributed
        self.api.initialize("gloo")
        self.rank: int = self.api.get_rank()
        self.size: int = self.api.get_world_size()

    def sum(self, tensors: Sequence[Any]) -> list[Any]:
        return [self.api.all_reduce(tensor) for tensor in tensors]

    def slowest(self, seconds: float) -> float:
        return float(self.api.all_reduce(seconds, op="MAX"))


class Horovod:
    def __init__(self) -> None:
        import horovod.torch

        self.api = horovod.torch
        self.api.init()
        self.rank: int = self.api.rank()
        self.size: int = self.api.size()

    def sum(self, tensors: Sequence[Any]) -> list[Any]:
        handles = [
            self.api.allreduce_async_(tensor, name=f"{index}/{tensor.numel()}", op=self.api.Sum)
            for index, tensor in enumerate(tensors)
        ]
        return [self.api.synchronize(handle) for handle in handles]

    def slowest(self, seconds: float) -> float:
        return float(self.api.allreduce(torch.tensor([seconds]), name="time", op=self.api.Max))


def report(peer: Ignite | Horovod, case: str, times: Sequence[float]) -> None:
    if peer.rank == 0:
        print(json.dumps({"case": case, "median_seconds": statistics.median(times)}), flush=True)


def timed(peer: Ignite | Horovod, action: Callable[[], Any]) -> tuple[float, Any]:
    peer.slowest(0.0)
    start = time.perf_counter()
    result = action()
    return peer.slowest(time.perf_counter() - start), result


def measure(peer: Ignite | Horovod, case: str, counts: Sequence[int]) -> None:
    tensors = [torch.empty(count) for count in counts]
    warm_up = 3
    times = []
    for call in range(warm_up + (7 if sum(counts) > 1 << 20 else 31)):
        for tensor in tensors:
            tensor.fill_(peer.rank + call)
        seconds, results = timed(peer, lambda: peer.sum(tensors))
        expected = sum(rank + call for rank in range(peer.size))
        if not all(bool((result == expected).all()) for result in results):
            raise RuntimeError(f"{case}: a result is wrong")
        times.append(seconds)
    report(peer, case, times[warm_up:])


def resnet50() -> list[int]:
    """The sizes of its 161 parameters, in the order of the backward pass."""
    counts = [3 * 64 * 49, 64, 64]
    inputs = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes = [(inputs, width), (9 * width, width), (width, 4 * width)]
            for fan_in, outputs in shapes + [(inputs, 4 * width)] * (block == 0):
                counts += [fan_in * outputs, outputs, outputs]
            inputs = 4 * width
    return [1000, inputs * 1000, *reversed(counts)]


def train_epochs(peer: Ignite, folder: Path) -> None:
    """The model and recipe of the fashion_mnist example, with the data already in memory."""

    def read(name: str, header: int) -> Any:
        data = bytearray(gzip.decompress((folder / name).read_bytes())[header:])
        return torch.frombuffer(data, dtype=torch.uint8)

    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 784).float() / 255
    labels = read("train-labels-idx1-ubyte.gz", 8).long()
    layers = (torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    model = peer.api.auto_model(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    def epoch() -> None:
        for batch in torch.randperm(len(labels)).split(128):
            mine = batch[peer.rank :: peer.size]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[mine]), labels[mine]).backward()
            optimizer.step()

    torch.manual_seed(0)
    report(peer, "epoch", [timed(peer, epoch)[0] for _ in range(3)])


def main(task: str, arguments: Sequence[str]) -> None:
    torch.set_num_threads(1)
    peer = Ignite() if task.startswith("ignite") else Horovod()
    if task.endswith("all-reduce"):
        for size in arguments:
            measure(peer, size, [int(size) // 4])
    elif isinstance(peer, Ignite):
        train_epochs(peer, Path(arguments[0]))
    else:
        measure(peer, "resnet50", resnet50())
        measure(peer, "named_200x4KiB", [1024] * 200)
    if isinstance(peer, Ignite):
        peer.api.finalize()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
