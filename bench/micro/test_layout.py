"""What an unpadded model works out on the host for each batch: where its real tokens are, and which are repeats."""

import numpy as np
import pytest
import torch
from lengths import lengths_like
from results import OURS

from fastbatch._core.layout import KEEP_NONE
from fastbatch.models.layout.line import ONE_GROUP, Margin, group_rows, lay_out, tree_of

CPU = torch.device("cpu")


def our_layout(mask):
    grouping = group_rows(mask.numpy() != 0, Margin(KEEP_NONE), ONE_GROUP, with_slots=False)
    layout = lay_out(grouping, CPU, with_groups=False)
    return layout.gather_index, layout.scatter_index, layout.cu_seqlens_q, layout.max_seqlen_q


def torchs_layout(mask):
    """As transformers does it for flash attention, with the index that leads back to the padded batch."""
    lengths, places = mask.sum(1, dtype=torch.int32), mask.flatten()
    bounds = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return places.nonzero().flatten(), (places.cumsum(0) - 1).view_as(mask), bounds, int(lengths.max())


LAYOUTS = {OURS: our_layout, "torch's nonzero and cumsum": torchs_layout}


@pytest.mark.parametrize("contender", LAYOUTS)
@pytest.mark.parametrize("rows", [32, 256])
def test_lay_out(timed, rows, contender):
    """The line may have the rows in any order."""
    lengths = torch.from_numpy(lengths_like("QNLI", 32 * rows)).view(32, rows)
    masks = [(torch.arange(batch.max()) < batch[:, None]).long() for batch in lengths]
    for mask in masks:
        gather, scatter, bounds, longest = LAYOUTS[contender](mask)
        real = [line.nonzero().flatten() + row * mask.shape[1] for row, line in enumerate(mask)]
        assert sorted(map(torch.Tensor.tolist, gather.split(bounds.diff().tolist()))) == [row.tolist() for row in real]
        assert torch.equal(gather[scatter][mask != 0], torch.cat(real)) and longest == mask.shape[1]
    timed(f"lay out {rows} rows: QNLI", contender, LAYOUTS[contender], masks, rounds=101)


def our_tree(batch):
    ids, mask = batch
    return tree_of(mask, ids).arrays[3].reshape(mask.shape)


def numpys_tree(batch):
    """Sorts the rows, and gives each the tokens of the one before for as long as they are equal."""
    ids, mask = batch
    order = np.array(sorted(range(len(ids)), key=lambda row: ids[row].tobytes()))
    is_new = np.ones(ids.shape, bool)
    is_new[1:] = np.logical_or.accumulate(ids[order[1:]] != ids[order[:-1]], axis=1)
    is_new &= mask[order]
    tokens = np.empty_like(ids)
    tokens[order] = np.maximum.accumulate(np.where(is_new, is_new.cumsum().reshape(ids.shape) - 1, -1))
    return tokens


TREES = {OURS: our_tree, "NumPy's sort and compare": numpys_tree}


def groups_of_answers(seed):
    """Eight prompts, each with four answers."""
    generator = np.random.default_rng(seed)
    prompts, answers = lengths_like("Dolly", 8, seed).repeat(4), lengths_like("GSM8K", 32, seed)
    places = np.arange((prompts + answers).max())
    of_prompts, of_answers = generator.integers(1, 50_000, (2, 32, len(places)))
    mask = places < (prompts + answers)[:, None]
    return np.where(places < prompts[:, None], of_prompts[::4].repeat(4, axis=0), of_answers) * mask, mask


def first_places(tokens):
    """The same for any numbering of the tokens."""
    _, first, numbers = np.unique(tokens, return_index=True, return_inverse=True)
    return first[numbers]


@pytest.mark.parametrize("contender", TREES)
def test_prefix_tree(timed, contender):
    """Each gives the token of every place. Ours also makes the indices that attention needs."""
    batches = [*map(groups_of_answers, range(16))]
    for ids, mask in batches:
        found, ours = (first_places(make((ids, mask))[mask]) for make in (numpys_tree, our_tree))
        assert np.array_equal(found, ours) and len(np.unique(found)) < 0.9 * mask.sum()
    timed("prefix tree of 8 prompts with 4 answers each", contender, TREES[contender], batches, rounds=101)
