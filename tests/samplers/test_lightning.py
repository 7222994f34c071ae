import lightning
import pytest
from lightning_runs import ROWS, Module, fit
from processes import run_on_two_ranks

import fastbatch as fb

pytestmark = pytest.mark.filterwarnings("ignore")


def planned(world_size):
    sampler = fb.BatchSampler(fb.lengths_of(ROWS), 4, world_size=world_size)
    return [batch.tolist() for epoch in range(3) for batch in sampler.plan(epoch)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("by_epoch", "stops"), [(False, [2, 6, 7, 11, 12]), (True, [6, 12])])
def test_a_loader_resumes_exactly(tmp_path, workers, by_epoch, stops):
    assert fit(tmp_path, workers, by_epoch=by_epoch) == planned(1)
    for stop in stops:
        assert fit(tmp_path, workers, checkpoint=tmp_path / f"step={stop}.ckpt") == planned(1)[stop:]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_two_ranks("lightning_runs.py", tmp_path_factory.mktemp("ranks"))


@pytest.mark.slow
def test_a_loader_on_two_ranks(ranks):
    for rank, results in enumerate(ranks):
        assert results["unbroken"] == planned(2)[rank::2]
        assert results["resumed"] == results["unbroken"][4:]


@pytest.mark.slow
def test_accelerate_may_shard_only_where_it_loses_and_repeats_nothing(ranks):
    assert sorted(ranks[0]["even"] + ranks[1]["even"]) == list(range(8))
    assert all("accelerate is sharding" in results[case] for results in ranks for case in ("odd", "twice"))


def test_masks_differ_between_ranks(ranks):
    assert ranks[0]["masks"] != ranks[1]["masks"]


@pytest.mark.parametrize("method", ["validate", "test", "predict"])
def test_a_loader_serves_evaluation(method):
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    getattr(trainer, method)(module := Module(), fb.Loader(ROWS, fb.Collator(pad_token_id=0), 4))
    assert sorted(row for batch in module.model.seen for row in batch) == list(range(len(ROWS)))
