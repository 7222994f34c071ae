"""The line that `attach` logs is true of the real passes."""

import logging
import re

import pytest
import torch
import transformers
from same_runs import Weighted, against_stock, run_of, skewed_rows
from toys import Recorder, Stream, named_rows
from trainer_runs import TASKS, VERSION_5, tiny, trainer_of
from unpadded_runs import smoothed

import fastbatch as fb

ARGUMENTS = {"learning_rate": 0.02, "num_train_epochs": 1, "per_device_train_batch_size": 8}


def counts_in(line):
    return [int(n.replace(",", "")) for n in re.search(r"computed ([\d,]+) tokens for ([\d,]+) padded", line).groups()]


def lines_of(trainer):
    return run_of(trainer, options={})[4]


@pytest.mark.parametrize("case", ["longest", "fixed", "beforehand", "batch of 2", "causal", "forced"])
def test_it_gives_the_tokens_that_the_layers_got(tmp_path, case):
    task = "causal" if case in ("causal", "forced") else "classification"
    rows, options = skewed_rows(task, 56), {"padding": "max_length", "max_length": 128} if case == "fixed" else {}
    for row in rows if case == "beforehand" else ():
        pads = [0] * (128 - len(row["input_ids"]))
        row.update(attention_mask=[1] * len(row["input_ids"]) + pads, input_ids=row["input_ids"] + pads)
    arguments = ARGUMENTS | {"per_device_train_batch_size": 2 if case == "batch of 2" else 8}
    arguments |= {"extras": {"compute_loss_func": smoothed}} if case == "forced" else {}
    collator = fb.Collator(pad_token_id=0, **options)
    force = case == "forced"
    found = against_stock(lambda: trainer_of(tmp_path, TASKS[task](), rows, collator, **arguments), force=force)
    early, last = found["lines"]
    assert early.startswith("fastbatch: in 5 steps") and counts_in(early) < counts_in(last)
    assert counts_in(last) == [found["tokens"], found["padded"]]
    assert f"{1 - found['tokens'] / found['padded']:.1%} fewer" in last
    if VERSION_5:
        assert last.endswith('; unpadded by "flat"')


def test_a_trainer_with_its_own_batches_is_counted_too(tmp_path):
    found = against_stock(
        lambda: trainer_of(tmp_path, TASKS["causal"](), skewed_rows("causal"), kind=Weighted, **ARGUMENTS)
    )
    (line,) = found["lines"]
    assert counts_in(line) == [found["tokens"], found["padded"]]


def test_where_nothing_is_saved_it_says_why_and_what_other_strategies_would_save(tmp_path):
    def make():
        return trainer_of(tmp_path, Recorder(), named_rows(384), **ARGUMENTS)

    def tokens(**options):
        return sum(len(ids) * len(ids[0]) for (ids,) in run_of(make(), options=options)[1])

    line = lines_of(make())[-1]
    assert counts_in(line) == [tokens()] * 2
    assert "kept its padding, because it has no transformers backbone" in line
    saving = float(re.search(r'on these 384 rows, strategy="uniform" would save (\d+)%', line)[1])
    assert saving == pytest.approx(100 * (1 - tokens(strategy="uniform") / tokens()), abs=1)


class OwnStep(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.accelerator.backward(loss := self.compute_loss(model.train(), inputs))
        return loss.detach()


def with_attentions(rows):
    return {**fb.Collator(pad_token_id=0)(rows), "output_attentions": True}


def careless(outputs, labels, num_items_in_batch):
    return outputs.logits.square().mean()


ANSWERS = [{"input_ids": row["input_ids"], "start_positions": 0, "end_positions": 1} for row in skewed_rows()]
EQUAL = [{"input_ids": [5 + i] * 9, "labels": i % 3} for i in range(24)]
WIDE = fb.Collator(pad_token_id=0, padding="max_length", max_length=128)


@pytest.mark.parametrize(
    ("head", "rows", "arguments", "ending"),
    [
        ("ForQuestionAnswering", ANSWERS, {}, r'softmax reads padded places; on these 24 rows, strategy="uniform"'),
        ("ForQuestionAnswering", ANSWERS, {"kind": Weighted}, "another strategy would discard Weighted's own"),
        ("ForQuestionAnswering", ANSWERS, {"kind": OwnStep}, r'"uniform" would save \d+%$'),
        ("ForQuestionAnswering", Stream(ANSWERS), {"max_steps": 3}, r'"uniform" would save \d+%$'),
        ("ForQuestionAnswering", ANSWERS[1:5], {"collator": WIDE}, '"longest" in the collator would save 95%'),
        ("ForSequenceClassification", skewed_rows(), {"collator": with_attentions}, "ask for a cache or attentions"),
        ("ForSequenceClassification", EQUAL, {}, "fewer; by their attention masks, these batches have no padding"),
        ("ForMaskedLM", skewed_rows("causal"), {"extras": {"compute_loss_func": careless}}, "not know compute_loss_"),
    ],
)
def test_each_reason(tmp_path, head, rows, arguments, ending):
    model = tiny(head, **{"num_labels": 3} if "Sequence" in head else {})
    (line,) = lines_of(trainer_of(tmp_path, model, rows, **ARGUMENTS | arguments))
    computed, padded = counts_in(line)
    assert computed == padded
    assert re.search(ending, line)


def test_batches_of_one_line_are_not_told_to_group_their_rows(tmp_path):
    rows, flattening = skewed_rows("causal"), transformers.DataCollatorWithFlattening()
    (line,) = lines_of(trainer_of(tmp_path, TASKS["causal"](), rows, flattening, **ARGUMENTS))
    assert "0.0% fewer" in line and "strategy" not in line


def test_evaluation_and_later_calls_are_not_counted_and_each_run_starts_anew(tmp_path):
    rows = skewed_rows()
    arguments = ARGUMENTS | {"extras": {"eval_dataset": rows}, "eval_strategy": "steps", "eval_steps": 1}
    found = against_stock(lambda: trainer_of(tmp_path, TASKS["classification"](), rows, **arguments))
    assert counts_in(found["lines"][0]) == [found["tokens"], found["padded"]]
    trainer = trainer_of(tmp_path, TASKS["classification"](), rows, **ARGUMENTS)
    first = lines_of(trainer)
    trainer.model(torch.ones(1, 9, dtype=torch.long))
    assert run_of(trainer)[4] == first


def test_the_passes_of_a_users_callback_are_not_counted(tmp_path):
    class Sampling(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            model(torch.ones(1, 9, dtype=torch.long))

    plain, sampling = (trainer_of(tmp_path, TASKS["classification"](), skewed_rows(), **ARGUMENTS) for _ in range(2))
    sampling.add_callback(Sampling())
    assert lines_of(sampling) == lines_of(plain) != []


@pytest.mark.parametrize("level", [logging.NOTSET, logging.ERROR])
def test_the_loggers_level_holds_where_logging_is_not_set_up(tmp_path, capsys, monkeypatch, level):
    monkeypatch.setattr(logger := logging.getLogger("fastbatch"), "propagate", False)
    monkeypatch.setattr(logger, "level", level)
    fb.attach(trainer := trainer_of(tmp_path, TASKS["classification"](), skewed_rows(), **ARGUMENTS))
    trainer.train()
    assert ("fastbatch: in 3 steps" in capsys.readouterr().err) == (level == logging.NOTSET)
