"""Readers that share a source by turns need it to have one order for all of them."""

import copy
import random
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

import numpy as np
import torch

from fastbatch.common import peers
from fastbatch.streams import upstream
from fastbatch.streams.reading import Pass, at_epoch, is_single_use
from fastbatch.streams.share import Share
from fastbatch.table.contents import Contents, changed_columns, contents_of, in_words
from fastbatch.table.row_source import Row

# By what errors call them.
Sources = Mapping[str, Iterable[Row]]
_COMPARED_ROWS = 32
# For a generator without a seed, numpy takes 128 bits from the system, and torch's `seed()` takes 64.
_LARGEST_SEED, _LARGEST_TORCH_SEED = 2**96, 2**48
_CHANGED_BY_A_PASS = list, random.Random, np.random.Generator, np.random.RandomState, torch.Generator


def require_seeds(source: object, what: str) -> None:
    """Refuses a source with a generator that does not show a seed. Ranks each make their own, and workers copy one."""
    attributes = getattr(source, "__dict__", {}).values()
    parts = upstream.generators_in(source) if upstream.is_streaming_dataset(source) else attributes
    if not all(map(_may_be_shared, parts)):
        raise ValueError(
            f"{what} has a random generator that shows no seed, so ranks would lose and repeat rows. Give it the same "
            "seed on every rank. If it has one, make it anew in __iter__, or start the process group first."
        )


def _may_be_shared(part: object) -> bool:
    """In a process group, ranks compare their rows. Without one, a seed is all that they have to go by."""
    if isinstance(part, random.Random):
        return peers.is_in_group() or upstream.has_short_seed(part)
    if isinstance(part, torch.Generator):
        return peers.is_in_group() or part.initial_seed() <= _LARGEST_TORCH_SEED
    return not isinstance(entropy := upstream.entropy_of(part), int) or entropy <= _LARGEST_SEED


def require_one_order(sources: Sources) -> None:
    for what, source in sources.items():
        if changed_columns(first_rows(source), first_rows(source)):
            raise ValueError(
                f"{what} gives other rows each time that it is read, so workers and ranks would lose and repeat rows. "
                "Seed its generator, or draw on the global ones of random, numpy or torch, which the stream seeds."
            )


def require_same_on_ranks(subject: str, contents: Contents) -> None:
    """Refuses other rows than those of the first rank that came to this subject for the n-th time."""
    if columns := changed_columns(peers.first_said(peers.next_turn(subject), contents), contents):
        raise ValueError(
            f"The rows of the ranks' streams differ in {in_words(columns)}, so rows would be lost and repeated. Give "
            "every rank the whole stream, with the same seed for whatever is random in it, and the same passes. "
            "If a rank's rows are its own, or only one rank makes a stream, leave out its rank= and world_size=."
        )


def first_rows(source: Iterable[Row]) -> Contents:
    """Digests the first rows of a copy. Nothing is known where reading would use the source up."""
    attributes = getattr(source, "__dict__", {})
    if is_single_use(source) or any(isinstance(part, Iterator) for part in attributes.values()):
        return {}
    if upstream.is_streaming_dataset(source):
        source = at_epoch(source, 0)
    elif attributes:
        source = copy.copy(source)
        for name, part in attributes.items():
            if isinstance(part, _CHANGED_BY_A_PASS):
                vars(source)[name] = [*part] if type(part) is list else copy.deepcopy(part)
    share = Share(lambda _: Pass(source), turn=(0, 1), seed=0, epoch=0, block=_COMPARED_ROWS)
    return contents_of([*islice(share, _COMPARED_ROWS)])
