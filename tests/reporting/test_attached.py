"""The report's figures for `attach` are those of a real run, and its last line does what it says."""

import json
import math
import re

import pytest
from families import passes_of
from merged_runs import in_order
from trainer_runs import tiny, trainer_of

import fastbatch as fb
from fastbatch.cli.main import main

LENGTHS = [(i * i * 7 + 3 * i) % 37 + 2 for i in range(32)]


def rows_of(lengths, prefix=0):
    return [{"input_ids": [3] * prefix + [4 + i] * n} for i, n in enumerate(lengths)]


def run(folder, rows, batch_size, accumulation, code):
    """The tokens and passes of an epoch, in the order of `strategy="random"`."""
    model, order = tiny("ForCausalLM", "llama"), fb.BatchSampler([1] * len(rows), 1, strategy="random").plan().indices
    sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    collator, rows = fb.CausalLMCollator(pad_token_id=0), [rows[i] for i in order]
    in_order(trainer := trainer_of(folder, model, rows, collator, num_train_epochs=1, learning_rate=0.01, **sizes))
    exec(code, {"fb": fb, "trainer": trainer})
    shapes = passes_of(model, trainer.train)
    return {"tokens": sum(map(math.prod, shapes)), "passes": len(shapes)}


@pytest.mark.parametrize(
    ("rows", "batch_size", "accumulation"),
    [
        (rows_of(LENGTHS), 4, 1),
        (rows_of(LENGTHS), 2, 4),
        (rows_of(LENGTHS), 1, 5),
        (rows_of([8] * 32, prefix=40), 2, 1),
        (rows_of([8] * 32, prefix=40), 2, 4),
        (
            [{"input_ids": [4 + i] * 50, "attention_mask": [1] * n + [0] * (50 - n)} for i, n in enumerate(LENGTHS)],
            2,
            4,
        ),
    ],
    ids=["plain", "accumulated", "single rows", "a prefix", "a prefix, accumulated", "padded beforehand"],
)
def test_the_figures_are_those_of_the_runs(tmp_path, rows, batch_size, accumulation):
    report = fb.report(rows, batch_size, gradient_accumulation_steps=accumulation)
    strategies = report.to_dict()["strategies"]
    assert str(report).splitlines()[-1] == report.to_dict()["advice"] == strategies["unpadded"]["code"]
    for figures in strategies["random"], strategies["unpadded"]:
        found = run(tmp_path, rows, batch_size, accumulation, figures["code"])
        assert found == {name: figures[name] for name in found}


def test_where_only_passes_can_be_saved_the_line_saves_them(tmp_path):
    line = str(fb.report(rows := rows_of([9] * 32), 2, gradient_accumulation_steps=4)).splitlines()[-1]
    assert run(tmp_path, rows, 2, 4, line) == {"tokens": 9 * 32, "passes": 4}


@pytest.mark.parametrize(("lengths", "batch_size"), [([9] * 32, 4), (LENGTHS, 1), ([1.5] * 32, 4)])
def test_it_says_when_nothing_would_help(lengths, batch_size):
    report = fb.report(lengths, batch_size)
    assert report.to_dict()["advice"] is None
    assert str(report).splitlines()[-1].startswith("Nothing would help")


def test_seconds_cannot_be_unpadded_and_are_grouped():
    assert fb.report([n + 0.5 for n in LENGTHS], 4).to_dict()["advice"] == 'fb.attach(trainer, strategy="uniform")'


@pytest.mark.parametrize(("accumulation", "tokens"), [(1, 16 * 56), (4, 8 * 72)])
def test_the_command_has_one_figure_for_chats_with_one_system_prompt(tmp_path, capsys, accumulation, tokens):
    chats = [
        [{"role": "system", "content": "be kind " * 20}, {"role": "user", "content": f"{i} " * 8}] for i in range(32)
    ]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    assert main(["report", str(path), "--batch-size", "2", "--gradient-accumulation-steps", str(accumulation)]) == 0
    printed = capsys.readouterr().out
    for pattern in r"only the (\d+) distinct", r"unpadded .*% +(\d+) ", r"to (\d+) tokens":
        assert int(re.search(pattern, printed)[1]) == tokens
    assert printed.endswith("\nfb.attach(trainer)\n")
