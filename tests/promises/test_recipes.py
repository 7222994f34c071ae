"""Each recipe runs by itself, does its job, and gets no warning of ours."""

import math
import re
from pathlib import Path

import pytest

import fastbatch as fb

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text("utf-8")
RECIPES = dict(re.findall(r"(?ms)^## ([^\n]*)\n(?:(?!^## ).)*?```python\n(.*?)```", PAGE))
pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore", "error:fastbatch")
@pytest.mark.parametrize("name", RECIPES)
def test_it_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(RECIPES[name], names := {})
    if name == "GRPO":  # A group's advantages add up to 0, and so does its first loss.
        assert names["trainer"].state.global_step == 1
        assert math.isfinite(names["trainer"].state.log_history[-1]["train_loss"])
    elif name == "Reranking":
        fb.unpad(names["model"], method="off")
        alone = [names["score"](names["tokenizer"]([text], return_tensors="pt")).item() for text in names["texts"]]
        assert names["scores"].tolist() == pytest.approx(alone, abs=1e-3)
    elif name == "Inference":
        model = names["SentenceTransformer"](names["name"])
        assert names["vectors"] == pytest.approx(model.encode(names["texts"]), abs=1e-5)
        alone = [names["classifier"](text)[0]["score"] for text in names["texts"]]
        assert [answer["score"] for answer in names["answers"]] == pytest.approx(alone, abs=1e-5)
    elif "trainer" in names:
        assert 0 < names["trainer"].state.log_history[-1]["train_loss"] < math.inf
    else:
        assert all(state["step"] == 2 for state in names["optimizer"].state.values()) and names["optimizer"].state
