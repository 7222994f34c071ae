"""The padding that `attach` logs, and that which its batches have."""

import re

import pytest


def logged_padding(line):
    return float(re.search(r"([\d.]+)% now", line)[1])


def places_in(batch, labels=False):
    return batch["input_ids"].numel() + (batch["labels"].numel() if labels else 0)


def padding_in(batches, labels=False):
    real = sum(batch["attention_mask"].sum() + ((batch["labels"] >= 0).sum() if labels else 0) for batch in batches)
    return pytest.approx(100 * (1 - int(real) / sum(places_in(batch, labels) for batch in batches)), abs=0.051)
