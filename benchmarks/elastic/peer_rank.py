"""One rank of recovery.py's jobs on torchrun or Horovod: the case `level` of rank.cpp.

Usage: peer_rank.py torchrun|horovod FOLDER
"""

import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch

STATE = 25_000_000
GRADIENT = 1000
FATAL_STEP = 10
LAST_STEP = FATAL_STEP + 5


def print_time(event: str) -> None:
    os.write(1, f"{event} {time.monotonic()}\n".encode())


def die_once(mark: Path) -> None:
    if not mark.exists():
        mark.touch()
        print_time("killed")
        os.kill(os.getpid(), signal.SIGKILL)


def on_torchrun(folder: Path) -> None:
    """All ranks start again. At best, they find a checkpoint of the very step before."""
    import torch.distributed as dist

    # Restarted ranks would otherwise read the addresses that the earlier ones have left.
    store, rank, size = next(dist.rendezvous("env://"))
    attempt = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=attempt, rank=rank, world_size=size)
    checkpoint = folder / "checkpoint"
    first, state = torch.load(checkpoint) if checkpoint.exists() else (0, torch.ones(STATE))
    for step in range(first, LAST_STEP):
        if step == FATAL_STEP and rank == 0 and first == 0:
            torch.save((step, state), checkpoint)
            die_once(folder / "died")
        gradient = torch.ones(GRADIENT)
        dist.all_reduce(gradient)
        state[:GRADIENT] -= gradient
        if first != 0 and step == first:
            print_time("resumed")
    dist.destroy_process_group()


def on_horovod(folder: Path) -> None:
    """The driver drops the victim's whole host, so the victim has a host name of its own."""
    import horovod.torch as hvd

    hvd.init()
    model = torch.nn.ParameterList([torch.ones(STATE)])
    mark = folder / "died"

    def train(state: Any) -> None:  # noqa: ANN401
        has_resumed = not mark.exists()
        while state.step < LAST_STEP:
            if state.step == FATAL_STEP and os.environ["HOROVOD_HOSTNAME"] == "127.0.0.1":
                die_once(mark)
            model[0].data[:GRADIENT] -= hvd.allreduce(torch.ones(GRADIENT), name="gradient")
            state.step += 1
            if not has_resumed:
                has_resumed = True
                print_time("resumed")
            state.commit()

    hvd.elastic.run(train)(hvd.elastic.TorchState(model=model, step=0))


if __name__ == "__main__":
    {"torchrun": on_torchrun, "horovod": on_horovod}[sys.argv[1]](Path(sys.argv[2]))
