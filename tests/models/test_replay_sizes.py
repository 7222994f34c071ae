"""What replay costs: the host's work in a step, and the numbers of graphs and of pools."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import replay_runs as runs
import torch
from families import error_of, tokens_of
from host_work import Operators
from recorded_graphs import graphs_on
from replay_runs import llama, made_up_batch, steps_of

import fastbatch as fb
from fastbatch.models.layout.prices import prices_of
from fastbatch.models.running import capture, flat, replay

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_accelerator")]


@pytest.mark.parametrize("make", [runs.bert_with_dropout, partial(llama, lora=0.0)], ids=["BERT", "Llama with LoRA"])
def test_a_replayed_step_has_under_a_tenth_of_the_operators(make):
    """The head is small, and is counted with the backbone."""

    def operators(cuda_graphs):
        model = make("cpu", head="ForSequenceClassification", num_hidden_layers=12)
        fb.unpad(model, cuda_graphs=cuda_graphs)
        for number in range(2):
            model.zero_grad()
            batch = made_up_batch(model, number, 100)
            batch["labels"] = batch["input_ids"][:, 0] % 2
            with Operators() if number else torch.enable_grad() as counted:
                with torch.autocast("cpu", torch.bfloat16):
                    loss = model(**batch).loss
                loss.backward()
        return len(counted.names)

    with runs.running("replayed", "cpu") as counts:
        assert operators(True) < operators(False) / 10
    assert counts.captures == 2


def test_a_pool_serves_all_sizes_and_each_pass_that_awaits_its_backward_has_one():
    assert steps_of(llama, "cpu", "replayed", steps=3, dtype=None).counts.pools == 1
    assert steps_of(llama, "cpu", "replayed", steps=3, dtype=None, forwards=3).counts.pools == 3


def test_a_pass_whose_outputs_are_dropped_gives_its_pool_back():
    with runs.running("replayed", "cpu") as counts:
        model = fb.unpad(llama("cpu"), cuda_graphs=True)
        for number in range(4):
            model(**made_up_batch(model, number, 100))
    assert (counts.pools, counts.captures) == (1, 2) and counts.replays >= 4


def test_a_loss_that_is_kept_after_its_backward_pass_holds_no_pool():
    with runs.running("replayed", "cpu") as counts:
        model, losses = fb.unpad(llama("cpu"), cuda_graphs=True), []
        for number in range(4):
            losses.append(model(**made_up_batch(model, number, 100)).loss)
            losses[-1].backward()
    assert (counts.pools, counts.captures) == (1, 2)


def test_past_the_last_pool_a_pass_runs_eagerly():
    options = {"steps": 2, "dtype": None, "forwards": replay.MOST_POOLS + 1, "batch": partial(made_up_batch, tokens=60)}
    found = steps_of(llama, "cpu", "replayed", **options)
    runs.assert_one_line(found, "await")
    assert found.counts.pools == replay.MOST_POOLS
    runs.assert_agree(found, steps_of(llama, "cpu", "stock", **options), 1e-5)


def test_past_the_last_graph_new_sizes_run_eagerly_and_old_ones_are_replayed(monkeypatch):
    monkeypatch.setattr(replay, "MOST_GRAPHS", 1)
    found = steps_of(llama, "cpu", "replayed", dtype=None)
    runs.assert_one_line(found, "has made")
    assert found.counts.captures == 2 and [*map(bool, found.replays)] == [size == 100 for size in runs.TOKENS[:4]]
    runs.assert_agree(found, steps_of(llama, "cpu", "stock", dtype=None), 1e-5)


def test_a_line_so_long_that_the_device_sets_the_pace_stays_eager_and_has_no_filler():
    stock, device = llama("cpu"), torch.device("cpu")
    prices = prices_of(stock.model, device)
    with graphs_on("cpu") as counts, mock.patch.object(flat, "REPLAYED_OVER_HOST", 200 * prices.token / prices.host):
        model = fb.unpad(llama("cpu"), cuda_graphs=True)
        assert error_of(stock, model, long := made_up_batch(model, 0, 270)) < 1e-5
        assert tokens_of(model, long) == 270 and not counts.captures
        assert error_of(stock, model, made_up_batch(model, 0, 100)) < 1e-5
        assert counts.captures == 2


def shapes_in_an_epoch(batches):
    """The graphs that these batches of lengths need. No graph runs, since only their keys count."""
    model = llama("cpu", head="", num_hidden_layers=1, max_position_embeddings=2048)
    found, generator = set(), torch.Generator().manual_seed(0)

    def noting(replayer, job):
        found.add((job.layout.key, *(x.shape for x in capture.inputs_of(job.gathered(), job.layout))))
        raise InterruptedError

    with runs.running("replayed", "cpu"), mock.patch.object(replay.Replayer, "outputs", noting):
        fb.unpad(model, cuda_graphs=True, force=True, method="flat")
        for lengths in batches:
            mask = torch.arange(lengths.max()) < torch.tensor(lengths)[:, None]
            with pytest.raises(InterruptedError):
                model(input_ids=torch.randint(3, 64, mask.shape, generator=generator), attention_mask=mask.long())
    return found


def shuffled(lengths, rows):
    lengths = np.random.default_rng(0).permutation(lengths)
    return np.split(lengths, range(rows, len(lengths), rows))


def test_an_epoch_of_qnli_at_batch_32_needs_at_most_6_graphs(lengths_in):
    found = shapes_in_an_epoch(shuffled(lengths_in("QNLI"), 32))
    assert len(found) <= 6, found


def test_an_epoch_of_dolly_at_2_by_4_needs_at_most_10_graphs(lengths_in):
    """A pass takes a step's micro-batches for as long as it has no more tokens than the largest padded one so far."""
    passes, bound = [], 0
    for step in shuffled(lengths_in("Dolly"), 8):
        first, *others = parts = np.split(step, range(2, len(step), 2))
        bound = max(bound, *(len(part) * part.max() for part in parts))
        passes.append(first)
        for part in others:
            joined = np.concatenate([passes[-1], part])
            passes[-1:] = [joined] if joined.sum() <= bound else [passes[-1], part]
    found = shapes_in_an_epoch(passes)
    assert len(found) <= 10, found
