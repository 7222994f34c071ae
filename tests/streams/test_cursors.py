"""Every cursor, stopped anywhere, goes on in a new one from its state."""

import json
from itertools import islice

import pytest
from toys import Stream, named_rows

import fastbatch as fb
from fastbatch.planning.batches import BatchSpec
from fastbatch.streams.groups import Batching, Groups
from fastbatch.streams.reading import Reading, Use
from fastbatch.streams.share import Share

ROWS = named_rows(41)


def share():
    return Share(lambda place: Reading(Stream(ROWS, "shuffles"), Use("It"), 1, place), (1, 2), seed=3, epoch=1, block=4)


CURSORS = {
    "a plan": lambda: iter(fb.BatchSampler(fb.lengths_of(ROWS), 4, rank=1, world_size=2)),
    "a share": share,
    "a mixture": lambda: fb.MixtureStream({"a": ROWS, "b": ROWS[:3]}, {"a": 3, "b": 1}, stop="all").cursor(0, (0, 3)),
    "groups": lambda: Groups(share(), Batching(BatchSpec(3)), 7, "input_ids", "error"),
}


@pytest.mark.parametrize("make", CURSORS.values(), ids=CURSORS)
def test_a_state_at_every_place_gives_the_rest(make):
    whole = list(make())
    assert len(whole) > 4
    for place in range(len(whole) + 1):
        stopped, resumed = make(), make()
        first = list(islice(stopped, place))
        resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
        assert first + list(resumed) == whole
