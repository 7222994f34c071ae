import ast
import itertools
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import samples
import torch
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard
from processes import run_python
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from toys import named_rows, names_in
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler

import fastbatch as fb

ROWS = named_rows(61)
TABLE, LENGTHS = fb.Table(ROWS), fb.lengths_of(ROWS)
SAMPLERS = {
    "random": lambda **o: fb.BatchSampler(LENGTHS, 4, strategy="random", **o),
    "uniform": lambda **o: fb.BatchSampler(LENGTHS, 4, **o),
    "split": lambda **o: fb.BatchSampler(LENGTHS, 3, strategy="split", micro_batches=2, **o),
    "budget": lambda **o: fb.BatchSampler(LENGTHS, max_tokens=70, **o),
    "packs": lambda **o: fb.PackingSampler(LENGTHS, 40, 2, **o),
    "shapes": lambda **o: fb.ShapeSampler([(n % 2, 5) for n in LENGTHS], 4, **o),
}
every_sampler = pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")


def loader_of(sampler, kind=DataLoader, **options):
    return kind(TABLE, batch_sampler=sampler, collate_fn=fb.Collator(pad_token_id=0), **options)


def planned(sampler, epoch):
    return [batch.tolist() for batch in sampler.plan(epoch)]


@every_sampler
def test_ranks_share_the_plan_and_len_is_exact(make):
    ranks = [make(rank=rank, world_size=3) for rank in range(3)]
    for epoch, (rank, sampler) in itertools.product(range(3), enumerate(ranks)):
        batches = list(sampler)
        assert batches == planned(ranks[0], epoch)[rank::3]
        assert len(batches) == len(ranks[0])
    assert planned(ranks[0], 0) != planned(ranks[0], 1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 3, "persistent_workers": True},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
    ],
)
def test_each_pass_is_the_next_epoch_with_any_workers(options):
    sampler = SAMPLERS["budget"]()
    loader = loader_of(sampler, **options)
    assert [list(map(names_in, loader)) for _ in range(3)] == [planned(sampler, epoch) for epoch in range(3)]


def test_epochs_differ_through_accelerate():
    sampler = SAMPLERS["uniform"]()
    loader = Accelerator(cpu=True).prepare(loader_of(sampler))
    assert [list(map(names_in, loader)) for _ in range(2)] == [planned(sampler, 0), planned(sampler, 1)]


def test_a_peek_loses_nothing_and_set_epoch_overrides():
    sampler = SAMPLERS["uniform"]()
    next(iter(sampler))
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler) == planned(sampler, 0)
    sampler.set_epoch(7)
    assert [list(sampler), list(sampler)] == [planned(sampler, 7), planned(sampler, 8)]


@every_sampler
def test_resume_from_every_batch(make):
    unbroken = make()
    steps = len(unbroken)
    expected = [*unbroken, *unbroken, *unbroken, *unbroken]
    for stop in range(steps + 1):
        first, second = make(), make()
        list(first)
        list(itertools.islice(first, stop))
        state = json.dumps(first.state_dict())
        assert len(state) < 500
        second.load_state_dict(json.loads(state))
        second.set_epoch(1 + (stop == steps))
        assert [*second, *second] == expected[steps + stop : (3 + (stop == steps)) * steps]


def test_consumed_counts_what_was_trained_on_and_skipped_rows_are_not_read():
    first, second = SAMPLERS["uniform"](), SAMPLERS["uniform"]()
    list(first)  # Workers have drawn the whole epoch.
    second.load_state_dict(first.state_dict(consumed=len(first) - 1))
    read = []

    class Watched(list):
        def __getitem__(self, row):
            read.append(row)
            return row

    assert len(list(DataLoader(Watched(), batch_sampler=second))) == 1
    assert read == planned(first, 0)[-1]
    with pytest.raises(ValueError, match="at least 15"):
        second.state_dict(consumed=1)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [1, 14, 16, "exhausted"])
def test_stateful_dataloader(workers, stop):
    first, second = (loader_of(SAMPLERS["uniform"](), StatefulDataLoader, num_workers=workers) for _ in range(2))
    list(first)
    list(itertools.islice(first, None if stop == "exhausted" else stop))
    second.load_state_dict(first.state_dict())
    plans = [planned(first.batch_sampler, epoch) for epoch in range(4)]
    expected = plans[2:] if stop == "exhausted" else [plans[1][stop:], plans[2]]
    assert [list(map(names_in, second)) for _ in range(2)] == expected


@every_sampler
@pytest.mark.parametrize("sizes", [(2, 3, 1), (1, 2, 2), (3, 1, 2)])
def test_resume_on_other_ranks_serves_exactly_the_rows_not_yet_seen(make, sizes):
    seen, state = [], None
    for world_size, steps in zip(sizes, (1, 1, None), strict=True):
        ranks = [make(rank=rank, world_size=world_size) for rank in range(world_size)]
        for sampler in ranks if state else ():
            sampler.load_state_dict(state)
        shares = [list(itertools.islice(sampler, steps)) for sampler in ranks]
        assert len(set(map(len, shares))) == 1
        seen += [row for share in shares for batch in share for row in batch]
        state = json.loads(json.dumps(ranks[-1].state_dict()))
    assert sorted(seen) == list(range(61))
    assert list(ranks[0]) == planned(ranks[0], 1)[:: sizes[-1]]


def test_state_of_version_1_is_read():
    saved = json.loads((Path(__file__).parents[1] / "golden" / "state-v1.json").read_text())
    sampler = fb.BatchSampler(range(30), 4, seed=3)
    sampler.load_state_dict(saved["state"])
    assert list(sampler) == saved["rest"]


@pytest.mark.parametrize(
    ("other", "change", "message"),
    [
        (fb.BatchSampler(LENGTHS, 5), {}, "batch_size was 4 and is 5"),
        (fb.BatchSampler(LENGTHS, 4, seed=1), {}, "seed was 0 and is 1"),
        (fb.BatchSampler(LENGTHS[::-1], 4), {}, "the lengths differ"),
        (fb.BatchSampler(LENGTHS[1:], 4), {}, "rows was 61 and is 60"),
        (fb.PackingSampler(LENGTHS, 99, 4), {}, "capacity was None and is 99"),
        (fb.BatchSampler(LENGTHS, 4), {"version": 2}, "version 2"),
        (fb.BatchSampler(LENGTHS, 4), {"consumed": 99}, "consumed is 99"),
        (fb.BatchSampler(LENGTHS, 4), {"earlier": None}, "damaged"),
    ],
)
def test_another_samplers_state_is_refused(other, change, message):
    with pytest.raises(ValueError, match=message):
        other.load_state_dict(fb.BatchSampler(LENGTHS, 4).state_dict() | change)


def waste(lengths, batches):
    return 1 - lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in batches)


@pytest.mark.parametrize("name", samples.TEXT_SETS)
def test_less_waste_than_hugging_faces_samplers(lengths_in, name):
    lengths, size = lengths_in(name), samples.TEXT_SETS[name][2]
    grouped = list(LengthGroupedSampler(size, lengths=lengths.tolist(), generator=torch.Generator().manual_seed(0)))
    uniform = fb.BatchSampler(lengths, size)
    first, second = list(uniform), list(uniform)
    assert waste(lengths, first) <= waste(lengths, np.split(grouped, range(size, len(grouped), size))) / 2
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 0.2 * len(first)
    rebalanced = BatchRebalanceSampler(lengths.tolist(), size, 1, 4, drop_last=False)
    assert waste(lengths, fb.BatchSampler(lengths, size // 4, strategy="split", micro_batches=4)) < waste(
        lengths, rebalanced
    )


WORKERS_MEMORY = """
import pathlib, numpy as np, torch, fastbatch as fb

def private_kilobytes(batch):
    batch = fb.Collator(pad_token_id=0)(batch)
    status = pathlib.Path("/proc/self/smaps_rollup").read_text()
    return len(batch["input_ids"]), int(status.split("Private_Dirty:")[1].split()[0])

offsets = np.cumsum(np.random.default_rng(0).integers(1, 20, 3_000_001))
table = fb.Table({"input_ids": fb.Ragged(np.ones(offsets[-1], np.int16), offsets)})
sampler = fb.BatchSampler(fb.lengths_of(table), 4096)
print([*zip(*torch.utils.data.DataLoader(table, batch_sampler=sampler, collate_fn=private_kilobytes, num_workers=4))])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_workers_private_memory_does_not_grow():
    """In a new process: workers of this one would dirty the gaps that earlier tests left in its heap."""
    rows, sizes = ast.literal_eval(run_python("-c", WORKERS_MEMORY))
    assert sum(rows) == 3_000_000
    assert max(sizes[-40:]) - max(sizes[:40]) < 5000


def test_accelerate_cannot_discard_a_loaded_state():
    sampler = SAMPLERS["uniform"]()
    sampler.load_state_dict(sampler.state_dict() | {"epoch": 2, "consumed": 6})
    loader = Accelerator(cpu=True).prepare(loader_of(sampler))
    with pytest.raises(ValueError, match=r"set_epoch\(2\)"):
        list(loader)
    loader.set_epoch(2)
    assert list(map(names_in, loader)) == planned(sampler, 2)[6:]


def test_a_state_of_earlier_plans_changes_them_only_if_it_is_accepted():
    lengths = list(range(1, 200))
    sampler, later = fb.BatchSampler(lengths, 4), fb.BatchSampler(lengths, 4).plan(0)
    earlier = sampler.state_dict() | {"plan_version": 1}
    with pytest.raises(ValueError, match="consumed is 999"):
        sampler.load_state_dict(earlier | {"consumed": 999})
    assert (sampler.plan(0), sampler.state_dict()["plan_version"]) == (later, 2)
    sampler.load_state_dict(earlier)
    assert sampler.plan(0) != later
    assert sampler.state_dict()["plan_version"] == 1


def test_a_state_tells_parts_and_quadratic_apart():
    state = fb.BatchSampler([[1, 2], [3, 4]], 1).state_dict()
    for other in (fb.BatchSampler([[1, 2], [3, 5]], 1), fb.BatchSampler([[1, 2], [3, 4]], 1, quadratic=9)):
        with pytest.raises(ValueError, match="another sampler's"):
            other.load_state_dict(state)


@pytest.mark.parametrize("even_batches", [False, True])
def test_a_subclass_or_a_wrapper_does_not_hide_that_accelerate_shards_twice(even_batches):
    class Subclass(fb.BatchSampler):
        def __iter__(self):
            yield from super().__iter__()

    class Wrapper:
        def __iter__(self):
            return (batch for batch in fb.BatchSampler([1] * 40, 4, world_size=2))

    for sampler in (Subclass([1] * 40, 4, world_size=2), Wrapper()):
        with pytest.raises(ValueError, match=r"accelerate is sharding.*fb\.Loader"):
            list(iter(BatchSamplerShard(sampler, 2, even_batches=even_batches)))
    shards = (BatchSamplerShard(Subclass([1] * 40, 4), 2, rank, even_batches=even_batches) for rank in range(2))
    assert sorted(row for shard in shards for batch in shard for row in batch) == list(range(40))
