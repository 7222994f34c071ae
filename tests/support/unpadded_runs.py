"""Balanced ranks and sharded models: on one rank, and on two when torchrun runs this file."""

import logging
import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import datasets
import torch
import transformers
from processes import run_as_rank
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy, normalize
from trainer_runs import RANKS, TASKS, VERSION_5, summed_loss, task_rows, tiny, trainer_of, weights_of

import fastbatch as fb
from fastbatch.common.overriding import overridden
from fastbatch.models.patching.scratch import is_scratch

ROWS = 32


def class_weighted(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits, labels, weight=torch.tensor([1.0, 5.0, 0.2]))


def class_weighted_by_hand(outputs, labels, num_items_in_batch):
    weights = torch.tensor([1.0, 5.0, 0.2])[labels]
    return (cross_entropy(outputs.logits, labels, reduction="none") * weights).sum() / weights.sum()


def contrastive(outputs, labels, num_items_in_batch):
    vectors, alike = normalize(outputs.logits), (labels == labels[:, None]).float()
    return cross_entropy(vectors @ vectors.T * 5, alike / alike.sum(1, keepdim=True))


def smoothed(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], label_smoothing=0.1)


# name: (task, the user's loss, whether it is a mean over rows or labels)
LOSSES = {
    "classification": ("classification", None, True),
    "regression": ("regression", None, True),
    "token classification": ("token classification", None, True),
    "causal": ("causal", None, True),
    "seq2seq": ("seq2seq", None, True),
    "summed": ("classification", summed_loss, True),
    "reads logits": ("causal", smoothed, True),
    "class-weighted": ("classification", class_weighted, False),
    "class-weighted by hand": ("classification", class_weighted_by_hand, False),
    "contrastive": ("classification", contrastive, False),
}


@contextmanager
def logged_lines():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("fastbatch").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("fastbatch").removeHandler(handler)


@contextmanager
def inputs_of(layer, note):
    """Gives a list that gets `note(module, first input)` for each call of the layer or a replica, but not a check's.

    Of a call that has only keywords, `note` gets those. A hook would be unknown code, and so keep the padding in.
    """
    notes, call, mark = [], torch.nn.Module._call_impl, object()

    def noting(module, /, *args, **kwargs):
        if vars(module).get("noted_by") is mark and not is_scratch(module):
            notes.append(note(module, args[0] if args else kwargs))
        return call(module, *args, **kwargs)

    with mock.patch.object(torch.nn.Module, "_call_impl", noting), overridden(layer, noted_by=mark):
        yield notes


def tokens_trained(model):
    """Counts the tokens of each pass with gradients through the model's first linear layer, in a `with` block."""
    layer = next((part for part in model.modules() if isinstance(part, torch.nn.Linear)), torch.nn.Identity())
    return inputs_of(layer, lambda _, hidden: hidden.shape[:-1].numel() * torch.is_grad_enabled())


def update_of(trainer, weights=weights_of, keeps_padding=False, **options):
    """What training does to the weights, with the tokens that it computed, and what it logged and warned of."""
    before = weights(trainer.model)
    with logged_lines() as lines, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fb.attach(trainer, **options)
        if keeps_padding:
            fb.unpad(trainer.model, method="off")
        with tokens_trained(trainer.model) as tokens:
            trainer.train()
    warned = [str(warning.message) for warning in caught if "fastbatch" in str(warning.message)]
    return weights(trainer.model) - before, sum(tokens), lines, warned


def against_random(make_trainer, weights=weights_of, **options):
    ours, tokens, lines, warned = update_of(make_trainer(), weights, balance_ranks=True, **options)
    theirs, padded, *_ = update_of(make_trainer(), weights, keeps_padding=True, strategy="random", loss_mean="labels")
    error = float((ours - theirs).norm() / theirs.norm())
    return {"error": error, "tokens": tokens, "padded": padded, "lines": lines, "warnings": warned}


def update(folder, loss, accumulated):
    task, function, is_mean = LOSSES[loss]
    arguments = {
        "extras": {"compute_loss_func": function},
        "per_device_train_batch_size": 16 // RANKS // accumulated,
        "gradient_accumulation_steps": accumulated,
        "num_train_epochs": 1,
        "learning_rate": 0.05,
    }
    options = {"force": loss == "reads logits", "loss_mean": "labels" if function and is_mean else None}
    return against_random(lambda: trainer_of(folder, TASKS[task](), task_rows(task, ROWS), **arguments), **options)


def by_rows(folder, reduction):
    """A loss that sums over each row's labels, as a CRF's does: the error of one step against the stock weights."""

    def loss(outputs, labels, num_items_in_batch=None):
        return getattr(cross_entropy(outputs.logits.mT, labels, reduction="none").sum(1), reduction)()

    make, rows = TASKS["token classification"], task_rows("token classification", 16)
    batch, reference = fb.Collator(pad_token_id=0)(rows), make()
    (loss(reference(**batch), batch["labels"]) / (4 if reduction == "sum" else 1)).backward()
    expected = -torch.cat([weight.grad.flatten() for weight in reference.parameters()])
    arguments = {"gradient_accumulation_steps": 4 // RANKS, "num_train_epochs": 1}
    trainer = trainer_of(folder, make(), rows, extras={"compute_loss_func": loss}, **arguments)
    update, *_ = update_of(trainer, balance_ranks=True, force=True, loss_mean="rows")
    return float((update - expected).norm() / expected.norm())


class Gathering(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = tiny("", "llama")

    def forward(self, **batch):
        mine = self.encoder(**batch)[0][:, 0]
        torch.distributed.all_reduce(everyones := mine.detach().clone())
        return (mine * everyones).sum()


def gathering(folder):
    """The tokens of each step, where `forward` waits for the other rank and rank 0 starts without padding."""
    model, steps = fb.unpad(Gathering(), force=True), []
    for step in range(3):
        lengths = (9, 9) if step == torch.distributed.get_rank() == 0 else (9, 2)
        rows = [{"input_ids": [5 + i] * length} for i, length in enumerate(lengths)]
        with tokens_trained(model) as tokens:
            model(**fb.Collator(pad_token_id=0)(rows)).backward()
        steps.append(tokens[-1])
    return steps


def resumed(folder):
    """The weights of an unbroken run with dropout, and of one resumed inside its second epoch."""
    # On two CPU ranks transformers 4 cannot load its own optimizer state, and then it saves no random state either.
    whole = VERSION_5 or RANKS == 1
    saving = {"save_strategy": "steps", "save_steps": 1, "save_only_model": not whole}

    def run(checkpoint=None):
        model = tiny("ForSequenceClassification", num_labels=3, hidden_dropout_prob=0.2 if whole else 0.0)
        rows = task_rows("classification", 12 * RANKS)
        trainer = trainer_of(folder / "resumed", model, rows, learning_rate=0.05, **{} if checkpoint else saving)
        fb.attach(trainer, balance_ranks=True)
        trainer.train(checkpoint)
        trainer.accelerator.wait_for_everyone()
        return weights_of(model)

    return run(), run(str(folder / "resumed" / "checkpoint-4"))


def predicted(folder, loss):
    """predict() on planned batches and in the stock Trainer."""
    task, function, _ = LOSSES[loss]
    rows, results = datasets.Dataset.from_list(task_rows(task, 16)), []
    for attached in (True, False):
        model = TASKS[task]()
        model.config.use_cache = False
        # With this on, the stock Trainer multiplies a classifier's loss by the number of ranks.
        arguments = {"per_device_eval_batch_size": 4, "average_tokens_across_devices": False}
        trainer = trainer_of(folder, model, rows, extras={"compute_loss_func": function}, **arguments)
        if attached:
            fb.attach(trainer, balance_ranks=True)
        results.append(trainer.predict(rows))
    return results


def whole_weights(model):
    return torch.cat([getattr(w, "full_tensor", w.detach)().detach().flatten() for w in model.parameters()])


def sharded(folder, task):
    """FSDP2, which transformers 5 sets up as it loads a model."""
    saved, kind = folder / task, type(model := TASKS[task]())
    model.save_pretrained(saved)
    torch.distributed.barrier()

    def make_trainer():
        model = kind.from_pretrained(saved, distributed_config=transformers.distributed.DistributedConfig(fsdp_size=2))
        return trainer_of(folder, model, task_rows(task, ROWS), learning_rate=0.05, num_train_epochs=1)

    return against_random(make_trainer, whole_weights)


def sharded_by_hand(folder, family, order):
    """A loop of the user's, in which only rank 0 has padding: the gradient's error, the tokens and the warnings."""
    rank, gradients, make = torch.distributed.get_rank(), [], partial(tiny, "ForCausalLM", family, "eager")
    lengths = ([50, 3, 4, 5, 6, 7], [9, 9])[rank]
    rows = [{"input_ids": list(range(start, start + length))} for start, length in enumerate(lengths, 3)]
    batch = fb.CausalLMCollator(pad_token_id=0)(rows)

    def shard(model):
        for part in [*next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList)), model]:
            fully_shard(part, mesh=torch.distributed.init_device_mesh("cpu", (2,)))

    unpad = partial(fb.unpad, keep_logits=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for changes in ([shard], [unpad, shard] if order == "unpadded first" else [shard, unpad]):
            model = make()
            for change in changes:
                change(model)
            with tokens_trained(model) as tokens:
                model(**batch).loss.backward()
            gradients.append(torch.cat([weight.grad.full_tensor().flatten() for weight in model.parameters()]))
    error = float((gradients[1] - gradients[0]).norm() / gradients[0].norm())
    return error, sum(tokens), [str(warning.message) for warning in caught if "fastbatch" in str(warning.message)]


UPDATES = [*((loss, 1) for loss in LOSSES), ("token classification", 2), ("causal", 2), ("summed", 2)]
ORDERS = ["unpadded first", "sharded first"]
PREDICTIONS = ["classification", "contrastive", "class-weighted"]
SHARDED = ["causal", "classification"]
RUNS = [
    *((update, *case) for case in UPDATES),
    (resumed,),
    *((by_rows, reduction) for reduction in ("mean", "sum")),
    (gathering,),
    *((sharded_by_hand, family, order) for family in ("llama", "bloom") for order in ORDERS),
    *((predicted, loss) for loss in PREDICTIONS),
    *((sharded, task) for task in SHARDED if VERSION_5),
]

if __name__ == "__main__":
    run_as_rank(RUNS)
