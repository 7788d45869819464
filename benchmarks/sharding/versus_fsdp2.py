#!/usr/bin/env python3
"""Puts the gpt2 example's step time and peak memory beside those of FSDP2 on Gloo.

Run it with a Python that has PyTorch and transformers. Each rank computes with one thread.
"""

import argparse
import os
import re
import socket
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def measure(command: list[str]) -> tuple[float, int]:
    """The median seconds of the steps after the first two, and the peak MiB of any rank."""
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    steps = re.findall(r"seconds=([\d.]+).* peak_MiB=(\d+)", ended.stdout + ended.stderr)
    if ended.returncode != 0 or len(steps) < 3:
        sys.exit(ended.stdout + ended.stderr)
    return statistics.median(float(seconds) for seconds, _ in steps[2:]), int(steps[-1][1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tokens")
    parser.add_argument("--program", default=str(HERE.parents[1] / "build/release/bin/gpt2"))
    for name, usual in {"ranks": 2, "rounds": 3, "steps": 5, "batch": 4, "length": 128}.items():
        parser.add_argument(f"--{name}", default=str(usual))
    given = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    own = [given.program, given.model, given.tokens, "--nproc", given.ranks]
    own += ["--steps", given.steps, "--batch", given.batch, "--length", given.length]
    peer = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", given.ranks]
    peer += ["--master-addr", "127.0.0.1", "--master-port", str(port), str(HERE / "fsdp2_rank.py")]
    peer += [given.model, given.tokens, given.steps, given.batch, given.length]
    commands = {
        "FSDP2": [*peer, "1"],
        "FSDP2, reshard_after_forward=False": [*peer, "0"],
        "--shard": [*own, "--shard"],
        "--shard --backend gloo": [*own, "--shard", "--backend", "gloo"],
        f"--tensor {given.ranks}": [*own, "--tensor", given.ranks],
        "data parallelism alone": own,
    }
    rounds = [
        {name: measure(command) for name, command in commands.items()}
        for _ in range(int(given.rounds))
    ]
    for name in commands:
        seconds = statistics.median(each[name][0] for each in rounds)
        speed = statistics.median(each["FSDP2"][0] / each[name][0] for each in rounds)
        peak = statistics.median(each[name][1] for each in rounds)
        print(f"{name:36} {seconds:.2f} s  {speed:.2f}x as fast as FSDP2  {peak:.0f} MiB")


if __name__ == "__main__":
    main()
