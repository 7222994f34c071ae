import random
from itertools import islice

import datasets
import loader_runs as runs
import numpy as np
import pytest
import torch
from loader_runs import ROWS, TOKENS
from processes import run_on_two_ranks
from torch.utils.data import DataLoader
from toys import Stream, names_in

import fastbatch as fb
from fastbatch.training.device import on_device

COLLATOR = fb.Collator(pad_token_id=0)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return run_on_two_ranks("loader_runs.py", tmp_path_factory.mktemp("ranks"))


@pytest.mark.slow
def test_each_row_comes_once_an_epoch_without_naming_the_rank_also_after_prepare(results_of):
    epochs, lengths = zip(*results_of(runs.prepared), strict=True)
    for shares in zip(*epochs, strict=True):
        assert sorted(row for share in shares for batch in share for row in batch) == list(range(41))
        assert tuple(map(len, shares)) == lengths
    assert len(set(lengths)) == 1
    assert epochs[0][0] != epochs[0][1]


@pytest.mark.parametrize(("name", "workers"), runs.RESUMES)
def test_a_run_that_is_stopped_at_any_batch_goes_on_with_the_same_batches_and_masks(results_of, name, workers):
    for (unbroken, rests), (without_workers, _) in zip(
        results_of(runs.resumed, name, workers), results_of(runs.resumed, name, 0), strict=True
    ):
        assert unbroken == without_workers
        assert rests == [unbroken[stop + 1 :] for stop in range(len(unbroken))]


@pytest.mark.parametrize("name", runs.OPTIONS)
def test_its_weights_give_the_gradient_of_the_whole_step(results_of, name):
    for found, expected, consumed in results_of(runs.first_step, name):
        torch.testing.assert_close(found, expected)
        assert consumed == 2


@pytest.mark.parametrize("count", [0, 1, 41])
def test_apply_gives_every_rank_each_rows_result_once_and_in_order(results_of, count):
    results, calls = zip(*results_of(runs.applied, count), strict=True)
    assert len(set(map(len, calls))) == 1
    assert sum(map(sum, calls)) < count + len(calls)
    for found in results:
        assert found == [] if not count else found["name"].tolist() == list(range(count))
        assert not count or [own.tolist() for own in found["tokens"]] == [row["input_ids"] for row in ROWS[:count]]
        assert not count or found["text"] == [row["unused"] for row in ROWS[:count]]


@pytest.mark.parametrize("hold", [list, fb.Table])
@pytest.mark.parametrize("workers", [0, 1])
def test_it_has_the_samplers_batches_and_moves_on_after_each_pass(hold, workers):
    loader = fb.Loader(hold(ROWS), COLLATOR, 4, seed=3, num_workers=workers)
    sampler = fb.BatchSampler(fb.lengths_of(ROWS), 4, seed=3)
    for number, _ in enumerate(loader, 1):
        assert loader.state_dict()["consumed"] == number
        if number == len(loader) - 1:
            break
    sampler.set_epoch(1)
    assert [list(map(names_in, loader)) for _ in range(2)] == [list(sampler), list(sampler)]
    assert loader.state_dict().items() > sampler.state_dict().items()


def test_without_workers_it_makes_no_dataloader(monkeypatch):
    monkeypatch.delattr(DataLoader, "__iter__")
    assert len(list(fb.Loader(TOKENS, COLLATOR, 4))) == 11
    assert sum(map(len, fb.Loader(TOKENS, COLLATOR, max_tokens=70).steps())) > 5


def test_it_packs_rounds_and_counts_parts_as_the_collator_does():
    packs = list(fb.Loader(TOKENS, fb.PackingCollator(capacity=64), 2))
    assert {batch["input_ids"].shape[1] for batch in packs} == {64}
    assert sum(batch["input_ids"].count_nonzero() for batch in packs) == fb.lengths_of(TOKENS).sum()
    rows = [{"input_ids": [5] * (n % 7 + 1), "labels": [6] * (n % 31 + 1)} for n in range(99)]
    batches = fb.Loader(rows, fb.Collator(pad_token_id=0, pad_to_multiple_of=8), max_tokens=200)
    assert 170 < max(batch["input_ids"].numel() + batch["labels"].numel() for batch in batches) <= 200


def test_ranks_that_start_after_it_was_made_are_found(monkeypatch):
    loader = fb.Loader(ROWS, COLLATOR, 4)
    loader.set_epoch(3)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    expected = fb.BatchSampler(fb.lengths_of(ROWS), 4, world_size=2).plan(3)[1::2]
    assert list(map(names_in, loader)) == [rows.tolist() for rows in expected]
    assert len(fb.Loader(ROWS, COLLATOR, 4, rank=0, world_size=1)) == 11
    with pytest.raises(RuntimeError, match="no process group"):
        next(loader.steps())


def test_batches_go_to_the_device_and_are_counted_before():
    steps = list(
        fb.Loader(ROWS, COLLATOR, 4, device="meta").steps(3, count=lambda batch: batch["attention_mask"].sum())
    )
    assert all(batch["input_ids"].is_meta and batch["unused"] for step in steps for batch, _ in step)
    assert [sum(weight for _, weight in step) for step in steps] == pytest.approx([1] * 4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("workers", [0, 2])
def test_on_cuda_batches_are_copied_ahead_and_counted_when_handed_out(workers):
    loader = fb.Loader(ROWS, COLLATOR, 4, device="cuda", num_workers=workers)
    for number, (batch, expected) in enumerate(zip(loader, fb.Loader(ROWS, COLLATOR, 4), strict=True), 1):
        assert torch.equal(batch["input_ids"], expected["input_ids"].cuda())
        assert loader.state_dict()["consumed"] == number % len(loader)


def test_placing_keeps_the_form_of_any_batch():
    batch = {"a": (torch.ones(1), "text"), "b": [np.ones(1), {"c": torch.ones(1)}], "d": torch.ones(2).max(0)}
    (found,) = on_device([batch], torch.device("meta"))
    assert (found["a"][0].is_meta, found["a"][1], found["b"][1]["c"].is_meta) == (True, "text", True)
    assert found["d"].values.is_meta
    assert batch["a"][0].is_cpu


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fb.Loader(Stream(ROWS), COLLATOR, 4), "BatchStream"),
        (lambda: fb.Loader({"train": datasets.Dataset.from_list(ROWS)}, COLLATOR, 4), "one split"),
        (lambda: fb.Loader(ROWS, 4), "collator must be callable"),
        (lambda: fb.Loader(ROWS, COLLATOR), "batch_size, max_tokens"),
        (lambda: fb.Loader(ROWS, COLLATOR, 4, sorts=True), "no option 'sorts'"),
        (lambda: fb.Loader(ROWS, COLLATOR, 4, rank=1), "both rank and world_size"),
        (lambda: fb.Loader([{"x": 1}], COLLATOR, 4), "column="),
        (lambda: next(fb.Loader(ROWS, COLLATOR, **runs.OPTIONS["split"]).steps(3)), "would cut them"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_any_random_collator_resumes_exactly_in_workers():
    def drawing(rows):
        return random.random(), np.random.random(), torch.rand(()).item()

    unbroken, stopped, resumed = (fb.Loader(ROWS, drawing, 4, num_workers=2) for _ in range(3))
    draws = [*unbroken, *unbroken]
    assert list(islice(stopped, 3)) == draws[:3]
    resumed.load_state_dict(stopped.state_dict())
    assert [*resumed, *resumed] == draws[3:]
    assert len({own for draw in draws for own in draw}) == 3 * len(draws)


def test_a_batch_without_labels_is_left_out_of_its_step_since_its_loss_is_nan():
    rows = [{"input_ids": [5] * n, "labels": [-100 if n in (2, 4, 5) else 1] * n} for n in range(1, 8)]
    loader = fb.Loader(rows, COLLATOR, 1, strategy="sorted")
    with pytest.warns(UserWarning, match="no labels"):
        steps = [
            ([(batch["labels"].shape[1], w) for batch, w in step], loader.state_dict()) for step in loader.steps(2)
        ]
    assert [step for step, _ in steps] == [[(7, 7 / 13), (6, 6 / 13)], [(3, 1)], [(1, 1)]]
    assert [state["consumed"] for _, state in steps] == [2, 6, 0]


def test_on_ranks_another_batch_stands_in_for_it(two_ranks):
    for steps in (rank["unlabelled",] for rank in two_ranks):
        assert [*map(len, steps)] == [2, 2]
        assert all(has_labels for step in steps for has_labels, _ in step)
    assert sum(weight == 0 for rank in two_ranks for step in rank["unlabelled",] for _, weight in step) == 1


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("shuffled", "differ in column 'input_ids'"),
        ("halves", "differ in column 'input_ids'"),
        ("unequal halves", "differ in column 'input_ids'"),
        ("ranks named", "differ in column 'input_ids'"),
        ("one batch", "differ in column 'input_ids'"),
        ("one batch an epoch", "differ in column 'input_ids'"),
        ("other lines", "differ in column 'input_ids'"),
        ("apply", "differ in column 'input_ids'"),
        ("sampler", "differ in their lengths, options or seed"),
        ("stream shuffled once", "differ in column 'input_ids'"),
        ("stream with a generator", "differ in column 'input_ids'"),
        ("stream whose generator has moved", "differ in column 'input_ids'"),
        ("a long look", "left this epoch after 3 batches"),
        ("a whole pass", "left this epoch after 10 batches"),
        ("many peeks", "left this epoch"),
        ("a look at a stream", "left this epoch"),
    ],
)
def test_ranks_that_would_lose_rows_are_refused(two_ranks, case, message):
    assert any(message in str(rank["parted", case]) for rank in two_ranks)


@pytest.mark.parametrize("case", ["peeks", "a peek at another loader", "short epochs", "own noise", "own paths"])
def test_ranks_that_lose_none_are_not(two_ranks, case):
    first, second = (rank["parted", case] for rank in two_ranks)
    assert isinstance(first, list) and isinstance(second, list)
    assert len({*first, *second}) == len(first) + len(second) == (16 if case == "short epochs" else 40)


def test_ranks_with_other_seeds_are_refused(two_ranks):
    (message,) = filter(None, (rank["own_seeds",] for rank in two_ranks))
    assert "the same seed" in message


def test_apply_gives_every_rank_all_rows_in_order_where_prefixes_meet(results_of):
    for error, stems in results_of(runs.applied_by_prefix):
        assert error < 1e-5
        assert max(stems[:-1]) <= 2
