"""init_process_group under each launcher, and with each init method."""

import os
import re
import shlex
import shutil
import sys

import pytest
import torch
import torch.distributed as dist

import cohort
import cohort.torch
from support import PROGRAMS, ROOT, free_port, needs, needs_backend, run, script, spawn

PROGRAM = PROGRAMS / "sum_of_ranks.py"


def expect_job(output, ranks, backend):
    total = ranks * sum(range(ranks + 1))
    lines = sorted(re.findall(r"rank \d+ has .*", output))
    assert lines == [f"rank {rank} has {total} on {backend}" for rank in range(ranks)], output
    assert "cohort:" not in output


def test_torchrun_with_an_unchanged_program_that_asks_for_gloo():
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}"]
    output = run([*launcher, "--nproc-per-node=2", "-m", "cohort.torch", PROGRAM, "gloo"])
    expect_job(output, 2, "shm")


def test_cohort_run():
    expect_job(run(["cohort", "run", "--nproc-per-node", "2", PROGRAM, "cohort"]), 2, "shm")


def test_mp_spawn_passes_the_name_gloo_on_to_its_children():
    command = [sys.executable, "-m", "cohort.torch", PROGRAM, "gloo"]
    expect_job(run([*command, f"tcp://127.0.0.1:{free_port()}"], SPAWN=2), 2, "shm")


@pytest.mark.parametrize(
    ("backend", "init_method"),
    [("mpi", "env://"), ("shm", "tcp://127.0.0.1:{port}"), ("gloo", "file://{folder}/store")],
)
def test_mpirun_needs_no_variables(backend, init_method, tmp_path):
    needs_backend("mpi")
    needs_backend(backend)
    url = init_method.format(port=free_port(), folder=tmp_path)
    command = ["mpirun", "-n", "2", sys.executable, PROGRAM, "cohort", url]
    expect_job(run(command, COHORT_BACKEND=backend), 2, backend)


def test_srun_on_two_nodes_needs_no_variables(tmp_path):
    needs(os.geteuid() == 0 and shutil.which("slurmctld"), "root and Slurm")
    needs_backend("gloo")
    job = shlex.join([sys.executable, str(PROGRAM), "cohort"])
    cluster = [ROOT / "tests/launch/with-cluster", "--slurm", "bash", "-c"]
    output = run([*cluster, f"env -u GLOO_SOCKET_IFNAME srun -N2 -n3 {job}"], cwd=tmp_path)
    expect_job(output, 3, "shm+gloo")


def test_inside_cohorts_own_parallel():
    def body(rank):
        dist.init_process_group("cohort")
        dist.all_reduce(total := torch.tensor([rank + 1]))
        dist.destroy_process_group()
        return total.item(), cohort.all_reduce(1)

    assert spawn(body) == [(3, 2)] * 2


def test_without_a_launcher_pytorchs_own_error_stands():
    with pytest.raises(ValueError, match="RANK expected"):
        dist.init_process_group("cohort")


def test_an_unchanged_program_gets_its_arguments_and_stays_the_main_module(tmp_path):
    source = """
        import atexit, pickle, sys, beside
        class Own: pass
        atexit.register(lambda: print(sys.argv[1:], type(pickle.loads(pickle.dumps(Own())))))
        """
    (tmp_path / "beside.py").touch()
    output = run([sys.executable, "-m", "cohort.torch", script(tmp_path, source)[1], "-m", "a b"])
    assert output == "['-m', 'a b'] <class '__main__.Own'>\n"
