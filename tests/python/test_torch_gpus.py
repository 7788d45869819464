"""CUDA tensors, on the stand-in for CUDA and NCCL."""

import torch

from support import BUILD, PROGRAMS, needs, run


def test_cuda_tensors_go_to_nccl_on_the_current_stream():
    runtime = BUILD / "standin/libcudart.so"
    needs(runtime.exists(), "the stand-in for CUDA")
    needs(torch.version.cuda is None, "a PyTorch without CUDA, which would load the real libraries")
    command = ["cohort", "run", "--nproc-per-node", "2", PROGRAMS / "on_standin_gpus.py", runtime]
    assert run(command, LD_LIBRARY_PATH=runtime.parent).count("has passed") == 2
