"""PyTorch's parallel training and its clients, against one process or against Gloo."""

import json

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import cohort.torch
from support import PROGRAMS, free_port, in_forks, needs, on_torch_ranks, run


def make_model(seed=0, sparse=False):
    torch.manual_seed(seed)
    layers = nn.Embedding(11, 7, sparse=sparse), nn.Linear(7, 10), nn.Tanh(), nn.Linear(10, 3)
    return nn.Sequential(*layers).double()


def train(model, part=0, parts=1, optimizer=None):
    """Returns the whole parameters after some steps on a share of each batch."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    random = torch.Generator().manual_seed(1)
    for _ in range(5):
        tokens = torch.randint(11, (12,), generator=random).chunk(parts)[part]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), tokens % 3).backward()
        optimizer.step()
    return whole(model.parameters())


def whole(tensors):
    return [
        (each.full_tensor() if isinstance(each, DTensor) else each).detach() for each in tensors
    ]


def expect_on_all(results, expected):
    for result in results:
        assert_close(result, expected, rtol=0, atol=1e-12)


def alone(function):
    # A backward pass in the test's own process would keep later forks from making one.
    return in_forks(lambda *_: function(), 1)[0]


@pytest.fixture(scope="module")
def reference():
    return alone(lambda: train(make_model()))


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_as_bucket_view": True, "static_graph": True}, {"find_unused_parameters": True}],
)
def test_ddp(reference, options):
    def body(rank):
        model = DistributedDataParallel(make_model(seed=rank), bucket_cap_mb=0.0003, **options)
        return train(model, rank, 3)

    expect_on_all(on_torch_ranks(body, 3), reference)


def test_ddp_under_torch_compile(reference):
    def body(rank):
        return train(torch.compile(DistributedDataParallel(make_model()), backend="eager"), rank, 2)

    expect_on_all(on_torch_ranks(body), reference)


def test_ddp_with_sparse_embeddings(reference):
    def body(rank):
        return train(DistributedDataParallel(make_model(sparse=True)), rank, 2)

    expect_on_all(on_torch_ranks(body), reference)


def test_ddp_with_uneven_inputs_and_a_hook_that_waits_equals_gloo():
    def uneven(rank):
        model = DistributedDataParallel(make_model())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with model.join():
            for step in range(2 + 2 * rank):
                model(torch.tensor([step, rank])).sum().backward()
                optimizer.step()
        return whole(model.parameters())

    def compressed(rank):
        model = DistributedDataParallel(make_model())
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return train(model, rank, 2)

    for body in (uneven, compressed):
        expect_on_all(on_torch_ranks(body), on_torch_ranks(body, backend="gloo")[0])


def test_zero_redundancy_optimizer(reference):
    def body(rank):
        model = DistributedDataParallel(make_model())
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9
        )
        parameters = train(model, rank, 3, optimizer)
        optimizer.consolidate_state_dict(to=1)
        assert rank != 1 or len(optimizer.state_dict()["state"]) == 5
        return parameters

    expect_on_all(on_torch_ranks(body, 3), reference)


def sharded(model, mesh):
    for part in (model[1], model[3], model):
        fully_shard(part, mesh=mesh)
    return model


@pytest.mark.parametrize("shape", [(3,), (2, 2)])
def test_fsdp2_and_its_hybrid(reference, shape):
    count = torch.Size(shape).numel()

    def body(rank):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
        return train(sharded(make_model(), mesh), rank, count)

    expect_on_all(on_torch_ranks(body, count), reference)


def test_tensor_parallelism_with_fsdp2(reference):
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
        model = parallel.parallelize_module(make_model(), mesh["tensor"], plan)
        return train(sharded(model, mesh["data"]), mesh["data"].get_local_rank(), 2)

    expect_on_all(on_torch_ranks(body, 4), reference)


def test_dtensors_change_their_placement():
    matrix = torch.arange(35.0).reshape(5, 7)

    def body(rank):
        mesh = init_device_mesh("cpu", (3,))
        rows = distribute_tensor(matrix * (rank == 0), mesh, [Shard(0)])
        columns = rows.redistribute(placements=[Shard(1)])
        assert_close(columns.to_local(), matrix.chunk(3, 1)[rank])
        assert_close((columns @ columns.t()).full_tensor(), matrix @ matrix.t())
        partial = DTensor.from_local(matrix * rank, mesh, [Partial()])
        assert_close(
            partial.redistribute(placements=[Shard(0)]).to_local(), 3 * matrix.chunk(3)[rank]
        )
        return partial.redistribute(placements=[Replicate()]).to_local().clone()

    expect_on_all(on_torch_ranks(body, 3), 3 * matrix)


def test_checkpoints_from_three_ranks_load_on_two(reference, tmp_path):
    def save(rank):
        model = sharded(make_model(), init_device_mesh("cpu", (3,)))
        train(model, rank, 3)
        state = get_model_state_dict(model)
        checkpoint.save(state, checkpoint_id=tmp_path / "now")
        checkpoint.async_save(state, checkpoint_id=tmp_path / "later").result()

    def load(name):
        model = sharded(make_model(seed=5), init_device_mesh("cpu", (2,)))
        checkpoint.load(state := get_model_state_dict(model), checkpoint_id=tmp_path / name)
        return whole(state.values())

    on_torch_ranks(save, 3)
    expect_on_all(on_torch_ranks(lambda _: load("now") + load("later")), reference * 2)


def test_ignites_parallel_and_auto_model(reference):
    import ignite.distributed as idist

    def rank_of_ignite(rank, folder):
        model = idist.auto_model(make_model(seed=rank))
        assert isinstance(model, DistributedDataParallel) and cohort.get_world_size() == 2
        assert (idist.all_reduce(rank + 1), idist.all_gather(str(rank))) == (3, ["0", "1"])
        torch.save(train(model, rank, 2), f"{folder}/{rank}.pt")

    def parent(_, folder):
        cohort.torch.serve_gloo()
        with idist.Parallel(
            "gloo", nproc_per_node=2, master_port=free_port(), start_method="fork"
        ) as ranks:
            ranks.run(rank_of_ignite, folder)
        return [torch.load(f"{folder}/{rank}.pt") for rank in range(2)]

    expect_on_all(in_forks(parent, 1)[0], reference)


def test_hugging_faces_trainer_fine_tunes_distilgpt2_as_one_process_does(tmp_path):
    from huggingface_hub import snapshot_download

    try:
        files = ["config.json", "model.safetensors", "vocab.json", "merges.txt", "tokenizer*.json"]
        folder = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    except OSError:
        folder = None
    needs(folder, "distilbert/distilgpt2 from the Hugging Face hub")
    program = [PROGRAMS / "fine_tune.py", folder]
    launcher = ["cohort", "run", "--nproc-per-node", "2", "-m", "cohort.torch"]
    run([*launcher, *program, "two.json"], cwd=tmp_path, deadline=400)
    run(["python", *program, "one.json"], cwd=tmp_path, deadline=400)
    one, two = (json.loads((tmp_path / name).read_text()) for name in ("one.json", "two.json"))
    assert (one["backend"], two["backend"]) == (None, "cohort")
    assert two["losses"] == pytest.approx(one["losses"], abs=1e-4)
    assert two["weights"] == pytest.approx(one["weights"], abs=1e-5)
    assert two["losses"][-1] < two["losses"][0] - 0.1
