"""Runs with accumulation, whose passes are seen without a hook, since a hook would keep the padding."""

import random
import re
import warnings
from dataclasses import dataclass

import datasets
import peft
import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from trainer_runs import VERSION_5, tiny, trainer_of, weights_of
from unpadded_runs import logged_lines

import fastbatch as fb

# Row i begins with the id FIRST_NAME + i, which is nowhere else. So no two share a prefix, and a pass shows its rows.
FIRST_NAME, VOCABULARY = 60, 200
# A bound that no step here reaches.
ANY_STEP = {"pass_tokens": 100_000}
STAYED_APART = "micro-batches stayed apart, because "
TIMES = "runtime", "per_second", "_time", "/time"
# GRPO and RLOO average these over micro-batches, between which rows move.
REGROUPED_MEANS = "entropy", "kl", "clip_ratio"
HEADS = {
    "causal": ("ForCausalLM", "llama", {"use_cache": False}),
    "classification": ("ForSequenceClassification", "bert", {"num_labels": 3}),
    "token classification": ("ForTokenClassification", "bert", {"num_labels": 3}),
}


def skewed_lengths(count=28):
    """At a batch of 2 and four micro-batches, there are three steps and a short one."""
    return [100 if i % 7 == 0 else 2 + 5 * i % 23 for i in range(count)]


def rows_of(lengths, task="causal"):
    generator = random.Random(0)
    rows = [[FIRST_NAME + i, *generator.choices(range(3, FIRST_NAME), k=n - 1)] for i, n in enumerate(lengths)]
    if task == "classification":
        return [{"input_ids": ids, "labels": i % 3} for i, ids in enumerate(rows)]
    return [{"input_ids": ids, "labels": ids if task == "causal" else [n % 3 for n in ids]} for ids in rows]


def model_for(task="causal", family=None, **changes):
    head, usual_family, usual = HEADS[task]
    return tiny(head, family or usual_family, **{"vocab_size": VOCABULARY} | usual | changes)


def lora(**changes):
    """Both matrices are random, so that the adapter shows from the first step."""
    return peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **changes)


def in_order(trainer):
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(trainer.train_dataset)
    return trainer


def steps_of(batch, micro_batches):
    return {"per_device_train_batch_size": batch, "gradient_accumulation_steps": micro_batches}


def accumulating(folder, task="causal", model=None, rows=None, **arguments):
    """A Trainer that takes its rows in order, four micro-batches of 2 in a step."""
    usual = steps_of(2, 4) | {"learning_rate": 0.02, "num_train_epochs": 1, "logging_steps": 1}
    rows = rows_of(skewed_lengths(), task) if rows is None else rows
    return in_order(trainer_of(folder, model or model_for(task), rows, **usual | arguments))


def accumulating_trl(folder, kind, with_lora=False, count=28, changes=None, **arguments):
    """The same for one of TRL's trainers. A separate reference model has other weights than the trained one."""
    import trl
    from trl_trainers import small_tokenizer

    tokenizer, generator = small_tokenizer(), random.Random(0)

    def text(length):
        return "".join(generator.choices([" a", " b", " c", " d"], k=length))

    answers = {"SFT": ["completion"], "KTO": ["completion"], "GRPO": [], "RLOO": []}.get(kind, ["chosen", "rejected"])
    rows = [
        {"prompt": text(2 + i % 5 if answers else length)}
        | {name: text(length if n == 0 else 1 + i % 6) for n, name in enumerate(answers)}
        | ({"label": i % 3 == 0} if kind == "KTO" else {})
        for i, length in enumerate(skewed_lengths(count))
    ]
    head, own = ("ForSequenceClassification", {"num_labels": 1}) if kind == "Reward" else ("ForCausalLM", {})
    own |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "initializer_range": 0.1}
    own |= {"family": "llama"} | (changes or {})
    reference, model = tiny(head, **own | {"initializer_range": 0.11}), tiny(head, **own)
    given = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    usual = steps_of(2, 4) | {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "logging_steps": 1}
    usual |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "num_train_epochs": 1}
    if with_lora:
        given["peft_config"] = lora()
    elif kind in ("DPO", "KTO"):
        given["ref_model"] = reference
    if kind in ("GRPO", "RLOO"):
        given["reward_funcs"] = lambda completions, **_: [*map(len, completions)]
        usual |= {"num_generations": 2, "max_completion_length": 4, "max_steps": 3, "beta": 0.0}
        if arguments.get("beta"):  # They load their reference by its name.
            reference.save_pretrained(path := folder / "reference")
            model.config.name_or_path = path
    args = getattr(trl, f"{kind}Config")(
        folder, report_to=[], save_strategy="no", disable_tqdm=True, **usual | arguments
    )
    trainer = getattr(trl, f"{kind}Trainer")(model, args=args, **given)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer if kind in ("GRPO", "RLOO") else in_order(trainer)


class Lookups(TorchFunctionMode):
    """Notes the ids that are looked up in each step, with whether gradients were on. A backward call ends a list."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.steps, self.is_in_step = vocabulary, [], False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if self.is_in_step and function is torch.nn.functional.embedding and len(args[1]) == self.vocabulary:
            self.steps[-1][-1].append((args[0].flatten().tolist(), torch.is_grad_enabled()))
        if self.is_in_step and function is torch.Tensor.backward:
            self.steps[-1].append([])
        return function(*args, **kwargs or {})


class Events(transformers.TrainerCallback):
    """Notes what callbacks are told, and tells `Lookups` of steps. An `on_substep_end` would prevent merging."""

    def __init__(self, lookups):
        self.lookups, self.seen = lookups, []

    def on_step_begin(self, args, state, control, **_):
        self.lookups.steps.append([[]])
        self.lookups.is_in_step = True
        self.on_event(args, state, control)

    def on_pre_optimizer_step(self, args, state, control, **_):
        self.lookups.is_in_step = False
        self.on_event(args, state, control)

    def on_event(self, args, state, control, **_):
        self.seen.append((state.global_step, state.epoch, state.num_input_tokens_seen))

    on_epoch_begin = on_epoch_end = on_step_end = on_log = on_save = on_evaluate = on_event


@dataclass
class Run:
    """All that a run shows. `steps` leaves out the first, in which fastbatch also checks the model on made-up rows."""

    update: torch.Tensor
    figures: list
    events: list
    steps: list
    lines: list
    warnings: list

    def ids(self, gradients=True):
        """For each step and each of its micro-batches, the ids that were looked up during its call."""
        return [
            [[n for ids, has in call if has == gradients for n in ids] for call in step[: -1 if not step[-1] else None]]
            for step in self.steps
        ]

    def tokens(self, gradients=True):
        return [[len(ids) for ids in step] for step in self.ids(gradients)]

    def starts(self, gradients=True):
        """For each step, the micro-batches at which a pass ran."""
        return [[i for i, count in enumerate(step) if count] for step in self.tokens(gradients)]

    def lookups(self, gradients=True):
        return [sum(has == gradients for call in step for _, has in call) for step in self.steps]

    def most_rows(self):
        """The most rows of `rows_of` that were computed during one micro-batch's call."""
        return max(len({n for n in ids if n >= FIRST_NAME}) for step in self.ids() for ids in step)

    def logged_passes(self):
        """The passes and the micro-batches of the log's last line."""
        found = re.search(r"([\d,]+) pass(?:es)? for ([\d,]+) micro-batches", self.lines[-1])
        assert found, self.lines
        return tuple(int(number.replace(",", "")) for number in found.groups())

    def why_apart(self):
        return next((line.partition(STAYED_APART)[2] for line in self.lines if STAYED_APART in line), None)


def run_of(trainer, options=None, weights=weights_of, checkpoint=None, before=None):
    """Trains with these options of `attach`, or with None as the stock trainer."""
    config = next(part.config for part in trainer.model.modules() if isinstance(part, transformers.PreTrainedModel))
    before = weights_of(trainer.model) if before is None else before
    trainer.add_callback(events := Events(lookups := Lookups(config.vocab_size)))
    with logged_lines() as lines, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if options is not None:
            fb.attach(trainer, **options)
        with lookups:
            trainer.train(checkpoint and str(checkpoint))
    trainer.remove_callback(events)
    history = trainer.state.log_history
    figures = [{name: float(x) for name, x in entry.items() if not name.endswith(TIMES)} for entry in history]
    warned = [str(warning.message) for warning in caught if "fastbatch" in str(warning.message)]
    return Run(weights(trainer.model) - before, figures, events.seen, lookups.steps[1:], lines, warned)


def assert_same(ours, stock, but_for=()):
    """The update, the logged values and the callbacks' events are the stock run's."""
    assert float((ours.update - stock.update).norm() / stock.update.norm()) < 1e-5
    assert ours.events == stock.events
    for found, expected in zip(ours.figures, stock.figures, strict=True):
        assert found.keys() == expected.keys()
        names = [name for name in expected if not name.startswith(but_for)]
        # transformers 4 rounds the losses that it logs to four places.
        close = pytest.approx({n: expected[n] for n in names}, rel=1e-5, abs=1e-5 if VERSION_5 else 1.1e-4, nan_ok=True)
        assert {name: found[name] for name in names} == close


def same_runs(make_trainer, but_for=(), **options):
    """A run under `attach` and the stock run, which are asserted to be the same."""
    stock, ours = run_of(make_trainer()), run_of(make_trainer(), options)
    assert_same(ours, stock, but_for)
    return ours, stock


def assert_merged(ours, stock):
    """There were fewer passes than the stock run's."""
    assert 0 < sum(map(len, ours.starts())) < sum(map(len, stock.starts())), (ours.tokens(), ours.lines)
    assert ours.why_apart() is None
    assert ours.warnings == []


def assert_one_pass_a_step(ours):
    assert ours.starts() == [[0]] * len(ours.steps) != [], (ours.tokens(), ours.lines)
    assert ours.why_apart() is None
    assert ours.warnings == []


def assert_apart(ours, stock):
    """Each micro-batch had its own pass, over no rows of another."""
    assert ours.starts() == stock.starts() != []
    assert ours.most_rows() == stock.most_rows()
