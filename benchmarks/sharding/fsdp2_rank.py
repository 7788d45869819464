"""Fine-tunes GPT-2 with PyTorch's FSDP2 on Gloo, as the gpt2 example does with cohort.

Usage: torchrun ... fsdp2_rank.py MODEL_FOLDER TOKENS STEPS BATCH LENGTH RESHARD
"""

import resource
import sys
import time

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import GPT2LMHeadModel


def main() -> None:
    folder, tokens = sys.argv[1:3]
    steps, batch, length, reshard = map(int, sys.argv[3:])
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    sequences = load_file(tokens)["tokens"].unfold(0, length + 1, length)
    model = GPT2LMHeadModel.from_pretrained(folder, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    model.train()
    mesh = init_device_mesh("cpu", (ranks,))
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh, reshard_after_forward=bool(reshard))
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    for step in range(steps):
        start = time.perf_counter()
        rows = sequences[
            torch.arange(step * batch + rank, (step + 1) * batch, ranks) % len(sequences)
        ]
        loss = torch.nn.functional.cross_entropy(
            model(rows[:, :-1].long(), use_cache=False).logits.flatten(0, 1),
            rows[:, 1:].long().flatten(),
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / ranks
        dist.all_reduce(mean)
        seconds = time.perf_counter() - start
        peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        if rank == 0:
            print(f"step={step + 1} loss={mean:.5f} seconds={seconds:.3f} peak_MiB={peak}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
