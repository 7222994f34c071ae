"""Trainer's runs with and without replay, and what must hold of them, on the CPU and on a GPU."""

import os
from functools import partial
from unittest import mock

import numpy as np
import torch
import transformers
from replay_runs import BERT_DROPOUT, Run, assert_agree, assert_replayed, bert, llama, running, warnings_of_ours

import fastbatch as fb


def text_rows(count=48, labels=None, longest=60):
    draw = np.random.default_rng(0)
    rows = [draw.integers(3, 64, draw.choice([3, 5, 8, 13, longest])).tolist() for _ in range(count)]
    return [{"input_ids": ids, "labels": ids if labels is None else ids[0] % labels} for ids in rows]


def trainer_for(folder, model, rows, **arguments):
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": model.device.type == "cpu"}
    plain = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "num_train_epochs": 1, "logging_steps": 1}
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "label_names": ["labels"]}
    args = transformers.TrainingArguments(str(folder), **quiet | plain | sizes | arguments)
    trainer = transformers.Trainer(model, args, fb.Collator(pad_token_id=0), rows, rows[:12])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def training(make_trainer, device, how, **options):
    """A whole run as one step: its update and its logged losses."""
    # transformers 4 leaves its mixed precision in the environment, for all later trainers.
    with running(how, device) as counts, warnings_of_ours() as said, mock.patch.dict(os.environ):
        trainer = make_trainer()
        weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
        before = torch.nn.utils.parameters_to_vector(weights).detach()
        if how != "stock":
            fb.attach(trainer, **{"cuda_graphs": True} | options)
        trainer.train()
    losses = [logged[name] for logged in trainer.state.log_history for name in ("loss", "eval_loss") if name in logged]
    results = [torch.nn.utils.parameters_to_vector(weights).detach() - before, torch.tensor(losses)]
    return Run([results], [counts.replays // (2 * trainer.state.global_step)], said, counts)


MERGED = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
CHECKPOINTING = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 3}
classifier = partial(bert, head="ForSequenceClassification", num_labels=3)
# name: (what makes the model, its rows, Trainer's arguments, the run to agree with)
TRAININGS = {
    "a classifier, with evaluation": (classifier, text_rows(labels=3), EVALUATING, "stock"),
    "a classifier with dropout": (partial(classifier, **BERT_DROPOUT), text_rows(labels=3), {"bf16": True}, "eager"),
    "merged passes": (llama, text_rows(), MERGED, "stock"),
    "merged passes with LoRA": (partial(llama, lora=0.0), text_rows(), MERGED | CHECKPOINTING | EVALUATING, "stock"),
    "merged passes with dropout": (
        partial(llama, lora=0.2),
        text_rows(),
        MERGED | CHECKPOINTING | {"bf16": True},
        "eager",
    ),
}


def check_training(device, folder, make, rows, arguments, against):
    def make_trainer():
        return trainer_for(folder, make(device), rows, **arguments)

    options = {"pass_tokens": 1000} if "gradient_accumulation_steps" in arguments else {}
    found, expected = (training(make_trainer, device, how, **options) for how in ("replayed", against))
    assert_replayed(found)
    assert_agree(found, expected, 1e-2 if arguments.get("bf16") and device == "cuda" else 2e-4)
    assert not options or found.replays[0] < 4, f"each micro-batch had a pass of its own: {found.counts}"
    assert not found.counts.alive, f"{len(found.counts.alive)} graphs outlive the training"
