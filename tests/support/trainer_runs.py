"""Runs through Trainer that tests make on one rank, and that torchrun makes on two by running this file."""

import gc
import os

import datasets
import numpy as np
import torch
import transformers
from processes import run_as_rank
from toys import Recorder, Stream, named_rows

import fastbatch as fb
from fastbatch.models.checking import support
from fastbatch.models.layout.prices import prices_of

VERSION_5 = int(transformers.__version__.split(".")[0]) >= 5
RANKS = int(os.environ.get("WORLD_SIZE", 1))
datasets.disable_progress_bars()


def trainer_of(folder, model, rows, collator=None, kind=transformers.Trainer, extras=None, **arguments):
    defaults = {
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "save_strategy": "no",
        "num_train_epochs": 2,
        "optim": "sgd",
        "lr_scheduler_type": "constant",
        "learning_rate": 1.0,
        "max_grad_norm": 0,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 2,
        "ddp_backend": "gloo" if RANKS > 1 else None,
    }
    settings = (
        transformers.Seq2SeqTrainingArguments if kind is transformers.Seq2SeqTrainer else transformers.TrainingArguments
    )
    data = datasets.Dataset.from_list(rows) if isinstance(rows, list) else rows
    trainer = kind(
        model,
        settings(str(folder), **defaults | arguments),
        collator or fb.Collator(pad_token_id=0),
        data,
        **extras or {},
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def prices_of_a_real_model(backbone, device):
    """Under transformers 4 most encoders have only "groups", and on a toy a further pass never pays."""
    prices, times = prices_of(backbone, device), 30 if getattr(backbone.config, "is_toy", False) else 1
    return prices._replace(token=times * prices.token, pair=times * prices.pair)


if not VERSION_5:
    support.prices_of = prices_of_a_real_model


def tiny(head, family="bert", attention="sdpa", **changes):
    """A small model of a real family, without dropout, whose weights are large enough to show a leak."""
    config = transformers.AutoConfig.for_model(family)
    sizes = {
        "vocab_size": 60,
        "hidden_size": 16,
        "embedding_size": 16,
        "intermediate_size": 16,
        "d_ff": 16,
        "d_kv": 8,
        "head_dim": 8,
        "num_hidden_layers": 2,
        "num_decoder_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "initializer_range": 0.3,
        "max_position_embeddings": 128,
        "sliding_window": 4,
        "local_attention": 4,
    }
    known = {name: value for name, value in sizes.items() if name in vars(config) or name in config.attribute_map}
    no_dropout = {name: 0.0 for name, value in vars(config).items() if "drop" in name and isinstance(value, float)}
    ids = {
        "pad_token_id": 1 if "roberta" in family or family == "camembert" else 0,
        "bos_token_id": 2,
        "eos_token_id": 2,
        "decoder_start_token_id": 0,
    }
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(family, is_toy=True, **known | no_dropout | ids | changes)
    return getattr(transformers, f"AutoModel{head}").from_config(
        config, attn_implementation="eager" if family == "t5" else attention
    )


def weights_of(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


class EpochMarker(transformers.TrainerCallback):
    def on_epoch_end(self, *_, model, **__):
        model.seen.append("epoch")


COVERAGE = {
    "uniform": (41, {"strategy": "uniform"}, {}),
    "few rows": (3, {"strategy": "uniform"}, {}),
    "budget": (43, {"max_tokens": 60}, {"gradient_accumulation_steps": 3}),
    "split": (45, {"strategy": "split", "micro_batches": 3}, {}),
    "split, accumulated": (35, {"strategy": "split"}, {"gradient_accumulation_steps": 2}),
    "workers": (41, {"max_tokens": 60}, {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}),
    "already sharded": (8, {"sampler": fb.BatchSampler(fb.lengths_of(named_rows(8)), 2, rank=1, world_size=2)}, {}),
    "batches of 1, 2 and 3": (6, {"sampler": fb.BatchSampler([120, 60, 60, 40, 40, 40], max_tokens=120)}, {}),
    "split where it pays": (300, {"strategy": "split"}, {"per_device_train_batch_size": 32}),
    "shapes": (21, {"sampler": fb.ShapeSampler([(i % 4, 9) for i in range(21)], 4)}, {}),
    "stream": (41, {"max_tokens": 60}, {"max_steps": 40}),
}


def coverage(folder, case):
    """The batches that the model was given in the first two epochs."""
    count, options, arguments = COVERAGE[case]
    model, rows = Recorder(), named_rows(count)
    trainer = trainer_of(folder, model, Stream(rows) if case == "stream" else rows, **arguments)
    trainer.add_callback(EpochMarker())
    fb.attach(trainer, **options)
    trainer.train()
    first, second = [i for i, entry in enumerate(model.seen) if entry == "epoch"][:2]
    return [model.seen[:first], model.seen[first + 1 : second]]


RESUMES = {
    "uniform": ({"strategy": "uniform"}, {}),
    "budget": (
        {"max_tokens": 60},
        {"gradient_accumulation_steps": 2, "dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    ),
    "split": ({"strategy": "split", "micro_batches": 3}, {}),
}


def resume(folder, case):
    """(batches, weights) of an unbroken run, of one resumed inside epoch 2, and of one resumed at its start."""
    options, arguments = RESUMES[case]
    # On two CPU ranks transformers 4 cannot load its own optimizer state, and then it saves no random state either.
    whole = VERSION_5 or RANKS == 1

    def run(checkpoint=None):
        gc.collect()  # A forked worker must not be the one that clears an earlier trainer away.
        model = Recorder(dropout=0.3 if whole else 0.0)
        saving = {} if checkpoint else {"save_strategy": "steps", "save_steps": 1, "save_only_model": not whole}
        trainer = trainer_of(folder / case, model, named_rows(37), num_train_epochs=3, **arguments, **saving)
        fb.attach(trainer, **options)
        trainer.train(checkpoint and str(folder / case / f"checkpoint-{checkpoint}"))
        trainer.accelerator.wait_for_everyone()
        return (model.seen, weights_of(model)), trainer.state.global_step // 3

    unbroken, steps = run()
    return unbroken, run(steps + 1)[0], run(steps)[0]


def task_rows(task, count=14):
    generator, rows = np.random.default_rng(0), []
    for i in range(count):
        ids = generator.integers(3, 60, generator.integers(2, 30)).tolist()
        labels = {
            "regression": i / 7,
            "token classification": [-100 if i == 3 else token % 3 for token in ids],
            "few labels": [-100 if len(ids) < 20 else token % 3 for token in ids],
            "causal": [-100, -100, *ids[2:]],
            "packed": ids,
            "seq2seq": ids[: 1 + i % 5],
        }
        rows.append({"input_ids": ids, "labels": labels.get(task, i % 3)})
    return rows


def summed_loss(outputs, labels, num_items_in_batch):
    return torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch * 3


class TripledLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return 3 * model(**inputs).loss


class MaskedMean(transformers.Trainer):
    """Its gradient is NaN for a batch without labels."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, logits = inputs.pop("labels"), model(**inputs).logits
        losses = torch.nn.functional.cross_entropy(logits.mT, labels.clamp(min=0), reduction="none")
        return (losses * (labels >= 0)).sum() / (labels >= 0).sum()


TASKS = {
    "few labels": lambda: tiny("ForTokenClassification", num_labels=3),
    "classification": lambda: tiny("ForSequenceClassification", num_labels=3),
    "regression": lambda: tiny("ForSequenceClassification", num_labels=1),
    "token classification": lambda: tiny("ForTokenClassification", num_labels=3),
    "causal": lambda: tiny("ForCausalLM", "llama"),
    "seq2seq": lambda: tiny("ForSeq2SeqLM", "t5"),
    "compute_loss_func": lambda: tiny("ForSequenceClassification", num_labels=3),
    "compute_loss": lambda: tiny("ForSequenceClassification", num_labels=3),
}
# Each takes all 14 rows in one step.
STEPS = {
    "split": ({"strategy": "split", "micro_batches": 3}, {"per_device_train_batch_size": 14 // RANKS}),
    "split, accumulated": (
        {"strategy": "split"},
        {"per_device_train_batch_size": 4 // RANKS, "gradient_accumulation_steps": 4},
    ),
    "budget": ({"max_tokens": 70}, {"gradient_accumulation_steps": 16}),
}


def gradient_error(folder, task, step):
    """How far one step's update and logged loss are from those of one large batch, relatively."""
    rows, (options, arguments) = task_rows(task), STEPS[step]
    make, collator = TASKS.get(task, TASKS["causal"]), fb.Collator(pad_token_id=0)
    reference, model = make(), make()
    loss = reference(**collator(rows)).loss * (3 if task.startswith("compute_loss") else 1)
    loss.backward()
    expected = torch.cat(
        [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in reference.parameters()]
    )
    trainer = trainer_of(
        folder,
        model,
        rows,
        fb.PackingCollator(model=model) if task == "packed" else collator,
        {"compute_loss": TripledLoss, "few labels": MaskedMean}.get(task, transformers.Trainer),
        {"compute_loss_func": summed_loss} if task == "compute_loss_func" else None,
        num_train_epochs=1,
        **arguments,
    )
    fb.attach(trainer, **options)
    result = trainer.train()
    assert result.global_step == 1
    update = weights_of(reference) - weights_of(model)
    return max(float((update - expected).norm() / expected.norm()), abs(result.training_loss / loss.item() - 1))


EVALUATIONS = [("classification", 3), ("classification", 1), ("token classification", 11), ("causal", 9)]


def evaluation(folder, task, count):
    """Two calls of predict(), what compute_metrics got, and what the model gives for one large batch."""
    model, rows, given = TASKS[task]().eval(), task_rows(task, count), []
    model.config.use_cache = False
    expected = model(**fb.Collator(pad_token_id=0)(rows))
    extras = {"compute_metrics": lambda prediction: given.append(prediction) or {}}
    trainer = trainer_of(
        folder, model, None, extras=extras, include_for_metrics=["inputs", "loss"], dataloader_drop_last=True
    )
    fb.attach(trainer, strategy="uniform")
    data = datasets.Dataset.from_list(rows)
    return (
        [trainer.predict(data), trainer.predict(data)],
        given[0],
        (expected.loss.item(), expected.logits.detach().numpy()),
    )


def meetings(folder, static_graph):
    """Our calls that wait for the other rank in two steps of 3 split batches each, and the update's error."""
    calls, updates = [], []
    for options in ({"strategy": "split", "micro_batches": 6}, {"strategy": "random"}):
        arguments = {"gradient_accumulation_steps": 1 if static_graph else 3, "max_steps": 2}
        arguments |= {"ddp_static_graph": True, "ddp_find_unused_parameters": False} if static_graph else {}
        trainer = trainer_of(folder, Recorder(), named_rows(96), per_device_train_batch_size=8, **arguments)
        for name in ("gather", "reduce") if not updates else ():
            stock = getattr(trainer.accelerator, name)
            setattr(trainer.accelerator, name, lambda *given, own=stock: calls.append(own.__name__) or own(*given))
        fb.attach(trainer, **options)
        trainer.train()
        updates.append(weights_of(trainer.model) - weights_of(Recorder()))
    return calls, float((updates[0] - updates[1]).norm() / updates[1].norm())


def refusal(folder):
    try:
        fb.attach(trainer_of(folder, Recorder(), named_rows(41), per_device_train_batch_size=1), strategy="uniform")
    except ValueError as error:
        return str(error)


def other_lengths(folder):
    """What training says, and the labels predicted, when each rank crops the rows in its own way."""
    rows = [row | {"labels": i % 3} for i, row in enumerate(named_rows(20, seed=int(os.environ["RANK"])))]
    trainer = trainer_of(folder, Recorder(), rows)
    fb.attach(trainer, strategy="uniform")
    try:
        trainer.train()
    except ValueError as error:
        return str(error), trainer.predict(rows).label_ids.tolist()


def other_rows(folder):
    """What training and prediction say when each rank has the equally long rows in its own order."""
    order = np.random.default_rng(int(os.environ["RANK"])).permutation(20).tolist()
    rows, messages = [{"input_ids": [n + 1] * 4, "labels": n % 3} for n in order], []
    fb.attach(trainer := trainer_of(folder, Recorder(), rows), strategy="uniform")
    for run in trainer.train, lambda: trainer.predict(rows):
        try:
            run()
        except ValueError as error:
            messages.append(str(error))
    return messages


RUNS = [
    (other_lengths,),
    (other_rows,),
    *((coverage, case) for case in COVERAGE),
    *((resume, case) for case in RESUMES),
    *((gradient_error, task, step) for task in [*TASKS, "packed"] for step in STEPS),
    *((evaluation, *case) for case in EVALUATIONS),
    (refusal,),
    *((meetings, static_graph) for static_graph in ([False, True] if VERSION_5 else [False])),
]

if __name__ == "__main__":
    run_as_rank(RUNS)
