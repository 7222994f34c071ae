"""Each recipe runs by itself, trains its model, and gets no warning of ours."""

import math
import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text("utf-8")
RECIPES = dict(re.findall(r"(?ms)^## ([^\n]*)\n(?:(?!^## ).)*?```python\n(.*?)```", PAGE))


def test_each_job_has_one():
    assert list(RECIPES) == re.findall(r"(?m)^\| \[(.*?)\]\(#", PAGE) and len(RECIPES) == 10


@pytest.mark.filterwarnings("ignore", "error:fastbatch")
@pytest.mark.parametrize("name", RECIPES)
def test_it_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(RECIPES[name], names := {})
    if "trainer" in names:
        assert 0 < names["trainer"].state.log_history[-1]["train_loss"] < math.inf
    else:
        assert all(state["step"] == 2 for state in names["optimizer"].state.values()) and names["optimizer"].state
