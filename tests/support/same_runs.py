"""`attach(trainer)` against the stock trainer, on one rank, and on two when torchrun runs this file."""

import copy
import warnings
from functools import partial

import accelerate
import datasets
import pytest
import torch
import transformers
from processes import run_as_rank
from torch.utils.data import WeightedRandomSampler
from toys import Stream
from trainer_runs import RANKS, TASKS, VERSION_5, task_rows, tiny, trainer_of, weights_of
from unpadded_runs import LOSSES, logged_lines, tokens_trained, whole_weights

import fastbatch as fb

TIMES = "runtime", "per_second", "preparation_time", "step_time", "_time", "/time"


def run_of(trainer, weights=weights_of, held_out=None, first_weights=None, options=None, checkpoint=None):
    """All that a run shows: its update, its batches, the figures that it logs, and the tokens that it computes."""
    before, batches = (first_weights or weights)(trainer.model), []

    def noting(batch):
        columns = batch.items() if hasattr(batch, "items") else ()
        batches.append([ids.tolist() for name, ids in columns if "input_ids" in name])
        return count_operations(batch)

    with logged_lines() as lines, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if options is not None:
            fb.attach(trainer, **options)
        # Trainer calls this for each micro-batch. A `training_step` of ours would be unknown code.
        count_operations, trainer.floating_point_ops = trainer.floating_point_ops, noting
        with tokens_trained(trainer.model) as tokens:
            trainer.train(checkpoint)
            if held_out is not None:
                trainer.evaluate(datasets.Dataset.from_list(held_out) if isinstance(held_out, list) else held_out)
    history = trainer.state.log_history
    figures = [{name: float(x) for name, x in entry.items() if not name.endswith(TIMES)} for entry in history]
    warned = [str(warning.message) for warning in caught if "fastbatch" in str(warning.message)]
    return weights(trainer.model) - before, batches, figures, sum(tokens), lines, warned


def against_stock(make_trainer, *arguments, **options):
    update, batches, figures, tokens, lines, warned = run_of(make_trainer(), *arguments, options=options)
    expected, stock_batches, stock_figures, padded, *_ = run_of(make_trainer(), *arguments)
    error = float((update - expected).norm() / expected.norm())
    ours = {"error": error, "tokens": tokens, "padded": padded, "lines": lines, "warnings": warned}
    return ours | {"batches": (batches, stock_batches), "figures": (figures, stock_figures)}


def assert_same_run(found, saves=True):
    assert found["batches"][0] == found["batches"][1] != []
    assert found["error"] < 1e-5
    for ours, theirs in zip(*found["figures"], strict=True):
        # transformers 4 rounds the losses that it logs to four places.
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5 if VERSION_5 else 1.1e-4, nan_ok=True)
    if saves:
        assert found["tokens"] < 0.9 * found["padded"]
        assert found["warnings"] == []


def skewed_rows(task="classification", count=24):
    """Long enough for "groups" to pay, which is all that BERT has under transformers 4."""
    generator = torch.Generator().manual_seed(0)
    rows = [
        torch.randint(3, 60, [120 if i % 5 == 0 else 2 + i % 24], generator=generator).tolist() for i in range(count)
    ]
    labels = {"causal": list, "seq2seq": lambda ids: ids[:5], "token classification": lambda ids: [n % 3 for n in ids]}
    label = {"regression": lambda i: i / 7}.get(task, lambda i: i % 3)
    return [
        {"input_ids": ids, "labels": labels[task](ids) if task in labels else label(i)} for i, ids in enumerate(rows)
    ]


class Weighted(transformers.Trainer):
    def _get_train_sampler(self, *_):
        rows = len(self.train_dataset)
        return WeightedRandomSampler([1.0 + 4 * (row % 5 == 0) for row in range(rows)], rows)


class OwnStep(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model.train()(**inputs).loss
        self.accelerator.backward(loss)
        return loss.detach()


class ScaledByHand(transformers.Trainer):
    loss_is_scaled_for_ga = True

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        loss = output.loss / self.args.gradient_accumulation_steps
        return (loss, output) if return_outputs else loss


def z_loss(output):
    return output.logits[:, 0].logsumexp(-1).square().mean()


class AddsLater(transformers.Trainer):
    """An ordinary mean at the first step, which reads logits only later, and once on one rank alone."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        if self.is_world_process_zero() and self.state.global_step == 1:
            z_loss(output)
        loss = output.loss + (z_loss(output) if self.state.global_step > 1 and output.logits is not None else 0)
        return (loss, output) if return_outputs else loss


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows)


# Ranks that are handed their batches by rank 0 need one width.
FIXED = fb.Collator(pad_token_id=0, padding="max_length", max_length=120)
# name: (task, arguments)
SET_UPS = {
    **{name: (task, {"extras": {"compute_loss_func": function}}) for name, (task, function, _) in LOSSES.items()},
    "own sampler": ("classification", {"kind": Weighted}),
    "own steps": ("classification", {"kind": OwnStep}),
    "scaled by hand": ("classification", {"kind": ScaledByHand}),
    "adds later": ("causal", {"kind": AddsLater}),
    "checkpointing": ("causal", {"gradient_checkpointing": True}),
    "split_batches": ("classification", {"accelerator_config": {"split_batches": True}}),
    "stream": ("causal", {"hold": Stream, "max_steps": 5, "collator": FIXED}),
    "sized stream": ("classification", {"hold": SizedStream, "num_train_epochs": 2, "collator": FIXED}),
}
# Their own code gets logits for each place.
FORCED = "reads logits", "adds later"
ACCUMULATED = [
    "classification",
    "causal",
    "class-weighted",
    "own sampler",
    "own steps",
    "scaled by hand",
    "split_batches",
]
CASES = [*((name, 1) for name in SET_UPS if name != "scaled by hand"), *((name, 4) for name in ACCUMULATED)]


def trainer_for(folder, name, accumulated=1, **more):
    task, arguments = SET_UPS[name][0], copy.copy(SET_UPS[name][1])
    rows, model = arguments.pop("hold", list)(skewed_rows(task, 62)), TASKS[task]()
    model.config.use_cache = False
    if name == "contrastive":  # It divides by small norms, so in float32 the stock run's own rounding reaches 1e-5.
        model.double()
    usual = {"learning_rate": 0.002 if task == "regression" else 0.02, "num_train_epochs": 1, "logging_steps": 1}
    usual |= {"per_device_train_batch_size": 8 if accumulated == 1 or name == "split_batches" else 4}
    usual |= {"gradient_accumulation_steps": accumulated, "per_device_eval_batch_size": 4}
    return trainer_of(folder, model, rows, **usual | arguments | more)


def same_run(folder, name, accumulated):
    make, held_out = partial(trainer_for, folder, name, accumulated), skewed_rows(SET_UPS[name][0], 11)
    return against_stock(make, weights_of, held_out, force=name in FORCED)


def moved(folder):
    """The weights and the later batches of a stock run, and of runs that stop and go on with and without `attach`."""
    # On two CPU ranks transformers 4 cannot load its own optimizer state.
    arguments = {"num_train_epochs": 2, "save_only_model": not VERSION_5 and RANKS > 1}
    results = []
    for writes, resumes in (({}, None), (None, {})):
        saved = folder / f"moved {writes}"
        first = trainer_for(saved, "classification", save_strategy="steps", save_steps=3, **arguments)
        update, batches, *_ = run_of(first, options=writes)
        first.accelerator.wait_for_everyone()
        second = trainer_for(saved, "classification", **arguments)
        rest = run_of(second, options=resumes, checkpoint=str(saved / "checkpoint-3"))
        results.append((float((rest[0] - update).norm() / update.norm()), rest[1], batches[3:]))
    return results


def tensor_parallel(folder, accumulated):
    saved, kind = folder / "parallel", type(model := tiny("ForCausalLM", "llama", use_cache=False))
    model.save_pretrained(saved)
    torch.distributed.barrier()
    accelerate.Accelerator.multi_device = True  # It allows tensor parallelism only on accelerators.

    def make():
        config = transformers.distributed.DistributedConfig(tp_size=2)
        arguments = {"learning_rate": 0.02, "num_train_epochs": 1, "gradient_accumulation_steps": accumulated}
        return trainer_of(
            folder, kind.from_pretrained(saved, distributed_config=config), task_rows("causal", 24), **arguments
        )

    return against_stock(make, whole_weights)


if __name__ == "__main__":
    parallel = [(tensor_parallel, accumulated) for accumulated in (1, 2) if VERSION_5]
    run_as_rank([*((same_run, *case) for case in CASES), (moved,), *parallel])
