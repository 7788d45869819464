"""The C++ library's checkpoints and its GPT-2 example, beside PyTorch and transformers."""

import functools
import re
import shutil
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.checkpoint import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import GPT2Config, GPT2LMHeadModel

from support import BUILD, ROOT, in_forks, needs, on_torch_ranks, run

LENGTH = 12
BATCH = 5  # The text has this many sequences, so every step sees all of them.


def in_a_child(function):
    """transformers and autograd start threads, which the process that forks ranks must not have."""

    @functools.wraps(function)
    def run_in_child(*arguments, **named):
        return in_forks(lambda rank, folder: function(*arguments, **named), 1)[0]

    return run_in_child


def merge(folder, file, *flags):
    run([BUILD / "bin/cohort", "checkpoint", folder, "--merge", file, *flags])
    return load_file(file)


def test_pytorchs_sharded_files_merge(tmp_path):
    whole = {
        "rows": torch.arange(8.0).view(2, 4).bfloat16(),
        "columns": torch.arange(42).view(2, 7, 3),
    }
    same = {"scalar": torch.tensor(2.5), "flags": torch.tensor([True, False])}

    def save(rank):
        mesh = init_device_mesh("cpu", (3,))
        state = {
            name: distribute_tensor(tensor, mesh, [Shard(dim)])
            for dim, (name, tensor) in enumerate(whole.items())
        }
        writer = HuggingFaceStorageWriter(str(tmp_path / "in"), save_distributed=True)
        dcp.save(state | same, storage_writer=writer)

    on_torch_ranks(save, 3, "gloo")
    merged = merge(tmp_path / "in", tmp_path / "out")
    torch.testing.assert_close(merged, whole | same, rtol=0, atol=0)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A folder with a random GPT-2 in several files, and the tokens of a text."""
    needs((BUILD / "bin/gpt2").exists(), "the example gpt2, which needs libtorch")
    folder = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    sizes = {"n_embd": 24, "n_head": 3, "n_layer": 2, "n_positions": 16, "vocab_size": 53}
    config = GPT2Config(**sizes, initializer_range=0.2, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    in_a_child(model.save_pretrained)(folder, max_shard_size="30KB")
    tokenizer = Tokenizer(models.WordLevel({f"é{number}": number for number in range(53)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    numbers = [at * at % 53 for at in range(BATCH * LENGTH + 1)]
    (folder / "text").write_text("\r\n".join(f"é{each}" for each in numbers), "utf-8-sig")
    run([sys.executable, ROOT / "examples/gpt2/tokenise.py", folder, "text", "tokens"], cwd=folder)
    assert load_file(folder / "tokens")["tokens"].tolist() == numbers
    return folder


def train(folder, *flags, status=0):
    sizes = ["--batch", BATCH, "--length", LENGTH, "--rate", 0.01]
    return run([BUILD / "bin/gpt2", folder, folder / "tokens", *sizes, *flags], status)


def losses_in(output):
    return [float(loss) for loss in re.findall(r"loss=(\S+)", output)]


def sequences_of(folder):
    return load_file(folder / "tokens")["tokens"].long().unfold(0, LENGTH + 1, LENGTH)


@pytest.fixture(scope="module")
@in_a_child
def expected_losses(tiny):
    model = GPT2LMHeadModel.from_pretrained(tiny)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    rows = sequences_of(tiny)
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        loss = model(rows, labels=rows).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--nproc 2",
        "--nproc 3 --shard",
        "--nproc 2 --tensor 2",
        "--nproc 4 --tensor 2 --shard --backend gloo",
    ],
)
def test_every_mode_has_the_losses_of_transformers(tiny, expected_losses, flags):
    losses = losses_in(train(tiny, "--steps", 4, *flags.split()))
    assert losses == pytest.approx(expected_losses, abs=1e-4)


def test_bfloat16_resumes_from_float32_and_stays_near_them(tiny, expected_losses, tmp_path):
    first = train(tiny, "--steps", 1, "--output", tmp_path)
    second = train(tiny, "--steps", 4, "--nproc", 2, "--shard", "--bfloat16", "--output", tmp_path)
    assert losses_in(first + second) == pytest.approx(expected_losses, abs=0.05)


def test_a_run_resumes_on_three_ranks_and_its_result_loads(tiny, expected_losses, tmp_path):
    first = train(tiny, "--steps", 2, "--nproc", 2, "--shard", "--output", tmp_path / "run")
    flags = ["--nproc", 3, "--tensor", 3, "--output", tmp_path / "run"]
    second = train(tiny, "--steps", 4, *flags, "--logits", tmp_path / "logits")
    assert losses_in(first + second) == pytest.approx(expected_losses, abs=1e-4)
    assert losses_in((tmp_path / "run/gpt2.rank2.log").read_text()) == losses_in(second)

    assert readers_agree(tiny, tmp_path) is True


@in_a_child
def readers_agree(tiny, tmp_path):
    last = tmp_path / "run/step-00000004"
    merge(last, tmp_path / "tuned/model.safetensors", "--prefix", "model")
    shutil.copy(tiny / "config.json", tmp_path / "tuned")
    model, report = GPT2LMHeadModel.from_pretrained(tmp_path / "tuned", output_loading_info=True)
    assert not any(report.values())
    logits = merge(tmp_path / "logits", tmp_path / "logits.safetensors")["logits"]
    expected = model(sequences_of(tiny)[:1, :-1]).logits[0]
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)

    for folder in (last, tmp_path / "run/step-00000002"):
        merged = merge(folder, tmp_path / "all.safetensors")
        state = {name: torch.zeros_like(tensor) for name, tensor in merged.items()}
        dcp.load(state, storage_reader=HuggingFaceStorageReader(str(folder)), no_dist=True)
        torch.testing.assert_close(state, merged, rtol=0, atol=0, equal_nan=True)
    return True  # A child that crashes gives its status instead.


def test_a_resumed_run_draws_the_same_dropout_and_batches(tiny, tmp_path):
    flags = ["--nproc", 2, "--shard", "--dropout", 0.3, "--batch", 2]
    parts = [train(tiny, *flags, "--steps", steps, "--output", tmp_path) for steps in (3, 5)]
    assert losses_in("".join(parts)) == losses_in(train(tiny, *flags, "--steps", 5))


def test_mistakes_are_named(tiny, tmp_path):
    assert "lower --batch or --length" in train(tiny, "--batch", 6, status=1)
    assert "not finite" in train(tiny, "--rate", 1e30, status=1)
    assert "--rate needs a number from 0 up" in train(tiny, "--rate", "1,5", status=2)
    for name in ("config.json", "tokens"):
        shutil.copy(tiny / name, tmp_path)
    save_file({"wte.weight": torch.zeros(2, 2)}, tmp_path / "model.safetensors")
    assert '"wte.weight" is [2, 2] of float32' in train(tmp_path, status=1)
