"""What the first release stored still opens, and what was written against it still runs."""

import json
import pickle
import re
import shutil

import pytest
import released

from fastbatch.streams.batch_stream import at_version

SAMPLES = released.GOLDEN / "release-1"
BEHAVIOURS = json.loads((SAMPLES / "behaviours.json").read_text("utf-8"))

MASKING = "MaskedLMCollator", "PackingCollator, encoder", "BatchStream, budget"


@pytest.fixture(scope="module")
def objects():
    return released.objects()


# A plan and a report have no state, and so always have the latest plans.
@pytest.mark.parametrize("name", [name for name in BEHAVIOURS if name not in ("Plan", "a report")])
def test_our_objects_behave_as_its_did_also_after_the_way_to_a_worker(name, objects):
    thing = at_version(objects[name], 1) if "BatchStream" in name else objects[name]
    sent = pickle.loads(pickle.dumps(thing))
    assert released.behaviour(name, thing) == BEHAVIOURS[name]
    # A copy has masks of its own.
    assert (released.behaviour(name, sent) == BEHAVIOURS[name]) != (name in MASKING)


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
