import pytest
from processes import run_on_two_ranks
from trainer_runs import VERSION_5

if not VERSION_5:
    pytest.skip("TRL and sentence-transformers are run on transformers 5", allow_module_level=True)
from framework_runs import GATHERINGS, SHARING, UPDATES


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return run_on_two_ranks("framework_runs.py", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("key", [(run.__name__, *case) for run, *case in UPDATES], ids=str)
@pytest.mark.slow
def test_the_update_on_two_ranks_is_the_stock_trainers(two_ranks, key):
    for found, expected in (rank[key] for rank in two_ranks):
        assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("kind", [kind for _, kind in SHARING])
@pytest.mark.slow
def test_shared_prefixes_on_two_ranks_give_the_stock_weights(two_ranks, kind):
    for found in (rank["with_prefixes", kind] for rank in two_ranks):
        assert found["error"] < 1e-5
        assert found["tokens"] < 0.8 * found["line"]


@pytest.mark.parametrize("kind", ["DPO", "Reward"])
@pytest.mark.slow
def test_a_loss_may_gather_from_ranks_with_unequal_rows(two_ranks, kind):
    first, second = (rank["uneven", kind] for rank in two_ranks)
    assert first == second
    assert first[0] == 3


@pytest.mark.slow
def test_so_it_may_in_a_trainers_own_steps(two_ranks):
    assert [rank["uneven_in_own_steps",] for rank in two_ranks] == [3, 3]


@pytest.mark.parametrize(("strategy", "drop_last", "pads"), GATHERINGS)
@pytest.mark.slow
def test_a_loss_that_needs_equal_rows_gets_them_or_is_refused(two_ranks, strategy, drop_last, pads):
    for found in (rank["gathering", strategy, drop_last, pads] for rank in two_ranks):
        works = pads or (drop_last and strategy != "split")
        assert found == 3 - drop_last if works else "dataloader_drop_last=True" in found
