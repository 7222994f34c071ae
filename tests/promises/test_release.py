"""What the first release stored still opens, and what was written against it still runs."""

import json
import pickle
import re
import shutil

import pytest
import released
from processes import run_python

from fastbatch.streams.batch_stream import at_version

SAMPLES = released.GOLDEN / "release-1"
BEHAVIOURS = json.loads((SAMPLES / "behaviours.json").read_text("utf-8"))

MASKING = "MaskedLMCollator", "PackingCollator, encoder", "BatchStream, budget"


@pytest.fixture(scope="module")
def objects():
    return released.objects()


@pytest.mark.parametrize("name", BEHAVIOURS)
def test_its_pickles_load_and_behave_as_ours_do(name, objects):
    path, expected = BEHAVIOURS[name]
    with open(SAMPLES / path, "rb") as file:
        loaded = released.Unpickler(file).load()
    pickled_again = pickle.loads(pickle.dumps(loaded))
    assert released.behaviour(name, loaded) == expected
    # A copy has masks of its own.
    assert (released.behaviour(name, pickled_again) == expected) != (name in MASKING)
    if name not in ("Plan", "a report"):  # These have no state, and so always have the latest plans.
        new = at_version(objects[name], 1) if "BatchStream" in name else objects[name]
        assert released.behaviour(name, new) == expected


def test_a_pickle_loads_before_fastbatch_is_imported():
    script = f"import pickle; print(pickle.load(open({str(SAMPLES / 'Table.pickle')!r}, 'rb'))[0])"
    assert run_python("-c", script).strip() == str(released.ROWS[0])


def test_its_arguments_keep_their_names_places_and_defaults():
    """Only keywords with defaults may have been added."""
    ours = released.signatures()
    for name, signature in json.loads((SAMPLES / "signatures.json").read_text()).items():
        kept = [own for own in ours[name].split(" ") if own in signature.split(" ") or not re.match(r"3:\w+=", own)]
        assert " ".join(kept) == signature


def test_its_cache_is_found_again(tmp_path):
    cache = shutil.copytree(SAMPLES / "cache", tmp_path / "cache")
    before = sorted(cache.rglob("*"))
    assert list(released.cached(cache)) == released.TOKENS
    assert sorted(cache.rglob("*")) == before
