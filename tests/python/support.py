"""Starts real processes for the tests, under a deadline, and leaves none behind."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from pathlib import Path

import pytest

import cohort

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).parent / "programs"
BUILD = Path(os.environ.get("COHORT_TEST_BUILD", ROOT / "build/release"))
BIN = Path(sys.executable).parent
DEADLINE = 120

_kept_until_exit = []


def needs(condition, what):
    """Skips a test, visibly, for want of something. Under .ci/run it fails instead."""
    if not condition:
        (pytest.fail if os.environ.get("COHORT_TEST_NO_SKIPS") else pytest.skip)(f"needs {what}")


def needs_backend(name):
    needs(name in cohort.available_backends(), f"the backend {name}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def spawn(function, count=2, backend="shm", **settings):
    with cohort.Parallel(backend, count, **{"timeout": 60, **settings}) as parallel:
        return parallel.run(function)


def in_forks(function, count):
    """What `function(rank, folder)` returns in each of some processes that nobody supervises.

    One that exits by itself gives its status.
    """

    def body(rank, folder):
        try:
            outcome = True, function(rank, folder)
        except BaseException:
            outcome = False, traceback.format_exc()
        Path(folder, f"outcome{rank}").write_bytes(pickle.dumps(outcome))

    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=body, args=(rank, folder)) for rank in range(count)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + DEADLINE
        for process in processes:
            process.join(deadline - time.monotonic())
        late = [rank for rank, process in enumerate(processes) if process.is_alive()]
        for rank in late:
            processes[rank].kill()
            processes[rank].join()
        files = [Path(folder, f"outcome{rank}") for rank in range(count)]
        outcomes = [
            pickle.loads(file.read_bytes()) if file.exists() else (True, process.exitcode)
            for file, process in zip(files, processes, strict=True)
        ]
    assert all(passed for passed, _ in outcomes), "".join(str(text) for _, text in outcomes)
    assert not late, f"the ranks {late} have passed the deadline"
    return [result for _, result in outcomes]


def on_torch_ranks(function, count=2, backend="cohort", **options):
    """What `function(rank)` returns on each rank of a process group."""
    import torch.distributed as dist

    def body(rank, folder):
        url = f"file://{folder}/store"
        dist.init_process_group(backend, url, rank=rank, world_size=count, **options)
        if backend == "gloo":
            # Gloo aborts if a hook drops the last reference to its group on one of its own threads.
            _kept_until_exit.append(dist.group.WORLD)
        result = function(rank)
        if dist.is_initialized():
            dist.destroy_process_group()
        return result

    return in_forks(body, count)


@contextlib.contextmanager
def started(command, cwd=None, **variables):
    """Its output and errors come through one pipe."""
    environment = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", **variables}
    with subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env={name: str(value) for name, value in environment.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            # A launcher gets the chance to end the workers that have sessions of their own.
            for ending in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, ending)
                    process.wait(10)


def run(command, status=0, cwd=None, deadline=DEADLINE, **variables):
    with started(command, cwd, **variables) as process:
        output = process.communicate(timeout=deadline)[0]
    assert process.returncode == status, output
    return output


def script(folder, source):
    """The command that runs this source as job.py."""
    path = Path(folder, "job.py")
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return [sys.executable, path]


def next_line():
    """The caller's next line, as errors name it."""
    frame = sys._getframe(1)
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno + 1}"
