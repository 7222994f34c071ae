"""What a loop without any trainer gets from training/."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from threading import Barrier

import numpy as np
import pytest
import torch

import fastbatch as fb
from fastbatch.planning.batches import BatchSpec
from fastbatch.samplers.base import PlannedSampler
from fastbatch.training.batches import PlannedBatches
from fastbatch.training.collation import Collation
from fastbatch.training.sorted_batches import SortedBatches
from fastbatch.training.weights import (
    LossItems,
    StepWeights,
    WeightedBatch,
    micro_batches_of,
    zero_gradients_if_unweighted,
)

LENGTHS = np.random.default_rng(0).integers(1, 12, 23)
TABLE = fb.Table({"input_ids": [[row] * n for row, n in enumerate(LENGTHS)], "unused": ["text"] * 23})
COLLATING = Collation(fb.CausalLMCollator(pad_token_id=0), wanted={"input_ids"})


def on_ranks(ranks, work):
    """`work(rank, gather)` in a thread for each rank."""
    barrier, held = Barrier(ranks, timeout=60), [None] * ranks

    def run(rank):
        def gather(mine):
            held[rank] = mine
            barrier.wait()
            joined = torch.cat(held)
            barrier.wait()
            return joined

        return work(rank, gather)

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run, range(ranks)))


def mean_loss(model, batch):
    return model(batch["labels"][batch["labels"] != -100]).square().mean()


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("spec", [BatchSpec(max_tokens=30), BatchSpec(3, strategy="split", micro_batches=2, pieces=4)])
def test_weighted_batches_give_the_gradient_of_the_whole_steps_mean(spec, ranks):
    def new_model():
        return torch.nn.Embedding.from_pretrained(torch.arange(23.0)[:, None], freeze=False)

    def first_step(rank, gather):
        model, draws = new_model(), PlannedBatches(PlannedSampler(spec.planner(LENGTHS, ranks), rank), rank, 2)
        loaded = map(micro_batches_of, islice(COLLATING.loader(TABLE, draws), 2))
        counted = [[WeightedBatch(piece, LossItems().count(piece)) for piece in pieces] for pieces in loaded]
        step = StepWeights(gather).weigh(counted)
        for share in (share for draw in step for share in draw):
            assert "unused" not in share.batch
            with zero_gradients_if_unweighted(share, model):
                (mean_loss(model, share.batch) * share.weight).backward()
        draws.sampler.set_epoch(0)
        return model.weight.grad, [row for draw in islice(draws, 2) for row in draw]

    gradients, rows = zip(*on_ranks(ranks, first_step), strict=True)
    whole = new_model()
    mean_loss(whole, COLLATING([TABLE[row] for own in rows for row in own])).backward()
    torch.testing.assert_close(sum(gradients) / ranks, whole.weight.grad)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_results_come_back_once_each_in_the_datasets_order(ranks):
    def results(rank, gather):
        draws = SortedBatches(BatchSpec(5, strategy="sorted").planner(LENGTHS).plan(0), rank, ranks)
        batches = enumerate(COLLATING.loader(TABLE, draws))
        found = torch.cat([draws.gathered(step, batch["input_ids"][:, 0], gather) for step, batch in batches])
        assert LENGTHS[found].tolist() == sorted(LENGTHS, reverse=True)
        return draws.in_order({"rows": found.numpy()})["rows"].tolist()

    assert on_ranks(ranks, results) == [list(range(23))] * ranks
