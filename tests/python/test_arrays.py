"""The calls of `import cohort`, on arrays and on other objects."""

import array
import gc
import queue
import threading
import weakref

import numpy as np
import pytest

import cohort
from support import needs_backend, next_line, spawn


def rows_of(rank, dtype=np.float32):
    return (np.arange(12).reshape(6, 2) + 10 * rank).astype(dtype)


@pytest.mark.parametrize("backend", ["shm", "gloo", "mpi"])
@pytest.mark.parametrize("is_async", [False, True])
def test_each_collective_agrees_with_numpy(backend, is_async):
    needs_backend(backend)

    def call(name, *args, **kwargs):
        if is_async:
            return getattr(cohort, name + "_async")(*args, **kwargs).wait()
        return getattr(cohort, name)(*args, **kwargs)

    def body(rank):
        every = np.stack([rows_of(each) for each in range(3)])
        own = slice(2 * rank, 2 * rank + 2)
        same = np.testing.assert_array_equal
        call("barrier")
        data = rows_of(rank)
        assert call("all_reduce", data, "avg") is data
        same(data, every.mean(0))
        same(call("broadcast", rows_of(rank), root=2), every[2])
        same(call("reduce", rows_of(rank), "max", root=1), every[2 if rank == 1 else rank])
        same(call("all_gather", rows_of(rank)), every.reshape(18, 2))
        same(call("gather", rows_of(rank), root=1), every.reshape(18, 2) if rank == 1 else None)
        source = rows_of(2) if rank == 2 else None
        same(call("scatter", source, np.empty((2, 2), np.float32), root=2), every[2, own])
        same(call("reduce_scatter", rows_of(rank)), every.sum(0)[own])
        same(call("all_to_all", rows_of(rank)), every[:, own].reshape(6, 2))
        return cohort.backend(), cohort.get_rank(), cohort.get_world_size()

    assert spawn(body, 3, backend) == [(backend, rank, 3) for rank in range(3)]


def test_every_kind_of_array_is_reduced_in_its_own_memory():
    import torch

    def body(rank):
        for code in "?bBhHiIqQefdFD":
            data = cohort.all_reduce(rows_of(rank, code))
            np.testing.assert_array_equal(data, rows_of(0, code) + rows_of(1, code))
        assert cohort.all_reduce(np.array(rank + 1.0)) == 3
        assert cohort.all_gather(np.zeros((0, 3))).shape == (0, 3)
        assert cohort.all_reduce(array.array("i", [rank, 5])).tolist() == [1, 10]
        assert cohort.broadcast(bytearray([rank] * 2), 1) == b"\1\1"
        tensor = torch.full((2,), rank + 1.0, dtype=torch.bfloat16)
        assert cohort.all_gather(cohort.all_reduce(tensor)).tolist() == [3] * 4
        whole = np.zeros(6)
        whole[2:4] = rank + 1
        cohort.all_reduce(whole[2:4])
        return whole.tolist()

    assert spawn(body) == [[0, 0, 3, 3, 0, 0]] * 2


def test_numbers_and_objects():
    def body(rank):
        assert cohort.all_reduce(2**53 + rank) == 2**54 + 1
        assert cohort.all_reduce(rank, "avg") == 0.5
        assert cohort.all_reduce(np.float32(rank), "max") == 1
        assert cohort.broadcast({"ü": [rank]} if rank == 1 else None, 1) == {"ü": [1]}
        return cohort.all_gather("x" * 100_000 * rank)

    assert spawn(body) == [["", "x" * 100_000]] * 2


def test_arrays_that_would_need_a_copy_are_refused_and_the_job_goes_on():
    import torch

    def body(rank):
        frozen = rows_of(rank)
        frozen.flags.writeable = False
        for data, op, reason in (
            (frozen, "sum", "read-only"),
            (memoryview(b"ab"), "sum", "read-only"),
            (rows_of(rank)[::2], "sum", "not contiguous"),
            (rows_of(rank).T, "sum", "not contiguous"),
            (np.arange(4)[::-1], "sum", "not contiguous"),
            (torch.ones(3, 2).t(), "sum", "not contiguous"),
            (torch.ones(2, dtype=torch.complex64).conj(), "sum", "conjugated"),
            (np.ones(2, ">f4"), "sum", "byte order"),
            (np.array(["a"]), "sum", "must offer numbers"),
            (np.frombuffer(bytearray(9), np.float32, offset=1), "sum", "not aligned"),
            (np.ones(2, np.complex64), "max", "complex"),
            (np.ones(2), "mean", "must be one of sum, avg"),
            ([1, 2], "sum", "not list"),
            (2**63, "sum", "64 bits"),
        ):
            with pytest.raises(cohort.Error, match=reason):
                cohort.all_reduce(data, op)
        with pytest.raises(TypeError, match="timout"):
            cohort.barrier(timout=1)
        # An array that is only read may be read-only.
        return cohort.all_gather(frozen)[6, 0], cohort.broadcast(rows_of(0) if rank else frozen)[
            0, 1
        ]

    assert spawn(body) == [(10, 1)] * 2


def test_groups_tags_and_any_source():
    def body(rank):
        pair = cohort.new_group([2, 0])
        assert (pair is None) == (rank == 1)
        if pair is not None:
            assert pair.all_gather(rank) == [2, 0]
        if rank != 0:
            assert cohort.world().new_group_among([1, 2]).all_reduce(rank) == 3
        assert cohort.world().split(rank % 2).get_world_size() == 2 - rank % 2
        if rank != 0:
            sends = [cohort.send_async(np.array([rank, tag]), 0, tag) for tag in (1, 2)]
            return [send.wait() for send in sends]
        got = np.zeros(2, int)
        return sorted((cohort.recv(got, tag=tag), *got.tolist()) for tag in (2, 2, 1, 1))

    assert spawn(body, 3)[0] == [(1, 1, 1), (1, 1, 2), (2, 2, 1), (2, 2, 2)]


def test_a_wait_lets_other_threads_run():
    def body(rank):
        token = np.zeros(1)
        if rank == 1:
            cohort.recv(token, 0)
            return cohort.barrier()
        # The barrier cannot end before this thread has run.
        helper = threading.Timer(0.1, cohort.send, (token, 1))
        helper.start()
        cohort.barrier()
        helper.join()

    assert spawn(body) == [None, None]


def test_a_dropped_work_neither_blocks_nor_loses_its_array():
    def body(rank):
        data = np.full(1_000_000, rank)
        alive = weakref.ref(data)
        cohort.send_async(data, 1 - rank)
        del data
        gc.collect()
        cohort.barrier()
        got = np.empty(1_000_000, int)
        cohort.recv(got, 1 - rank)
        alone = cohort.world().new_group_among([rank])
        while alive() is not None:
            alone.barrier_async().wait()
        return set(got.tolist())

    assert spawn(body) == [{1}, {0}]


def test_a_callback_may_make_a_blocking_call():
    def body(rank):
        results = queue.Queue()
        work = cohort.all_reduce_async(np.array([rank + 1]))
        work.add_done_callback(lambda ended: results.put(cohort.all_reduce(ended.wait())[0]))
        return results.get(timeout=30), work.done()

    assert spawn(body) == [(6, True)] * 2


def test_a_mismatch_names_the_odd_rank_and_the_line_in_every_wait():
    def body(rank):
        line = next_line()
        work = cohort.all_reduce_async(np.zeros(3 + (rank == 1)))
        for _ in range(2):
            with pytest.raises(cohort.MismatchError, match="rank 1 passed 4 float64") as caught:
                work.wait()
        return caught.value.rank, line in str(caught.value)

    assert spawn(body, 3) == [(1, True)] * 3


def test_outside_a_scope_the_process_is_the_only_rank():
    assert (cohort.get_rank(), cohort.get_world_size(), cohort.all_gather("a")) == (0, 1, ["a"])
