"""What a loop without any trainer gets from training/."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from threading import Barrier

import numpy as np
import pytest
import torch

import fastbatch as fb
from fastbatch.planning.batches import BatchSpec
from fastbatch.table.sources import source_of
from fastbatch.training.collation import Collation, TrainingDraws
from fastbatch.training.measure import Measurer
from fastbatch.training.sorted_batches import SortedDraws
from fastbatch.training.weights import LossItems, StepWeights, zero_gradients_if_unweighted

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
        model, draws = new_model(), TrainingDraws(spec.planner(LENGTHS, ranks), rank, accumulated=2)
        step = StepWeights(gather).weigh(islice(COLLATING.loader(TABLE, draws), 2), LossItems(), torch.device("cpu"))
        for share in (share for draw in step for share in draw):
            assert "unused" not in share.batch
            with zero_gradients_if_unweighted(share, model):
                (mean_loss(model, share.batch) * share.weight).backward()
        return model.weight.grad, [row for draw in islice(draws, 2) for row in draw]

    gradients, rows = zip(*on_ranks(ranks, first_step), strict=True)
    whole = new_model()
    mean_loss(whole, COLLATING([TABLE[row] for own in rows for row in own])).backward()
    torch.testing.assert_close(sum(gradients) / ranks, whole.weight.grad)


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("column", ["input_ids", "absent", None])
def test_results_come_back_once_each_in_the_datasets_order(column, ranks):
    def results(rank, gather):
        draws = SortedDraws(source_of(TABLE), column and Measurer(column, COLLATING), 5, rank, ranks)
        batches = enumerate(COLLATING.loader(TABLE, draws))
        found = torch.cat([draws.gathered(step, batch["input_ids"][:, 0], gather) for step, batch in batches])
        assert (found.tolist() == sorted(found.tolist())) == (column != "input_ids")
        return draws.in_order({"rows": found.numpy()})["rows"].tolist()

    assert on_ranks(ranks, results) == [list(range(23))] * ranks
