import itertools
from collections import Counter

import datasets
import pytest
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader
from toys import Stream, named_rows, names_in

import fastbatch as fb

ROWS, COLLATOR = named_rows(103), fb.Collator(pad_token_id=0)
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def streaming(shards):
    return datasets.Dataset.from_list(ROWS).to_iterable_dataset(num_shards=shards)


SOURCES = {
    "plain": lambda: Stream(ROWS),
    "shards itself": lambda: Stream(ROWS, "shards"),
    "shuffles without a seed": lambda: Stream(ROWS, "shuffles"),
    "datasets": lambda: streaming(8).shuffle(seed=1, buffer_size=10),
    "datasets, odd shards": lambda: streaming(3),
    "datasets, one shard": lambda: streaming(1),
    "mixture": lambda: fb.MixtureStream({"a": Stream(ROWS, "shuffles"), "none": []}, {"a": 1, "none": 1}),
}


def test_like_lengths_meet():
    batches = fb.BatchStream(({"input_ids": [1] * n} for n in (1, 100, 1, 100)), COLLATOR, 2)
    assert sorted(batch["attention_mask"].sum(1).tolist() for batch in batches) == [[1, 1], [100, 100]]
    with pytest.raises(ValueError, match="read only once"):
        list(batches)


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize(("workers", "ranks", "persistent"), [(0, 1, False), (4, 1, False), (2, 2, True)])
def test_each_row_once_and_epochs_differ(source, workers, ranks, persistent):
    streams = [
        fb.BatchStream(source(), COLLATOR, 4, buffer_size=10, rank=rank, world_size=ranks) for rank in range(ranks)
    ]
    loaders = [DataLoader(s, batch_size=None, num_workers=workers, persistent_workers=persistent) for s in streams]

    def epoch():
        return [row for loader in loaders for batch in loader for row in names_in(batch)]

    first, second = epoch(), epoch()
    assert sorted(first) == sorted(second) == list(range(103))
    assert first != second
    for stream in streams:
        stream.set_epoch(0)
    assert epoch() == first


def test_spawned_workers_get_the_epoch():
    stream = fb.BatchStream(Stream(ROWS), COLLATOR, 4)
    expected = [list(map(names_in, stream)) for _ in range(3)]
    loader = DataLoader(
        stream, batch_size=None, num_workers=1, persistent_workers=True, multiprocessing_context="spawn"
    )
    for epoch in (2, 0):
        stream.set_epoch(epoch)
        assert list(map(names_in, loader)) == expected[epoch]


def test_the_buffer_is_bounded_and_batches_are_full():
    numbers = itertools.count()
    batches = fb.BatchStream(({"input_ids": [1] * (n % 9)} for n in numbers), COLLATOR, 4, buffer_size=10)
    assert [len(batch["input_ids"]) for batch in itertools.islice(batches, 20)] == [4] * 20
    assert next(numbers) <= 100


def test_token_budget():
    batches = list(
        fb.BatchStream(ROWS, fb.Collator(pad_token_id=0, pad_to_multiple_of=8), max_tokens=50, buffer_size=16)
    )
    assert max(batch["input_ids"].numel() for batch in batches) <= 50
    assert sorted(row for batch in batches for row in names_in(batch)) == list(range(103))
    with pytest.raises(ValueError, match="row 1 of the stream has 9 tokens"):
        list(fb.BatchStream([{"input_ids": [1]}, {"input_ids": [1] * 9}], COLLATOR, max_tokens=8))


def test_a_dataset_split_by_node_is_not_split_again():
    streams = [
        fb.BatchStream(split_dataset_by_node(streaming(4), r, 2), COLLATOR, 4, rank=r, world_size=2) for r in range(2)
    ]
    assert sorted(row for stream in streams for batch in stream for row in names_in(batch)) == list(range(103))
    with pytest.raises(ValueError, match="already split"):
        fb.BatchStream(split_dataset_by_node(streaming(4), 0, 4), COLLATOR, 4, world_size=2)


def mixed(**options):
    sources = {"a": [f"a{i}" for i in range(30)], "b": ["b0", "b1"], "empty": [], "off": itertools.repeat("off")}
    return fb.MixtureStream(sources, {"a": 3, "b": 1, "empty": 5, "off": 0}, **options)


def test_mixture_stream_stops_by_its_rule():
    first = list(mixed(stop="first"))
    assert len(set(first)) == len(first) <= 11
    assert {"b0", "b1"} <= set(first)
    whole = list(mixed(stop="all"))
    assert [row for row in whole if row[0] == "a"] == [f"a{i}" for i in range(30)]
    assert whole[-1] == "a29"
    assert Counter(row[0] for row in itertools.islice(mixed(stop="never"), 1000)) == {"a": 750, "b": 250}
    assert list(fb.MixtureStream({"empty": []}, {"empty": 1}, stop="never")) == []


def test_mixture_stream_is_seeded_and_shared_by_workers():
    assert list(DataLoader(mixed(stop="all", seed=3), batch_size=None, num_workers=2)) == list(
        mixed(stop="all", seed=3)
    )
    assert len({tuple(mixed(stop="all", seed=seed)) for seed in range(9)}) > 1
    with pytest.raises(ValueError, match="read only once"):
        fb.MixtureStream({"a": iter("ab")}, {"a": 1}, stop="all")


class Wrapped:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (dict(row) for row in self.rows)


@pytest.mark.parametrize("wrap", [Wrapped, lambda rows: datasets.IterableDataset.from_generator(lambda: iter(rows))])
def test_a_mixture_inside_another_source_is_shared_without_repeats(wrap):
    mixture = fb.MixtureStream({"a": ROWS[:70], "b": ROWS[70:100]}, {"a": 7, "b": 3})
    loader = DataLoader(fb.BatchStream(wrap(mixture), COLLATOR, 4), batch_size=None, num_workers=3)
    for _ in range(3):
        assert sorted(row for batch in loader for row in names_in(batch)) == list(range(100))


@pytest.mark.slow
def test_mixed_sources_that_would_lose_rows_are_refused():
    once = fb.MixtureStream({"a": iter("ab")}, {"a": 1})
    with pytest.raises(ValueError, match="read only once"):
        list(DataLoader(once, batch_size=None, num_workers=2))
    assert list(once) == ["a", "b"]
    with pytest.raises(ValueError, match="read only once"):
        list(once)
    split = fb.MixtureStream({"a": split_dataset_by_node(streaming(4), 0, 2)}, {"a": 1})
    with pytest.raises(ValueError, match="already split"):
        fb.BatchStream(split, COLLATOR, 4, world_size=2)
