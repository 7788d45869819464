"""What each rank of a PyTorch job hears when something goes wrong."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import cohort
import cohort.torch
from support import free_port, in_forks, next_line, on_torch_ranks, run, script


def test_a_mismatch_names_the_odd_rank_and_its_line():
    def body(rank):
        with pytest.raises(cohort.MismatchError) as caught:
            line = next_line()
            dist.all_reduce(torch.zeros(4 + (rank == 2)))
        assert "rank 2 passed 5 float32" in str(caught.value) and line in str(caught.value)
        return caught.value.rank

    assert on_torch_ranks(body, 3) == [2, 2, 2]


def test_a_mismatch_raises_from_ddps_backward_and_from_a_future():
    def body(rank):
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        with pytest.raises(RuntimeError, match="differs between ranks") as caught:
            line = next_line()
            loss.backward() if rank == 0 else dist.barrier(async_op=True).get_future().wait()
        return line in str(caught.value)

    assert on_torch_ranks(body) == [True, True]


@pytest.mark.parametrize("victim", [0, 2])
def test_a_dead_rank_is_named_on_the_others_with_their_line(victim):
    def body(rank):
        dist.barrier()
        if rank == victim:
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(cohort.PeerError, match=f"rank {victim} died") as caught:
            line = next_line()
            dist.recv(torch.zeros(1)) if rank == 1 else dist.all_reduce(torch.zeros(1))
        return caught.value.rank, line in str(caught.value)

    expected = [-signal.SIGKILL if rank == victim else (victim, True) for rank in range(3)]
    assert on_torch_ranks(body, 3) == expected


def test_a_deadlock_raises_despite_the_stores_and_tqdms_threads_and_a_wait_in_ddp():
    import tqdm

    port = free_port()

    def body(rank, _):
        dist.init_process_group("cohort", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        other = dist.new_group()
        progress = tqdm.tqdm(disable=False)
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        with pytest.raises(RuntimeError, match="deadlock: every rank") as caught:
            line = next_line()
            loss.backward() if rank == 0 else dist.barrier(other)
        progress.close()
        return str(caught.value).count(line) >= 2

    assert in_forks(body, 2) == [True, True]


def test_a_thread_that_makes_the_missing_call_late_is_no_deadlock():
    def body(rank):
        if rank == 0:
            late = threading.Timer(4, dist.send, (torch.ones(1), 1))
            late.daemon = True
            late.start()
        else:
            dist.recv(torch.zeros(1), 0)
        dist.barrier()

    assert on_torch_ranks(body) == [None, None]


def test_monitored_barrier_names_all_ranks_that_are_missing():
    def body(rank):
        dist.monitored_barrier(wait_all_ranks=True)
        if rank in (1, 3):
            time.sleep(2.5)
            with pytest.raises(cohort.TimeoutError):
                dist.barrier()
            return
        with pytest.raises(cohort.TimeoutError, match="Ranks 1, 3 failed to pass monitoredBarrier"):
            dist.monitored_barrier(timeout=timedelta(seconds=1), wait_all_ranks=True)

    assert on_torch_ranks(body, 4) == [None] * 4


def test_a_message_that_nobody_received_raises_at_the_end():
    def body(rank):
        if rank == 0:
            dist.send(torch.zeros(1), 1)
        with pytest.raises(cohort.PeerError, match="rank 1 left without receiving"):
            dist.destroy_process_group()
        dist.destroy_process_group()
        assert not dist.is_initialized()

    on_torch_ranks(body)


def test_bad_tensors_are_refused_and_the_job_goes_on():
    def body(rank):
        data = torch.ones(4)
        for call, reason in (
            (lambda: dist.all_reduce(data, dist.ReduceOp.BAND), "need an integer type"),
            (lambda: dist.all_reduce(data.to(torch.float8_e5m2)), "sum of torch.float8_e5m2"),
            (lambda: dist.broadcast(data.to_sparse(), 0), "sparse"),
            (lambda: dist.all_gather([data.clone()], data), "the group has 2 ranks"),
            (lambda: dist.all_gather([torch.ones(2, 2)] * 2, data), "has the shape"),
            (lambda: dist.all_gather_single(torch.ones(7), data), "has 7 elements, but needs 8"),
            (lambda: dist.all_to_all_single(torch.ones(4), data, [1, 2], [2, 2]), "into"),
            (lambda: dist.isend(data, rank), "itself"),
        ):
            with pytest.raises(cohort.Error, match=reason):
                call()
        dist.all_reduce(data)
        return data.tolist()

    assert on_torch_ranks(body) == [[2] * 4] * 2


def test_an_uncaught_exception_is_told_to_the_other_ranks(tmp_path):
    source = """
        import sys, torch.distributed as dist
        dist.init_process_group("cohort")
        try:
            dist.barrier() if dist.get_rank() == 0 else 1 / 0
        except RuntimeError as error:
            print("heard:", error)
        """
    command = ["cohort", "run", "--nproc-per-node", "2", script(tmp_path, source)[1]]
    assert "heard: cohort: rank 1 aborted the job: ZeroDivisionError" in run(command, status=1)


@pytest.mark.parametrize("destroys", [False, True])
def test_a_forked_rank_that_raises_does_not_wait_for_a_busy_one(tmp_path, destroys):
    def rank_of_job(rank):
        dist.init_process_group("cohort", f"file://{tmp_path}/store", rank=rank, world_size=2)
        try:
            time.sleep(1000) if rank == 0 else 1 / 0
        finally:
            if destroys:
                dist.destroy_process_group()

    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="ZeroDivisionError"):
        job = torch.multiprocessing.start_processes(rank_of_job, (), 2, False, start_method="fork")
        try:
            job.join(60, grace_period=0)
        finally:
            for process in job.processes:
                process.kill()
                process.join()


def test_a_group_destroyed_while_handling_an_exception_can_be_followed_by_another(tmp_path):
    def body(rank):
        try:
            raise KeyError
        except KeyError:
            dist.destroy_process_group()
        dist.init_process_group("cohort", f"file://{tmp_path}/store", rank=1 - rank, world_size=2)
        return cohort.all_gather(rank)

    assert on_torch_ranks(body) == [[1, 0]] * 2
