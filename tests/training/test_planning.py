"""From a user's options, collator and rows to a loop's planner."""

import numpy as np
import pytest

import fastbatch as fb
from fastbatch.table.parts import parts_in
from fastbatch.table.sources import source_of
from fastbatch.training.planning import LoopSettings

LENGTHS = np.arange(1, 30)


class Wrapper:
    def __init__(self, collator):
        self.collator = collator

    def __getattr__(self, name):
        return getattr(self.collator, name)


@pytest.mark.parametrize("wrap", [lambda collator: collator, Wrapper])
def test_a_budget_counts_what_the_collator_emits(wrap):
    rounding = fb.Collator(pad_token_id=0, pad_to_multiple_of=8)
    plan = LoopSettings(wrap(rounding)).planner(LENGTHS, {"max_tokens": 70}).plan(0)
    assert max(rounding([{"input_ids": [1] * n} for n in LENGTHS[rows]])["input_ids"].numel() for rows in plan) == 64
    with pytest.raises(ValueError, match="would exceed max_tokens"):
        LoopSettings(wrap(fb.Collator(padding="max_length", max_length=32))).planner(LENGTHS, {"max_tokens": 70})


@pytest.mark.parametrize("hold", [list, fb.Table])
@pytest.mark.parametrize("kind", [int, float, bool])
def test_rows_that_were_padded_beforehand_are_as_long_as_their_masks(hold, kind):
    lengths = np.resize(LENGTHS, 200)
    rows = [{"input_ids": [1] * 30, "attention_mask": [kind(i < n) for i in range(30)]} for n in lengths]
    assert np.array_equal(parts_in(source_of(hold(rows)), ["input_ids"])[0].real, lengths)
