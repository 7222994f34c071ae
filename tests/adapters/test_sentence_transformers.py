import sys
from functools import partial

import pytest
import torch
import transformers
from same_runs import against_stock, assert_same_run
from trainer_runs import VERSION_5, weights_of

import fastbatch as fb
from fastbatch.adapters.planned.losses import loss_of

if not VERSION_5:
    pytest.skip("sentence-transformers is run on transformers 5", allow_module_level=True)
from sentence_trainers import CASES, SCORED, run, sentence_trainer, texts

pytestmark = pytest.mark.filterwarnings("error:fastbatch")
ACCUMULATED = ["in-batch negatives", "cached", "scored", "dict", "cross"]


@pytest.fixture
def made(tmp_path):
    return partial(sentence_trainer, tmp_path)


@pytest.mark.parametrize(
    ("case", "accumulated"), [*((case, 1) for case in CASES), *((case, 2) for case in ACCUMULATED)]
)
def test_the_default_is_the_stock_run(made, case, accumulated):
    found = against_stock(lambda: made(case, gradient_accumulation_steps=accumulated, logging_steps=1))
    assert_same_run(found)
    assert ("models beside it" in found["lines"][-1]) == (case == "guided")


@pytest.mark.parametrize("accumulated", [1, 2])
def test_the_default_keeps_no_duplicates(made, accumulated):
    arguments = {"batch_sampler": "no_duplicates", "gradient_accumulation_steps": accumulated}
    assert_same_run(against_stock(lambda: made("in-batch negatives", texts(32, "a", "b", distinct=16), **arguments)))


def test_a_version_without_its_base_classes_gets_the_default_or_is_named(made, monkeypatch):
    """5.3 has no `sentence_transformers.base`, and no `preprocess`."""
    trainer = made("cross")
    for name in [name for name in sys.modules if name.startswith("sentence_transformers.base")]:
        monkeypatch.setitem(sys.modules, name, None)
    for kind in filter(lambda kind: "preprocess" in vars(kind), type(trainer.model).__mro__):
        monkeypatch.delattr(kind, "preprocess")
    fb.attach(trainer)
    with pytest.raises(ValueError, match=r"sentence-transformers 5\.4 or later"):
        fb.attach(trainer, strategy="uniform")


def test_flattened_batches_without_labels_count_by_their_rows(made):
    """Under flash attention, its collator makes one line of each column."""
    flatten = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    line = flatten([{"input_ids": [5] * length} for length in (3, 1, 4)])
    batch = {f"{column}_{name}": value for column in ("anchor", "positive") for name, value in line.items()}
    assert loss_of(made("in-batch negatives"), None).items.count(batch) == 3


@pytest.mark.parametrize("options", [{"strategy": "uniform"}, {"max_tokens": 400}], ids=str)
@pytest.mark.parametrize("case", ["scored", "dict", "cross", "cross, dict"])
def test_grouping_trains_on_each_row_once_with_less_padding(made, case, options):
    trainer, seen = made(case), []
    collator = trainer.data_collator
    _, tokens, lines = run(trainer, **options)
    assert tokens < run(made(case))[1]
    assert sum("with random batches" in line for line in lines) == (2 if "dict" in case else 1)
    assert f"computed {tokens:,} tokens" in lines[-1] and 'unpadded by "flat"' in lines[-1]

    trainer.data_collator = lambda rows: seen.append([dict(row) for row in rows]) or collator(rows)
    loader = trainer.get_train_dataloader()
    seen.clear()
    assert len(list(loader)) == len(seen)
    sets = CASES[case][0].values() if "dict" in case else [CASES[case][0]]
    expected = sorted(str([*row.values()]) for own in sets for row in own)
    found = (str([own for name, own in row.items() if name != "dataset_name"]) for rows in seen for row in rows)
    assert sorted(found) == expected
    assert all(len({tuple(row) for row in rows}) == 1 for rows in seen)
    trainer.data_collator = collator
    assert "dict" in case or trainer.evaluate(SCORED)["eval_loss"] > 0


def test_in_batch_negatives_can_be_grouped(made):
    assert run(made("in-batch negatives"), strategy="uniform")[1] < run(made("in-batch negatives"))[1]


@pytest.mark.parametrize("case", ["scored", "cross"])
def test_split_gives_the_stock_update_of_a_loss_by_rows(made, case):
    expected = run(made(case, per_device_train_batch_size=32))[0]
    found = run(made(case, per_device_train_batch_size=32), strategy="split", micro_batches=3)[0]
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("options", [{"strategy": "split"}, {"max_tokens": 400}], ids=str)
@pytest.mark.parametrize("case", ["in-batch negatives", "cached"])
def test_uneven_batches_warn_of_in_batch_negatives(made, case, options):
    trainer = made(case)
    with pytest.warns(UserWarning, match="MultipleNegativesRankingLoss, a row's loss may depend on its batch"):
        fb.attach(trainer, **options)


def test_a_loss_that_gathers_across_devices_needs_equal_rows_whatever_is_named(made, monkeypatch):
    trainer = made("in-batch negatives")
    monkeypatch.setattr(type(trainer.args), "world_size", 2)
    assert not loss_of(trainer, None).gathers_rows
    trainer.loss.gather_across_devices = True
    assert loss_of(trainer, None).gathers_rows and loss_of(trainer, "rows").gathers_rows


@pytest.mark.parametrize(
    "options",
    [{"strategy": "uniform"}, {"strategy": "split"}, {"sampler": fb.BatchSampler([1] * 64, 8)}, {"max_tokens": 999}],
)
def test_no_duplicates_is_kept_or_the_strategy_is_refused(made, options):
    trainer = made("in-batch negatives", texts(64, "a", "b", distinct=16), batch_sampler="no_duplicates")
    with pytest.raises(ValueError, match=r'no_duplicates.*"unpadded"'):
        fb.attach(trainer, **options)
    fb.attach(trainer, strategy="unpadded")
    batches = [batch["a_input_ids"] for batch in trainer.get_train_dataloader()]
    assert len(batches) >= 8
    assert all(len(ids.unique(dim=0)) == len(ids) for ids in batches)


def test_other_ways_to_draw_from_a_dict_are_refused(made):
    with pytest.raises(ValueError, match=r'round_robin.*"unpadded"'):
        fb.attach(made("dict", multi_dataset_batch_sampler="round_robin"), strategy="uniform")
    with pytest.raises(ValueError, match='no "split"'):
        fb.attach(made("dict"), strategy="split")


def test_a_grouped_run_over_a_dict_resumes_exactly(made, tmp_path):
    unbroken, resumed = made("dict", save_strategy="steps", save_steps=3), made("dict")
    for trainer, checkpoint in ((unbroken, None), (resumed, str(tmp_path / "checkpoint-3"))):
        fb.attach(trainer, strategy="uniform")
        trainer.train(checkpoint)
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))


@pytest.mark.parametrize("case", ["scored", "in-batch negatives", "dict", "cross"])
def test_packing_is_refused(made, case):
    trainer = made(case)
    trainer.data_collator = fb.PackingCollator(capacity=64)
    with pytest.raises(ValueError, match="'input_ids' is missing"):
        fb.attach(trainer)
