"""fine_tune.py MODEL REPORT: some steps of Hugging Face's Trainer. It knows nothing of cohort."""

import json
import os
import sys

import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

folder, report = sys.argv[1:]
text = (
    "A rank that waits for another should be told why. When the ranks disagree, the error names "
    "the one that differs, and the line at which it made its call. When one of them dies, all "
    "others hear of it at once, and none of them waits for half an hour to find that out."
)
tokens = AutoTokenizer.from_pretrained(folder)(text).input_ids
samples = [
    {"input_ids": tokens[at : at + 12], "labels": tokens[at : at + 12]} for at in (0, 12, 24, 36)
]
model = AutoModelForCausalLM.from_pretrained(folder, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
ranks = int(os.environ.get("WORLD_SIZE", 1))
arguments = TrainingArguments(
    "output",
    use_cpu=True,
    ddp_backend="gloo" if ranks > 1 else None,
    per_device_train_batch_size=len(samples) // ranks,
    max_steps=3,
    optim="sgd",
    learning_rate=0.02,
    logging_steps=1,
    save_strategy="no",
    report_to=[],
)
trainer = Trainer(model, arguments, train_dataset=samples)
trainer.train()
if trainer.is_world_process_zero():
    outcome = {
        "backend": dist.group.WORLD.name() if ranks > 1 else None,
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "weights": model.transformer.h[2].mlp.c_fc.bias.tolist(),
    }
    with open(report, "w") as file:
        json.dump(outcome, file)
