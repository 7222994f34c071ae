import copy
import json
import logging
import random
from itertools import islice

import datasets
import pyarrow as pa
import pytest
from released import GOLDEN
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from toys import Stream, named_rows

import fastbatch as fb

ROWS = [{"input_ids": row["input_ids"]} for row in named_rows(300)]
pytestmark = [pytest.mark.filterwarnings("error:fastbatch"), pytest.mark.filterwarnings("ignore:.*set_vital")]


def streaming(rows=ROWS):
    return datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=4)


def cropped(row):
    return {"input_ids": row["input_ids"][: random.randint(1, 30)]}


def with_noise(rows):
    return {"input_ids": [[*ids[:-1], 2 if random.random() < 0.1 else ids[-1]] for ids in rows["input_ids"]]}


# name: (the source, whether it has an exact state)
SOURCES = {
    "list": (lambda: ROWS, True),
    "plain": (lambda: Stream(ROWS, "shuffles"), False),
    "datasets": (streaming, True),
    "sliced": (lambda: streaming().skip(9), True),
    "mapped at random": (lambda: streaming().map(cropped), False),
    "changed at random in batches": (lambda: streaming().map(with_noise, batched=True, batch_size=50), False),
    "mapped in batches": (lambda: streaming().map(dict, batched=True, batch_size=7), True),
    "shards shuffled": (lambda: streaming().shuffle(seed=0, buffer_size=1), True),
    "shuffled": (lambda: streaming().shuffle(seed=0, buffer_size=50), False),
    "Arrow map": (lambda: streaming().with_format("arrow").map(lambda t: t, batched=True).with_format(None), False),
    "mixture": (lambda: fb.MixtureStream({"a": streaming(), "b": ROWS[:7]}, {"a": 9, "b": 1}, stop="all"), True),
}


def packed(source, **options):
    masking = fb.MaskedLMCollator(pad_token_id=0, mask_token_id=1, vocab_size=400)
    collator = fb.PackingCollator(capacity=20, masking=masking)
    return fb.BatchStream(source, collator, 8, capacity=20, buffer_size=32, too_long="split", **options)


def epochs_of(loader, count):
    """Each batch, with the state after it."""
    return [(b["input_ids"].tolist(), loader.state_dict()) for _ in range(count) for b in loader]


def batches_in(run):
    return [batch for batch, _ in run]


@pytest.mark.parametrize("name", SOURCES)
def test_a_state_gives_the_rest_and_a_replay_is_told(name, caplog):
    make, is_exact = SOURCES[name]
    unbroken = epochs_of(packed(make(), rank=1, world_size=2), 2)
    for stop, (_, state) in list(enumerate(unbroken, 1))[::3]:
        resumed = packed(make(), rank=1, world_size=2)
        resumed.load_state_dict(json.loads(json.dumps(state)))
        with caplog.at_level(logging.INFO):
            rest = epochs_of(resumed, 2 - state["epoch"])
        assert batches_in(rest) == batches_in(unbroken[stop:])
        if len(rest) > 5:  # And once more, from a state of the resumed run.
            resumed.load_state_dict(rest[4][1])
            assert batches_in(epochs_of(resumed, 2 - rest[4][1]["epoch"])) == batches_in(rest[5:])
        assert len(json.dumps(state)) < 20_000
    assert ("no exact state" in caplog.text) != is_exact


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (3, True)])
@pytest.mark.parametrize("mixed", [False, True])
def test_inside_a_stateful_dataloader(workers, persistent, mixed):
    def loader():
        stream = SOURCES["mixture"][0]() if mixed else packed(streaming(ROWS[:90]))
        return StatefulDataLoader(
            stream,
            40 if mixed else None,
            num_workers=workers,
            persistent_workers=persistent,
            collate_fn=str if mixed else None,
        )

    def batches(own, count):
        return [(epoch, str(b), own.state_dict()) for epoch in range(count) for b in own]

    unbroken = batches(loader(), 2)
    for stop, (epoch, _, state) in list(enumerate(unbroken, 1))[::2]:
        (resumed := loader()).load_state_dict(state)
        assert [batch for _, batch, _ in batches(resumed, 2 - epoch)] == [batch for _, batch, _ in unbroken[stop:]]


def test_a_state_after_a_pass_begins_the_next():
    unbroken, resumed = packed(ROWS), packed(ROWS)
    list(unbroken)
    resumed.load_state_dict(unbroken.state_dict())
    assert epochs_of(resumed, 1) == epochs_of(unbroken, 1)


def test_resuming_reads_no_more_than_a_shard_and_the_buffers_around_its_place():
    def rows(shards):
        for row in range(1000 * len(shards)):
            read.append(row)
            yield {"input_ids": [5] * (row % 9 + 1)}

    def stream():
        source = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [*range(30)]})
        return fb.BatchStream(source, list, 10, buffer_size=200)

    read, stopped, resumed = [], stream(), stream()
    list(islice(stopped, 2050))
    resumed.load_state_dict(stopped.state_dict())
    read.clear()
    next(iter(resumed))
    assert len(read) <= 1000 + 200


def test_a_source_whose_state_is_wrong_is_replayed_and_one_that_has_changed_is_refused():
    class Forgetful(Stream):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    unbroken = epochs_of(packed(Forgetful(ROWS)), 1)
    (resumed := packed(Forgetful(ROWS))).load_state_dict(unbroken[-5][1])
    assert batches_in(epochs_of(resumed, 1)) == batches_in(unbroken[-4:])
    (resumed := packed(Forgetful(ROWS[1:]))).load_state_dict(unbroken[-5][1])
    with pytest.raises(ValueError, match="does not give the rows"):
        list(resumed)


def test_states_that_would_give_other_rows_are_refused():
    state = epochs_of(packed(ROWS), 1)[3][1]
    for other, message in (
        (packed(ROWS, seed=1), "seed=0, not 1"),
        (packed(ROWS, world_size=2), "world_size=1, not 2"),
    ):
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(state)
    for damaged, message in (({}, "not a fastbatch stream's"), (state | {"version": 9}, "Upgrade")):
        with pytest.raises(ValueError, match=message):
            packed(ROWS).load_state_dict(damaged)
    (stream := packed(ROWS)).load_state_dict(state)
    with pytest.raises(ValueError, match="as many workers"):
        list(DataLoader(stream, batch_size=None, num_workers=2))
    next(iter(DataLoader(stream := packed(ROWS), batch_size=None, num_workers=1)))
    with pytest.raises(ValueError, match="StatefulDataLoader"):
        stream.state_dict()


@pytest.mark.slow
def test_tables_give_the_batches_that_rows_do_and_only_our_collators_get_arrays(tmp_path):
    rows = [row | {"labels": row["input_ids"][:2], "weight": 0.5, "note": None} for row in ROWS]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet", batch_size=50)
    source, collator = datasets.load_dataset(str(tmp_path), split="train", streaming=True), fb.Collator(pad_token_id=0)
    seen = set()

    def wrapped(given):
        seen.update(type(row["input_ids"]) for row in given)
        return collator(given)

    for own in (source, source.shuffle(seed=0, buffer_size=20), source.skip(70).take(99)):
        ours, theirs = (fb.BatchStream(own, collate, 8, buffer_size=40) for collate in (collator, wrapped))
        for batch, expected in zip([*ours, *ours], [*theirs, *theirs], strict=True):
            assert batch.pop("note") == expected.pop("note")
            assert all(batch[name].equal(expected[name]) for name in expected)
    assert seen == {list}


def test_a_stored_state_of_version_1_gives_the_rest():
    state = json.loads((GOLDEN / "stream-state-1.json").read_text())
    (resumed := packed(ROWS)).load_state_dict(state["state"])
    assert batches_in(epochs_of(resumed, 1))[:2] == state["next"]


@pytest.mark.parametrize("seed", range(4))
def test_a_mixture_of_a_source_that_filters_at_random_resumes_exactly(seed):
    def mixture():
        return fb.MixtureStream({"a": streaming(ROWS * 2).filter(lambda _: random.random() < 0.8)}, {"a": 1}, seed=seed)

    rows, resumed = iter(stopped := mixture()), mixture()
    list(islice(rows, 300))
    resumed.load_state_dict(stopped.state_dict())
    assert list(resumed) == list(rows)


def first_tokens(source):
    return sorted(
        token
        for batch in fb.BatchStream(source, fb.Collator(pad_token_id=0), 8)
        for token in batch["input_ids"][:, 0].tolist()
    )


def test_sources_that_cannot_be_read_by_tables_give_their_own_rows():
    other = streaming([{"note": "a", "input_ids": row["input_ids"]} for row in ROWS[:99]])
    next(islice(begun := streaming(), 199, None))
    (resumed := streaming()).load_state_dict(begun.state_dict())
    for source in (datasets.concatenate_datasets([streaming(), other]), resumed):
        assert first_tokens(source) == sorted(row["input_ids"][0] for row in copy.deepcopy(source))


def test_an_arrow_table_or_reader_gives_its_rows():
    table = pa.Table.from_pylist(ROWS)
    assert first_tokens(table) == first_tokens(table.to_reader(7)) == first_tokens(ROWS)


def test_rows_that_an_index_holds_out_stay_out_in_every_epoch():
    stream = fb.BatchStream(streaming().filter(lambda _, number: number >= 50, with_indices=True), list, 8)
    for _ in range(4):
        assert sorted((row for rows in stream for row in rows), key=str) == sorted(ROWS[50:], key=str)
