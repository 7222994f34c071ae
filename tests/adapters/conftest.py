import pytest


@pytest.fixture(params=["1 rank", "2 ranks"])
def results_of(request, tmp_path):
    """Each rank's result of a run. The test's file says, by its fixture `two_ranks`, which script two ranks run."""
    if request.param == "1 rank":
        return lambda run, *case: [run(tmp_path, *case)]
    return lambda run, *case: [rank[(run.__name__, *case)] for rank in request.getfixturevalue("two_ranks")]
