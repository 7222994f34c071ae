"""What every iterator promises: interrupted anywhere, cut short, peeked at, or resumed over other rows."""

import json
import random
import traceback
from itertools import islice

import numpy as np
import pytest
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import DataLoader

import fastbatch as fb

COUNT = 60
ROWS = [{"input_ids": [n + 1] * (n % 5 + 1)} for n in range(COUNT)]
LENGTHS = fb.lengths_of(ROWS)
EVERY_ROW = list(range(1, COUNT + 1))


class Trap:
    """It raises when the armed row is next read, or collated."""

    def __init__(self, rows=ROWS):
        self.rows, self.armed, self.error = rows, None, OSError

    def spring(self, place, row):
        if self.armed == (place, row["input_ids"][0]):
            raise self.error
        return row

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        return self.spring("reading", self.rows[number])

    def collate(self, rows):
        return [self.spring("collating", row)["input_ids"][0] for row in rows]


class Part:
    def __init__(self, trap, start=0, step=1):
        self.trap, self.numbers = trap, range(start, len(trap), step)

    def __iter__(self):
        return (self.trap[number] for number in self.numbers)


def in_a_dataloader(make, kind=DataLoader, **options):
    def made(trap, **ranks):
        sampler = make(**ranks)
        return sampler, lambda: kind(trap, batch_sampler=sampler, collate_fn=trap.collate, **options)

    return made


def by_itself(make):
    def made(trap, **ranks):
        return (iterator := make(trap, **ranks)), lambda: iterator

    return made


def in_steps(trap, **ranks):
    loader = fb.Loader(trap, trap.collate, 2, **ranks)
    return loader, lambda: ([row for rows, _ in step for row in rows] for step in loader.steps(4, count=len))


def mixed(trap):
    return fb.MixtureStream({"even": Part(trap, 0, 2), "odd": Part(trap, 1, 2)}, {"even": 1, "odd": 1})


def mixed_rows(trap):
    return (stream := mixed(trap)), lambda: (row["input_ids"][:1] for row in stream)


def grouping(**ranks):
    return fb.BatchSampler(LENGTHS, 3, **ranks)


def streamed(**options):
    return by_itself(lambda trap, **ranks: fb.BatchStream(Part(trap), trap.collate, buffer_size=14, **options, **ranks))


# Each gives what has the state, and a function that gives a pass of lists of rows' names.
PLANNED = {
    "Loader": by_itself(lambda trap, **ranks: fb.Loader(trap, trap.collate, 3, **ranks)),
    "Loader with a budget": by_itself(lambda trap, **ranks: fb.Loader(trap, trap.collate, max_tokens=9, **ranks)),
    "Loader with workers": by_itself(lambda trap, **ranks: fb.Loader(trap, trap.collate, 3, num_workers=2, **ranks)),
    "steps": in_steps,
    "BatchSampler": in_a_dataloader(grouping),
    "BatchSampler with workers": in_a_dataloader(grouping, num_workers=2),
    "PackingSampler": in_a_dataloader(lambda **ranks: fb.PackingSampler(LENGTHS, 8, **ranks)),
    "ShapeSampler": in_a_dataloader(lambda **ranks: fb.ShapeSampler([(n, 1) for n in LENGTHS], 3, **ranks)),
}
STREAMS = {
    "BatchStream": streamed(batch_size=3),
    "BatchStream of packs": streamed(capacity=8),
    "BatchStream in order": streamed(batch_size=3, strategy="random"),
    "BatchStream of a mixture": by_itself(lambda trap: fb.BatchStream(mixed(trap), trap.collate, 3, buffer_size=14)),
    "MixtureStream": mixed_rows,
}
ITERATORS = PLANNED | STREAMS | {"prepared BatchSampler": in_a_dataloader(grouping, DataLoaderShard)}


def rows_in(batches):
    return [row for batch in batches for row in batch]


@pytest.mark.parametrize("name", ITERATORS)
def test_interrupted_anywhere_and_resumed_it_gives_each_row_once(name):
    for seed in range(2 if "workers" in name else 25):
        chance, seen, state = random.Random(seed), [], None
        for attempt in range(4):
            iterator, one_pass = ITERATORS[name](trap := Trap())
            if state is not None:
                iterator.load_state_dict(state)
            if attempt < 3:
                trap.armed = chance.choice(["reading", "collating", "training"]), chance.choice(EVERY_ROW)
                trap.error = OSError if "workers" in name else chance.choice([OSError, KeyboardInterrupt])
            try:
                for batch in one_pass():
                    seen += batch
                    for row in batch:
                        trap.spring("training", {"input_ids": [row]})
            except (OSError, KeyboardInterrupt) as error:
                state = json.loads(json.dumps(iterator.state_dict()))
                traceback.clear_frames(error.__traceback__)  # Or they keep the workers, which are then slow to stop.
                if state["epoch"] == 0:
                    continue
            break
        assert sorted(seen) == EVERY_ROW, seed


@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.parametrize("name", PLANNED)
def test_short_epochs_go_on_to_new_rows(name, batches):
    _, one_pass = PLANNED[name](Trap())
    epochs = [frozenset(rows_in(islice(one_pass(), batches))) for _ in range(8)]
    assert len(set(epochs)) >= (8 if batches > 1 else 4)


def test_short_epochs_go_on_with_persistent_workers_too():
    _, make = in_a_dataloader(grouping, num_workers=2, persistent_workers=True)(Trap())
    loader = make()
    passes = [[*islice(loader, count)] for count in (1, 2, 2)]
    assert passes == [[(rows + 1).tolist() for rows in grouping().plan(e)][:n] for e, n in ((0, 1), (0, 2), (1, 2))]


class Shuffled:
    def __iter__(self):
        return iter(random.sample(ROWS * 3, 3 * COUNT))


def stream_in_workers(trap, **ranks):
    stream = fb.BatchStream(Shuffled(), trap.collate, 3, **ranks)
    return stream, lambda: DataLoader(stream, batch_size=None, num_workers=2)


ON_RANKS = {name: PLANNED[name] for name in PLANNED if name != "steps"} | {"stream in workers": stream_in_workers}
ON_RANKS["stream"] = by_itself(lambda trap, **ranks: fb.BatchStream(Shuffled(), trap.collate, 3, **ranks))


@pytest.mark.parametrize("name", ON_RANKS)
def test_a_peek_on_one_rank_does_not_part_the_ranks(name):
    first, second = (ON_RANKS[name](Trap(), rank=rank, world_size=2)[1] for rank in range(2))
    epochs = []
    for _ in range(2):
        next(iter(first()))
        epochs.append(rows_in(first()) + rows_in(second()))
        assert sorted(epochs[-1]) == sorted(EVERY_ROW * (3 if "stream" in name else 1))
    assert epochs[0] != epochs[1]


def stopped(name, batches=3):
    iterator, one_pass = ITERATORS[name](Trap())
    return rows_in(islice(one_pass(), batches)), iterator.state_dict()


@pytest.mark.parametrize("name", PLANNED | STREAMS)
def test_a_peek_leaves_a_loaded_state_as_it_is(name):
    (seen, state), (iterator, one_pass) = stopped(name), ITERATORS[name](Trap())
    iterator.load_state_dict(state)
    next(iter(one_pass()))
    assert sorted(seen + rows_in(one_pass())) == sorted(rows_in(one_pass())) == EVERY_ROW


@pytest.mark.parametrize("change", ["two rows swapped", "first row removed", "cut short"])
@pytest.mark.parametrize("name", ["Loader", "steps", *STREAMS])
def test_a_source_that_has_changed_is_refused_with_the_way_to_go_on(name, change):
    rows = {"two rows swapped": [ROWS[0], ROWS[6], *ROWS[2:6], ROWS[1], *ROWS[7:]], "first row removed": ROWS[1:]}
    (_, state), (iterator, one_pass) = stopped(name), ITERATORS[name](Trap(rows := rows.get(change, ROWS[:2])))
    with pytest.raises(ValueError, match="start the epoch anew"):
        iterator.load_state_dict(state)
        list(one_pass())
    iterator, one_pass = ITERATORS[name](Trap(rows))
    iterator.set_epoch(state["epoch"])
    assert len(rows_in(one_pass())) >= len(rows) - 1


def test_a_dataloader_that_hands_out_in_any_order_has_no_state():
    sampler, one_pass = in_a_dataloader(grouping, num_workers=2, in_order=False)(Trap())
    next(iter(one_pass()))
    with pytest.raises(ValueError, match="in_order=False"):
        sampler.state_dict()


class HandsOn:
    def __init__(self):
        self.rows = (row for row in ROWS)

    def __iter__(self):
        return self.rows


class YieldsFrom(HandsOn):
    def __iter__(self):
        yield from self.rows


@pytest.mark.parametrize("kind", [HandsOn, YieldsFrom])
def test_a_source_that_is_used_up_is_refused(kind):
    mixture = fb.MixtureStream({"a": kind(), "b": ROWS}, {"a": 1, "b": 1})
    for stream in fb.BatchStream(kind(), Trap().collate, 3), mixture:
        assert list(stream)
        with pytest.raises(ValueError, match="can be read only once"):
            list(stream)


def test_a_generator_of_numpys_without_a_seed_is_refused_on_ranks():
    source = Part(Trap())
    source.generator = np.random.RandomState()
    with pytest.raises(ValueError, match="shows no seed"):
        fb.BatchStream(source, Trap().collate, 3, rank=0, world_size=2)
    source.generator = np.random.RandomState(0)
    assert len(list(fb.BatchStream(source, Trap().collate, 3, rank=0, world_size=2))) == 10


@pytest.mark.parametrize("name", ["Loader", "BatchSampler", "BatchStream"])
def test_a_peek_in_the_middle_of_a_pass_leaves_its_state(name):
    iterator, one_pass = ITERATORS[name](Trap())
    seen = rows_in(islice(batches := iter(one_pass()), 3))
    next(iter(one_pass()))
    seen += next(batches)
    resumed, rest = ITERATORS[name](Trap())
    resumed.load_state_dict(iterator.state_dict())
    assert sorted(seen + rows_in(rest())) == EVERY_ROW


@pytest.mark.parametrize("workers", [0, 1])
def test_a_failed_batch_that_the_program_skips_is_behind_it(workers):
    sampler, one_pass = in_a_dataloader(grouping, num_workers=workers)(trap := Trap())
    trap.armed = "reading", sampler.plan()[0][0] + 1
    batches = iter(one_pass())
    with pytest.raises(OSError):
        next(batches)
    assert sampler.state_dict()["consumed"] == 0
    next(batches)
    assert sampler.state_dict()["consumed"] == 2
    list(batches)


def test_short_epochs_of_a_stream_in_workers_have_other_rows():
    _, one_pass = stream_in_workers(Trap())
    assert len({str([*islice(one_pass(), 3)]) for _ in range(3)}) == 3
