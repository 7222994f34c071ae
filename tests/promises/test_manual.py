"""Every example in the README, the docs and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import results
import transformers
from trainer_runs import task_rows, tiny

import fastbatch as fb

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages(page, tmp_path, monkeypatch, capsys, tokenizer_of):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    # What the reader already has.
    names = {
        "model": tiny("ForSequenceClassification", num_labels=3),
        "tokenizer": tokenizer_of("bert"),
        "dataset": task_rows("classification", 40),
        "args": transformers.TrainingArguments("out", report_to=[]),
    }
    examples = re.findall(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", text, re.S)
    for code, shown in examples if page.name != "recipes.md" else ():  # Those have their own test.
        exec(code, names)
        assert shown in capsys.readouterr().out
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        headings = re.findall(r"(?m)^#+ (.*)$", linked.read_text("utf-8")) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings]


@pytest.mark.parametrize("page", results.PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_of_the_recorded_results(page):
    text = page.read_text("utf-8")
    assert "<!-- end -->" in text and results.with_tables(text) == text, "run python bench/results.py"


def test_docstrings():
    modules = [found.name for found in pkgutil.walk_packages(fb.__path__, "fastbatch.") if "__main__" not in found.name]
    results = [doctest.testmod(importlib.import_module(name)) for name in modules]
    assert sum(result.attempted for result in results) > 5
    assert not any(result.failed for result in results)


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert all(f"`{getattr(fb, name).__name__}" in reference for name in fb.__all__)
