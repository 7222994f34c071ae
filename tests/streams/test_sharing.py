"""On any ranks and workers, a stream gives the rows that one process reads, or is refused."""

import random
import threading

import datasets
import numpy as np
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader
from toys import Stream, named_rows, names_in

import fastbatch as fb
from fastbatch.streams.batch_stream import at_version

ROWS, COLLATOR = named_rows(200), fb.Collator(pad_token_id=0)
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def streaming(rows=ROWS, shards=4):
    return datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=shards)


PIPELINES = {
    "skip": lambda: streaming().skip(40),
    "take": lambda: streaming().take(40),
    "a slice of a shuffle": lambda: streaming().shuffle(seed=1, buffer_size=50).skip(40),
    "a shuffled slice": lambda: streaming().skip(40).shuffle(seed=1, buffer_size=50),
    "filter": lambda: streaming(shards=9).filter(lambda row: row["labels"] > 0),
    "filter by index": lambda: streaming().take(150).filter(lambda _, i: i % 3 == 0, with_indices=True),
    "interleave": lambda: datasets.interleave_datasets([streaming(ROWS[:150]), streaming(ROWS[150:], 2)]),
    "concatenate": lambda: datasets.concatenate_datasets([streaming(ROWS[:150]), streaming(ROWS[150:], 3)]),
}


@pytest.mark.parametrize(("workers", "how"), [(0, "together"), (2, "together"), (2, "alone"), (0, "split by node")])
@pytest.mark.parametrize("name", PIPELINES)
def test_the_rows_are_those_of_one_process_in_every_epoch(name, workers, how):
    def stream(rank):
        if how == "split by node":
            return fb.BatchStream(split_dataset_by_node(PIPELINES[name](), rank, 2), COLLATOR, 4)
        return at_version(fb.BatchStream(PIPELINES[name](), COLLATOR, 4, rank=rank, world_size=2), 2, how == "alone")

    loaders = [DataLoader(stream(rank), batch_size=None, num_workers=workers) for rank in range(2)]
    for epoch in range(2):
        alone = PIPELINES[name]()
        alone.set_epoch(epoch if name == "interleave" else 0)
        found = [row for loader in loaders for batch in loader for row in names_in(batch)]
        assert sorted(found) == sorted(row["input_ids"][0] - 1 for row in alone)


def test_workers_read_only_their_own_shards():
    def noted(row):
        read.append(row)
        return row

    read = []
    list(fb.BatchStream(streaming().map(noted), COLLATOR, 4).cursor(0, (1, 4)))
    assert len(read) == 50


class OwnGenerator:
    def __init__(self, make, at_once):
        self.make, self.generator, self.rows = make, make() if at_once else None, [*ROWS]

    def __iter__(self):
        (self.generator or self.make()).shuffle(self.rows)
        return iter(self.rows)


@pytest.mark.parametrize(
    "source",
    [
        lambda: streaming().shuffle(),
        lambda: datasets.interleave_datasets([streaming(), streaming()], probabilities=[0.5, 0.5]),
        lambda: OwnGenerator(np.random.default_rng, True),
        lambda: OwnGenerator(random.Random, False),
        lambda: fb.MixtureStream({"a": streaming().shuffle()}, {"a": 1}),
    ],
)
def test_a_shuffle_without_a_seed_is_refused_on_several_ranks(source):
    assert len(list(fb.BatchStream(source(), COLLATOR, 4))) > 40
    with pytest.raises(ValueError, match="lose and repeat rows"):
        list(fb.BatchStream(source(), COLLATOR, 4, world_size=2))


def test_a_seeded_generator_that_moves_on_is_not():
    streams = [
        fb.BatchStream(OwnGenerator(lambda: random.Random(1), True), COLLATOR, 4, rank=r, world_size=2) for r in (0, 1)
    ]
    assert sorted(row for stream in streams for batch in stream for row in names_in(batch)) == list(range(200))


def test_reading_leaves_the_global_generators_alone_also_from_a_thread():
    def draws():
        return random.random(), np.random.random(), torch.rand(()).item()

    def seeded():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    class Waiting:
        def __iter__(self):
            for row in ROWS:
                meeting.wait(), meeting.wait()
                yield row

    seeded()
    expected, meeting, found = [draws() for _ in ROWS], threading.Barrier(2, timeout=20), []
    seeded()
    list(fb.BatchStream(Stream(ROWS, "shuffles"), COLLATOR, 4))
    (reader := threading.Thread(target=lambda: list(fb.BatchStream(Waiting(), COLLATOR, 4)))).start()
    for _ in ROWS:
        meeting.wait(), found.append(draws()), meeting.wait()
    reader.join()
    assert found == expected
