"""The distinct tokens of chats, pairs and groups."""

import json

import pytest
from references import distinct_prefixes
from trees import padded, random_rows

import fastbatch as fb

PROMPTS = ["you are kind . what is one and one", "you are kind . name a tree", "be brief . why"]
ANSWERS = [["it is two", "it is three", "no"], ["an oak", "an oak", "an ash tree"], ["because", "so", "because I can"]]
FIRST_TWO = [f"{prompt} {answer}" for prompt, own in zip(PROMPTS, ANSWERS, strict=True) for answer in own[:2]]
ALL = [f"{prompt} {answer}" for prompt, own in zip(PROMPTS, ANSWERS, strict=True) for answer in own]


def said(role, text):
    return [{"role": role, "content": text}]


def pair(prompt, answers, form):
    sides = zip(("chosen", "rejected"), answers, strict=False)
    if form == "text":
        return {"prompt": prompt} | dict(sides)
    before = said("user", prompt) if form != "chats" else []
    given = {"chats": {"prompt": said("user", prompt)}, "whole chats": {}, "twice": {"prompt": prompt}}[form]
    return given | {side: before + said("assistant", answer) for side, answer in sides}


def written(folder, rows):
    (path := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def counts_of(texts):
    rows = [text.split() for text in texts]
    return sum(map(len, rows)), distinct_prefixes(rows)


@pytest.mark.parametrize("form", ["text", "chats", "whole chats", "twice"])
def test_pairs(tmp_path, report, form):
    found = report(written(tmp_path, [pair(*row, form) for row in zip(PROMPTS, ANSWERS, strict=True)]), repeats=True)
    assert (found["tokens"], found["distinct_tokens"]) == counts_of(FIRST_TWO)
    assert found["rows"] == 3


@pytest.mark.parametrize("names", [("prompt", "completions"), ("query", "documents")])
def test_groups(tmp_path, report, names):
    path = written(tmp_path, [dict(zip(names, row, strict=True)) for row in zip(PROMPTS, ANSWERS, strict=True)])
    flags = ["--text", "query", "--answers", "documents"] * (names[0] == "query")
    found = report(path, *flags, repeats=True)
    assert (found["tokens"], found["distinct_tokens"]) == counts_of(ALL)
    alone = report(path, *flags, "--batch-size", 1, repeats=True)
    assert alone["distinct_tokens"] == sum(counts_of(ALL[i : i + 3])[1] for i in (0, 3, 6))


def test_chats_and_the_printed_line(tmp_path, report):
    found = report(written(tmp_path, [{"messages": said("user", text)} for text in ALL]), repeats=True)
    assert (found["tokens"], found["distinct_tokens"]) == counts_of(ALL)
    printed = str(fb.report([{"input_ids": [5, 6, 7]}, {"input_ids": [5, 6, 8, 9]}, {"input_ids": [4]}]))
    assert "25.0% of a random batch's tokens repeat a prefix; under fb.attach(trainer)" in printed


def test_stored_ids_count_without_their_padding_and_up_to_max_length():
    rows = random_rows(0)
    found = fb.report({name: x.tolist() for name, x in padded(rows, side="left").items()}, max_length=12).to_dict()
    assert found["distinct_tokens"] == distinct_prefixes([row[:12] for row in rows])


def test_a_large_file_is_sampled_evenly(tmp_path, report, monkeypatch):
    """Only its second half shares anything."""
    monkeypatch.setattr("fastbatch.reporting.repeats.MOST_KEPT_TOKENS", 20_000)
    rows = [{"text": " ".join(f"{0 if i >= 5000 else i}.{word}" for word in range(10))} for i in range(1, 10_001)]
    found = report(written(tmp_path, rows), repeats=True)
    assert found["distinct_from_rows"] == 2000
    assert found["distinct_tokens"] / found["tokens"] == pytest.approx(17 / 32, abs=0.04)


def test_bad_answers_are_named(tmp_path, report):
    rows = [{"prompt": "a", "completions": ["b"]}, {"prompt": "a", "completions": []}]
    assert "column 'completions', line 2 has no answer" in report(path := written(tmp_path, rows))
    assert "do not go with" in report(path, "--answers", "completions", "--apart")
    assert "row 0 holds int" in report(written(tmp_path, [{"prompt": "a", "completions": ["b", 4]}]))
