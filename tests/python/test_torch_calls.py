"""Each call of torch.distributed, by its values. The reference is Gloo or one process."""

import itertools
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.testing import assert_close

import cohort
from cohort.torch import Options
from support import needs_backend, on_torch_ranks

RANKS = range(3)
Op = dist.ReduceOp


def values_of(rank, dtype=torch.float32, rows=6):
    values = (torch.arange(rows * 4).reshape(rows, 4) * (rank + 2)) % 5
    return (values + 1j * rank if dtype.is_complex else values).to(dtype)


def as_it_is(tensor):
    return tensor.clone()


def transposed(tensor):
    return tensor.t().contiguous().t()


def with_gaps(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, check_stride=False)


def check_collectives(rank, dtype, layout, is_async):
    def call(function, *args, **kwargs):
        work = function(*args, async_op=is_async, **kwargs)
        assert not is_async or (work.wait() and work.is_completed())

    def own(rows=6):
        return layout(values_of(rank, dtype, rows))

    def blank(rows=6):
        return layout(torch.zeros(rows, 4).to(dtype))

    every = [values_of(each, dtype) for each in RANKS]
    block = slice(2 * rank, 2 * rank + 2)
    call(dist.barrier)
    call(dist.broadcast, out := own(), 1)
    same(out, every[1])
    call(dist.all_gather, out := [blank() for _ in RANKS], own())
    same(out, every)
    call(dist.all_gather, out := [blank(each) for each in RANKS], own(rank))
    same(out, [values_of(each, dtype, each) for each in RANKS])
    call(dist.all_gather_single, out := blank(18), own())
    same(out, torch.cat(every))
    call(dist.gather, own(), out := [blank() for _ in RANKS] if rank == 2 else None, 2)
    same(out, every if rank == 2 else None)
    call(dist.scatter, out := blank(), list(map(layout, every)) if rank == 1 else None, 1)
    same(out, every[rank])
    call(dist.all_to_all_single, out := blank(), own())
    same(out, torch.cat([each[block] for each in every]))
    uneven = [each.split([1, 2, 3])[rank] for each in every]
    call(dist.all_to_all_single, out := blank(3 * rank + 3), own(), [rank + 1] * 3, [1, 2, 3])
    same(out, torch.cat(uneven))
    call(dist.all_to_all, out := [blank(rank + 1) for _ in RANKS], list(own().split([1, 2, 3])))
    same(out, uneven)
    if dtype == torch.float8_e4m3fn:
        return
    total = every[0] + every[1] + every[2]
    call(dist.all_reduce, out := own())
    same(out, total)
    call(dist.reduce, out := own(), 2)
    same(out, total if rank == 2 else every[rank])
    call(dist.reduce_scatter_single, out := blank(2), own())
    same(out, total[block])
    call(dist.reduce_scatter, out := blank(rank + 1), list(own().split([1, 2, 3])))
    same(out, total.split([1, 2, 3])[rank])


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_collectives_in_every_dtype_and_layout(backend):
    needs_backend(backend)
    dtypes = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]
    dtypes.append(torch.float8_e4m3fn)

    def body(rank):
        for case in itertools.product(dtypes, (as_it_is, transposed, with_gaps), (False, True)):
            check_collectives(rank, *case)
        return cohort.backend()

    assert on_torch_ranks(body, 3, pg_options=Options(backend)) == [backend] * 3


def test_operators_and_sparse_sums_equal_gloos():
    def body(rank):
        gloo = dist.new_group(backend="gloo")
        cases = [(op, torch.float64) for op in (Op.SUM, Op.AVG, Op.PRODUCT, Op.MIN, Op.MAX)]
        cases += [(op, torch.int32) for op in (Op.BAND, Op.BOR, Op.BXOR)]
        cases += [(op, torch.bool) for op in (Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX)]
        for op, dtype in cases:
            ours, theirs = values_of(rank, dtype), values_of(rank, dtype)
            dist.all_reduce(ours, op)
            dist.all_reduce(theirs, op, gloo)
            assert_close(ours, theirs)
        ours, theirs = ((values_of(rank) * rank).to_sparse(1) for _ in range(2))
        dist.all_reduce(ours)
        dist.all_reduce(theirs, group=gloo)
        same(ours.to_dense(), theirs.to_dense())
        dist.all_reduce(scaled := torch.ones(2), Op.PREMUL_SUM(0.5))
        same(scaled, torch.full((2,), 1.5))

    on_torch_ranks(body, 3)


def test_coalesced_functional_and_object_collectives():
    def body(rank):
        world = dist.group.WORLD
        first, second = torch.tensor([rank]), torch.tensor([1.0, rank])
        with dist._coalescing_manager():
            dist.all_reduce(first)
            dist.all_reduce(second)
        assert (first.item(), second.tolist()) == (3, [3, 3])
        lazy = functional.all_reduce(torch.tensor([rank + 1.0]), "sum", world)
        dist.all_reduce(lazy)
        assert lazy.tolist() == [18]
        parts = functional.all_gather_into_tensor_coalesced([first * rank, second], world)
        assert [part.tolist() for part in parts] == [[0, 3, 6], [3] * 6]
        world.allreduce(single := torch.tensor([rank]), Op.MAX).wait()
        world.broadcast(own := torch.tensor([rank]), root=1).wait()
        assert (single.item(), own.item()) == (2, 1)

        dist.all_gather_object(everyone := [None] * 3, {"rank": "x" * rank})
        dist.gather_object(rank, gathered := [None] * 3 if rank == 1 else None, 1)
        dist.broadcast_object_list(told := [rank, str(rank)], 2)
        dist.scatter_object_list(share := [None], ["a", "bb", "ccc"], 0)
        return everyone[2], gathered, told, share

    assert on_torch_ranks(body, 3) == [
        ({"rank": "xx"}, gathered, [2, "2"], [share])
        for gathered, share in ((None, "a"), ([0, 1, 2], "bb"), (None, "ccc"))
    ]


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_transfers_with_tags_from_any_source_and_in_batches(backend):
    needs_backend(backend)

    def body(rank):
        if rank == 0:
            got = with_gaps(torch.zeros(6, 4))
            for tag in (9, 9, 4, 4):
                sender = dist.recv(got, tag=tag)
                same(got, values_of(sender) + tag)
        else:
            for work in [dist.isend(values_of(rank) + tag, 0, tag=tag) for tag in (4, 9)]:
                work.wait()
        left, right = (rank - 1) % 3, (rank + 1) % 3
        from_left, from_right = torch.zeros(500_000), torch.zeros(1)
        works = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, torch.full((500_000,), float(rank)), right),
                dist.P2POp(dist.isend, torch.tensor([float(rank)]), left),
                dist.P2POp(dist.irecv, from_left, left),
                dist.P2POp(dist.irecv, from_right, right),
            ]
        )
        assert [work.wait() for work in works] == [True] * 4
        return from_left.unique().item(), from_right.item()

    assert on_torch_ranks(body, 3, pg_options=Options(backend)) == [(2, 1), (0, 2), (1, 0)]


def test_a_work_can_be_polled_timed_out_chained_or_dropped():
    def body(rank):
        data = torch.tensor([rank + 1.0])
        if rank == 1:
            dist.recv(torch.zeros(1), 0)
        work = dist.all_reduce(data, async_op=True)
        doubled = work.get_future().then(lambda future: 2 * future.value()[0])
        if rank == 0:
            assert not work.is_completed()
            with pytest.raises(RuntimeError, match="the call goes on"):
                work.wait(timedelta(milliseconds=20))
            dist.isend(torch.zeros(1), 1)
        assert doubled.wait().item() == 6
        assert work.is_completed() and work.result()[0] is data
        for _ in range(50):
            dist.all_gather(parts := [torch.zeros(1), torch.zeros(1)], data + rank, async_op=True)
            dist.all_reduce(torch.zeros(1))
            assert parts == [3, 4]

    on_torch_ranks(body)


def test_groups_in_any_order_and_a_second_default_group(tmp_path):
    def body(rank):
        sums = []
        for ranks in ([0, 1], [0, 2], [1, 2]):
            if rank in ranks:
                group = dist.new_group(ranks, use_local_synchronization=True)
                dist.all_reduce(total := torch.tensor([rank]), group=group)
                sums.append(total.item())
                dist.destroy_process_group(group)
        dist.destroy_process_group()
        assert not cohort.is_initialized()
        dist.init_process_group("gloo", f"file://{tmp_path}/s", rank=2 - rank, world_size=3)
        group = dist.new_group([1, 2], backend="cohort")
        if rank != 2:
            dist.broadcast(told := torch.tensor([rank]), 2, group)
            sums.append(told.item())
        dist.barrier()
        return sums

    assert on_torch_ranks(body, 3) == [[1, 2, 0], [1, 3, 0], [2, 3]]


def test_the_profiler_shows_the_calls():
    def body(rank):
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.zeros(3))
            dist.broadcast(torch.zeros(5), 0, async_op=True).wait()
        events = profile.function_events
        return [(each.name, each.input_shapes) for each in events if "cohort:" in each.name]

    assert on_torch_ranks(body)[0] == [("cohort:all_reduce", [[3]]), ("cohort:broadcast", [[5]])]


def test_a_callback_may_wait_for_a_later_future():
    def body(rank):
        if rank == 1:
            dist.recv(torch.zeros(1), 0)
        first, second = (
            dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(2)
        )
        both = first.then(lambda future: future.value()[0] + second.wait()[0])
        if rank == 0:
            dist.send(torch.zeros(1), 1)
        return both.wait().item()

    assert on_torch_ranks(body) == [4, 4]


def test_a_coalescing_manager_waits_for_all_of_its_calls():
    def body(rank):
        time.sleep(0.2 * rank)
        told, total = torch.tensor([rank]), torch.ones(1)
        with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
            dist.broadcast(told, 1, async_op=True)
            dist.all_reduce(total)
        manager.wait()
        return told.item(), total.item()

    assert on_torch_ranks(body) == [(1, 2)] * 2


def test_unusual_tensors_give_what_gloo_gives():
    def body(rank):
        dist.all_reduce(expanded := torch.tensor([rank + 1.0]).expand(3))
        dist.all_reduce(torch.empty(3, device="meta"))
        shared = torch.arange(4.0) + 10 * rank
        dist.reduce_scatter_single(shared[:2], shared)
        dist.all_gather_single(shared, shared[:2])

        def loss(weights):
            dist.all_reduce(scale := weights.detach() * 1)
            return (weights * scale).sum()

        return expanded.clone(), shared, torch.func.grad(loss)(torch.ones(2))

    assert_close(on_torch_ranks(body), on_torch_ranks(body, backend="gloo"))
