"""Every strategy under every sharded engine, on two real ranks, against DDP."""

import functools
import importlib.util

import engine_runs as runs
import pytest
from processes import run_on_two_ranks
from same_runs import assert_same_run
from trainer_runs import VERSION_5

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not VERSION_5, reason="the engines are run on transformers 5")]
# What each makes of a model.
ENGINES = {"fsdp1": "FullyShardedDataParallel", "fsdp2": "FSDP"} | {f"zero{n}": "DeepSpeedEngine" for n in (1, 2, 3)}


@pytest.fixture(scope="module")
def results_under(tmp_path_factory):
    @functools.cache
    def run(engine):
        try:
            return run_on_two_ranks(
                "engine_runs.py", tmp_path_factory.mktemp("engine"), ENGINE=engine, DS_ACCELERATOR="cpu"
            )
        except AssertionError as error:
            return error

    def results(engine):
        if engine.startswith("zero") and not importlib.util.find_spec("deepspeed"):
            pytest.skip("DeepSpeed has an environment of its own: see `make engines`")
        if isinstance(found := run(engine), AssertionError):  # Kept, so that a failure takes its time only once.
            raise found
        return found

    return results


@pytest.mark.parametrize("case", runs.SAME_RUNS, ids=str)
@pytest.mark.parametrize("engine", ["ddp", *ENGINES, "zero2 with offload"])
def test_the_default_is_the_stock_run_under_the_same_engine(results_under, engine, case):
    for rank in results_under(engine):
        assert_same_run(rank[("same_run", *case)])


@pytest.mark.parametrize("family", runs.SHARING)
@pytest.mark.parametrize("engine", ["ddp", *ENGINES])
def test_prefixes_are_shared_in_one_pass_also_by_hybrids(results_under, engine, family):
    first, second = (rank["with_prefixes", family] for rank in results_under(engine))
    for found in (first, second):
        assert_same_run(found, saves=False)
        assert not found["warnings"]
    assert "were repeats of a prefix" in first["lines"][-1] and 'unpadded by "flat"' in first["lines"][-1]


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.parametrize("case", runs.CASES)
@pytest.mark.parametrize("engine", ENGINES)
def test_the_update_and_the_losses_are_those_of_ddp(results_under, engine, case, accumulated):
    for ranks in zip(results_under(engine), results_under("ddp"), strict=True):
        found, expected = (rank["update", case, accumulated] for rank in ranks)
        assert found["engine"].startswith(ENGINES[engine])
        assert (found["update"] - expected["update"]).norm() < 1e-5 * expected["update"].norm()
        assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)
        assert found["evaluation"] == pytest.approx(expected["evaluation"], rel=1e-5)
        assert case == "a batch without labels" or not found["warnings"]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_split_step_never_holds_the_whole_gradient_of_a_sharded_model(results_under, engine):
    assert results_under(engine)[0]["update", "split", 1]["put off"] == 0
    assert results_under("ddp")[0]["update", "split", 1]["put off"] > 0


@pytest.mark.parametrize("engine", ["ddp", *ENGINES])
def test_a_model_that_leaks_is_refused_before_the_first_step(results_under, engine):
    for message, step in (rank["leaking",] for rank in results_under(engine)):
        assert "fb.BatchSampler" in message
        assert step == 0
