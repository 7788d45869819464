"""A PyTorch script, which prints the line that launch_probe would."""

import os

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
place = "rank={RANK}/{WORLD_SIZE} local={LOCAL_RANK}/{LOCAL_WORLD_SIZE}".format(**os.environ)
node = "node={GROUP_RANK}/{GROUP_WORLD_SIZE}".format(**os.environ)
print(f"backend=pytorch {place} {node} sum={int(total)};")
dist.destroy_process_group()
