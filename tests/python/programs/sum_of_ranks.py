"""sum_of_ranks.py BACKEND [INIT_METHOD]: joins as PyTorch's manual says."""

import os
import sys

import torch
import torch.distributed as dist


def main(rank=-1, size=-1):
    if rank < 0 and "RANK" not in os.environ:
        # PyTorch would find the backend by itself, but only after it has looked for its rank.
        import cohort.torch  # noqa: F401
    dist.init_process_group(*sys.argv[1:], rank=rank, world_size=size)
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total)
    dist.all_reduce(total, group=dist.new_group())
    carrier = sys.modules["cohort"].backend()
    os.write(1, f"rank {dist.get_rank()} has {total.item()} on {carrier}\n".encode())


if __name__ == "__main__":
    count = int(os.environ.get("SPAWN", 0))
    torch.multiprocessing.spawn(main, (count,), count) if count else main()
