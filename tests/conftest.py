import functools
import gc
import logging
import os
from pydoc_data.topics import topics

import pytest

CORE = ("core", "table", "planning", "store", "mixing", "reporting")
NEED_TORCH = ("test_datasets.py", "test_upstream.py", "test_reopening.py", "test_cliffs.py")
NEED_TORCH += ("test_attached.py", "test_changed_code.py")


def pytest_addoption(parser):
    parser.addoption("--core-only", action="store_true", help="only the tests of the lower layers that need no torch")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--core-only") and collection_path.is_file():
        return collection_path.parent.name not in CORE or collection_path.name in NEED_TORCH or None
    # A folder's own conftest.py may need torch.
    if config.getoption("--core-only") and collection_path.parent.name == "tests":
        return collection_path.name not in CORE or None


def pytest_runtest_setup():
    """Each Trainer run collects garbage, and would spend most of its time going through torch and transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def data():
    """The folder of real data."""
    from sets import DATA

    if not DATA.is_dir():
        reason = f"the real data is not at {DATA}; set FASTBATCH_DATA"
        if os.environ.get("FASTBATCH_REQUIRE_DATA"):
            pytest.fail(reason)
        pytest.skip(reason)
    return DATA


@pytest.fixture(params=["seeded", "real"])
def lengths_in(request):
    """Takes the name of a real set."""
    import samples

    if request.param == "seeded":
        return samples.seeded_lengths
    request.getfixturevalue("data")
    return samples.real_lengths


@pytest.fixture(scope="session")
def tokenizer_of():
    """Real tokenizers by short name, set to pad on the right."""
    from transformers import AutoTokenizer

    names = {
        "bert": "google-bert/bert-base-uncased",
        "gpt2": "openai-community/gpt2",
        "t5": "google-t5/t5-small",
        "roberta": "FacebookAI/roberta-base",
        "xlmr": "FacebookAI/xlm-roberta-base",
    }

    @functools.cache
    def load(name):
        if name == "small gpt2":  # A tiny model would spend nearly all its time on 50,000 logits.
            return load("gpt2").train_new_from_iterator(topics.values(), 1500, show_progress=False)
        return AutoTokenizer.from_pretrained(names[name])

    def tokenizer(name, side="right"):
        loaded = load(name)
        loaded.pad_token = loaded.pad_token or loaded.eos_token
        loaded.padding_side = side
        return loaded

    return tokenizer


@pytest.fixture
def no_accelerator(monkeypatch):
    """Beside a GPU, `unpad` expects a model on the CPU to be moved, and puts its check off until the first call."""
    monkeypatch.setattr("torch.accelerator.is_available", lambda: False)


@pytest.fixture(params=["1 rank", "2 ranks"])
def results_of(request, tmp_path):
    """Each rank's result of a run. The test's file says, by its fixture `two_ranks`, which script two ranks run."""
    if request.param == "1 rank":
        return lambda run, *case: [run(tmp_path, *case)]
    return lambda run, *case: [rank[(run.__name__, *case)] for rank in request.getfixturevalue("two_ranks")]


@pytest.fixture
def attached(caplog):
    """Gives the first epoch's planned batches, and the line that describes them. They are "uniform" by default."""
    import fastbatch as fb

    def attach(trainer, *sampler, **options):
        caplog.clear()
        with caplog.at_level(logging.INFO, "fastbatch"):
            fb.attach(trainer, *sampler, **options or ({} if sampler else {"strategy": "uniform"}))
        line = next(record.message for record in caplog.records if record.name == "fastbatch")
        draws = trainer.get_train_dataloader.__self__.loader  # The loop's own, in which a split step has its pieces.
        return [batch for draw in draws for batch in (draw if isinstance(draw, list) else [draw])], line

    return attach
