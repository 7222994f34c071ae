"""What each release stored still opens. The samples lie beside the real data, and the tests skip without them."""

import json
import shutil
import warnings

import numpy as np
import pytest
import torch
import transformers
from families import VERSION_5, batch_of, error_of
from sets import DATA
from trainer_runs import trainer_of

import fastbatch as fb

RELEASES = DATA.parent / "releases"
needs_version_5 = pytest.mark.skipif(not VERSION_5, reason="transformers 5 wrote them")


def samples(pattern):
    paths = sorted(RELEASES.glob(f"*/{pattern}"))
    absent = [pytest.param(None, marks=pytest.mark.skip(reason=f"the releases' samples are not at {RELEASES}"))]
    return pytest.mark.parametrize("path", [pytest.param(x, id=str(x.relative_to(RELEASES))) for x in paths] or absent)


@samples("table-*")
def test_a_table_has_its_rows(path):
    rows = list(fb.load(path))
    assert len(rows) == 40
    for row in rows:
        assert row["input_ids"] == list(row["text"].encode())
        assert (row["image"].dtype, row["image"].ndim, row["vector"].dtype) == (np.uint8, 3, torch.bfloat16)


@samples("cache/*/manifest.json")
def test_a_caches_entry_has_the_sizes_of_the_tables_texts(path):
    texts = [row["text"] for row in fb.load(path.parents[2] / "table-None")]
    assert [row["size"] for row in fb.load(path.parent)] == list(map(len, texts))


@samples("record.json")
def test_a_state_of_random_batches_goes_on_with_the_recorded_ones(path):
    """The record lacks the rows' lengths, on which only these batches do not depend."""
    recorded = json.loads(path.read_text("utf-8"))["states"]["random"]
    state, options = recorded["state"], {"strategy": "random", "drop_last": True}
    sampler = fb.BatchSampler([5] * state["rows"], 8, rank=1, world_size=state["world_size"], **options)
    sampler.load_state_dict(state | {"lengths": sampler.state_dict()["lengths"]})
    assert list(map(list, sampler)) == recorded["rest"]


@needs_version_5
@samples("unpadded-model.pt")
def test_a_whole_model_is_still_unpadded_and_has_the_stock_gradient(path):
    ours = torch.load(path, weights_only=False)
    stock = type(ours)(ours.config)
    stock.load_state_dict(ours.state_dict())
    warnings.filterwarnings("error", "fastbatch")
    assert error_of(stock, ours, batch_of(ours, lengths=(60, 2, 3, 4)) | {"labels": torch.arange(4) % 3}) < 1e-5


@needs_version_5
@samples("checkpoint-*")
def test_a_checkpoints_run_goes_on_from_its_step(path, tmp_path):
    """On other rows than the release had, so the batches are the recorded ones only where lengths do not decide."""

    def collate(rows):
        seen.append([row["input_ids"][0] for row in rows])
        return fb.Collator(pad_token_id=0)(rows)

    seen, rows = [], [{"input_ids": [1 + i] * (20 + i), "labels": i % 3} for i in range(40)]
    file = shutil.copytree(path, tmp_path / "checkpoint") / "trainer_state.json"
    state, kind = json.loads(file.read_text("utf-8")), path.name.removeprefix("checkpoint-")
    if plan := state["stateful_callbacks"].get("fastbatch"):
        plan.pop("contents", None)
        plan["lengths"] = fb.BatchSampler(fb.lengths_of(rows), 8).state_dict()["lengths"]
        file.chmod(0o644)
        file.write_text(json.dumps(state), "utf-8")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(path)
    trainer = trainer_of(tmp_path, model, rows, collate, per_device_train_batch_size=8, learning_rate=0.01)
    fb.attach(trainer, **{"max_tokens": 300} if kind == "budget" else {})
    seen.clear()
    trainer.train(str(file.parent))
    steps = trainer.state.global_step - state["global_step"]
    assert steps > 0 and trainer.state.epoch == 2
    if not plan or kind == "unpadded":
        assert seen[-steps:] == json.loads((path.parent / "record.json").read_text("utf-8"))["runs"][kind]
