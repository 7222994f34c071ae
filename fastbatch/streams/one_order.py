"""Readers that share a source by turns need it to have one order for all of them."""

import copy
import random
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch

from fastbatch.common import peers
from fastbatch.streams import upstream
from fastbatch.streams.reading import Replayed, at_epoch, is_single_use
from fastbatch.streams.share import Share
from fastbatch.table.contents import Contents, changed_columns, contents_of, in_words
from fastbatch.table.row_source import Row

_COMPARED_ROWS = 32
# numpy takes 128 bits from the system for a generator without a seed.
_LARGEST_SEED = 2**96
_CHANGED_BY_A_PASS = list, random.Random, np.random.Generator, np.random.RandomState, torch.Generator


def require_seeds(source: object, what: str) -> None:
    """Ranks each make their own source. Workers have copies of one."""
    parts = upstream.generators_in(source) if upstream.is_streaming_dataset(source) else _attributes(source).values()
    for part in parts:
        entropy = upstream.entropy_of(part)
        if isinstance(entropy, int) and entropy > _LARGEST_SEED:
            raise ValueError(
                f"{what} is shuffled or interleaved without a seed, so ranks would lose and repeat rows. "
                "Give it the same seed on every rank."
            )


def require_one_order(source: Iterable[Row], what: str) -> None:
    if changed_columns(first_rows(source), first_rows(source)):
        raise ValueError(
            f"{what} gives other rows each time that it is read, so workers and ranks would lose and repeat rows. "
            "Seed its generator, or let it draw on the global ones of random, numpy or torch, which the stream seeds."
        )


def require_same_on_ranks(subject: str, contents: Contents) -> None:
    """Against the first rank that came to this subject for the same time."""
    if columns := changed_columns(peers.first_said(peers.next_turn(subject), contents), contents):
        raise ValueError(
            f"The rows of the ranks' streams differ in {in_words(columns)}, so rows would be lost and repeated. Give "
            "every rank the whole stream, with the same seed for whatever is random in it, and the same passes. "
            "If this rank's rows are its own, leave out rank= and world_size=."
        )


def first_rows(source: Iterable[Row]) -> Contents:
    """They are read from a copy. Nothing is known where reading would use the source up."""
    if is_single_use(source) or any(isinstance(part, Iterator) for part in _attributes(source).values()):
        return {}
    twin = source
    if _attributes(source) and not upstream.is_streaming_dataset(source):
        twin = copy.copy(source)
        changed = {name: part for name, part in vars(source).items() if isinstance(part, _CHANGED_BY_A_PASS)}
        vars(twin).update(
            {name: [*value] if type(value) is list else copy.deepcopy(value) for name, value in changed.items()}
        )
    share = Share(
        lambda _: Replayed(at_epoch(twin, 0) if upstream.is_streaming_dataset(twin) else twin),
        (0, 1),
        0,
        0,
        _COMPARED_ROWS,
    )
    return contents_of([*islice(share, _COMPARED_ROWS)])


def _attributes(source: object) -> dict[str, object]:
    return getattr(source, "__dict__", {})
