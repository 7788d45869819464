"""One rank of PyTorch's Gloo backend, which makes the calls that slow_link.py asks for.

Usage: torch_rank.py SOCKET

jobs.py describes the messages. Every reduction is a sum of float32.
"""

import functools
import socket
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist


@functools.lru_cache(maxsize=2)
def tensor_for(role: str, count: int) -> Any:
    """Reused, so that no timed call touches fresh pages of the caller's."""
    return torch.empty(count)


def prepare(operation: str, root: int, counts: list[int]) -> tuple[Callable[[], Any], Any]:
    """Returns the call and its output. Rank r contributes r + 1 to every element."""
    rank = dist.get_rank()
    total, own = sum(counts), counts[rank]
    source = tensor_for("input", own if "gather" in operation else total).fill_(rank + 1)
    output = tensor_for("output", own if "scatter" in operation else total).zero_()
    if operation in ("all_reduce", "reduce", "broadcast"):
        output = source
    whole = output if "gather" in operation else source
    blocks = list(whole.split(counts))
    at_root = blocks if rank == root else None
    calls: dict[str, Callable[[], Any]] = {
        "all_reduce": lambda: dist.all_reduce(output),
        "reduce": lambda: dist.reduce(output, root),
        "broadcast": lambda: dist.broadcast(output, root),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(output, source),
        "reduce_scatter_v": lambda: dist.reduce_scatter(output, blocks),
        "all_gather": lambda: dist.all_gather_into_tensor(output, source),
        "gather": lambda: dist.gather(source, at_root, root),
        "scatter": lambda: dist.scatter(output, at_root, root),
        "all_to_all": lambda: dist.all_to_all_single(output, source),
        "all_to_all_v": lambda: dist.all_to_all_single(output, source, counts, counts),
    }
    return calls[operation], output


def is_right(operation: str, root: int, counts: Sequence[int], output: Any) -> bool:
    if operation in ("reduce", "gather") and dist.get_rank() != root:
        return True
    if "reduce" in operation:
        return bool((output == len(counts) * (len(counts) + 1) / 2).all())
    if operation in ("broadcast", "scatter"):
        return bool((output == root + 1).all())
    return all(bool((block == rank + 1).all()) for rank, block in enumerate(output.split(counts)))


def main(path: str) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    referee = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    referee.connect(path)

    def say(text: str) -> str:
        referee.send(text.encode())
        return referee.recv(4096).decode()

    message = say("started")
    while message:
        operation, _type, _op, _prescale, _postscale, *numbers = message.split()
        root, *counts = map(int, numbers)
        if operation.startswith("all_to_all"):
            counts = counts[dist.get_rank() :] + counts[: dist.get_rank()]
        call, output = prepare(operation, root, counts)
        calls = int(say("ready"))
        start = time.monotonic_ns()
        for index in range(calls):
            if index != 0 and operation in ("all_reduce", "reduce"):
                output.fill_(dist.get_rank() + 1)
            call()
        say(f"{start} {time.monotonic_ns()}")
        message = say("right" if is_right(operation, root, counts, output) else "wrong")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
