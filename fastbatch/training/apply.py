"""Running a function over a dataset in sorted batches, for embedding, scoring and generation."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from fastbatch._core.arguments import Array, Int64s, one_of, require_type
from fastbatch.collators.kinds import parts_of
from fastbatch.common.randomness import fixed_random_state
from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.cost import padding_of
from fastbatch.planning.plan import Plan
from fastbatch.planning.prefixes import sorted_by_prefix
from fastbatch.table.media import MEDIA
from fastbatch.table.parts import sampled_rows, token_columns, token_lines
from fastbatch.table.row_source import Collate, NoLengths, Row, RowSource
from fastbatch.table.sources import numbered_rows, source_of
from fastbatch.training import ranks
from fastbatch.training.collation import Collation, indexed_rows
from fastbatch.training.contents import require_same_rows, sampled_contents
from fastbatch.training.device import on_device
from fastbatch.training.measure import USUAL_COLUMN, Measurer
from fastbatch.training.planning import refuse_fixed_widths
from fastbatch.training.results import Result, joined, real_in, result_of
from fastbatch.training.sorted_batches import SortedBatches

_USUAL_BATCH_SIZE = 32
# Tokens that are held and sorted by prefix at once. Rows that share are seldom further apart.
_WINDOW = 1 << 24


def apply(
    fn: Callable[[Any], object],
    data: object,
    collator: Collate,
    batch_size: int | None = None,
    *,
    max_tokens: int | None = None,
    device: torch.device | str | int | None = None,
    per_token: bool | Collection[object] | None = None,
    by_prefix: bool = False,
) -> Any:
    """Calls `fn(batch)` without gradients, longest rows first, and gives each row's result in the dataset's order.

    The results are on the CPU, in the form that `fn` returns: a tensor or array, a list, or a dict or tuple of those.
    One with an entry for each token becomes a list of the rows' own, without padding; so does one whose shape differs
    between batches, but whole. `per_token` says whether a result as wide as the tokens is such a one, where batches
    are all equally wide; of several results it may list the keys. Every rank must call it: they share the work, and
    each gets all results. A batch has 32 rows by default.
    `by_prefix=True` puts rows that begin alike together instead, for an unpadded causal model to share those tokens.

    >>> import fastbatch as fb
    >>> rows = [{"input_ids": [1]}, {"input_ids": [2, 3, 4]}, {"input_ids": [5, 6]}]
    >>> apply(lambda batch: batch["input_ids"].sum(1), rows, fb.Collator(pad_token_id=0))
    tensor([ 1,  9, 11])
    """
    data = indexed_rows(data, collator, "apply")
    require_type(callable(fn), "fn", "a function of a batch", fn)
    one_of("by_prefix", by_prefix, True, False)
    (rank, world_size), parts = ranks.rank_and_world_size(), parts_of(collator)
    ranks.require_group("apply", world_size)
    if parts.packer is None:
        refuse_fixed_widths(collator, max_tokens)
    collation = Collation(parts.unpacked or collator, masker=parts.masker)
    size = _USUAL_BATCH_SIZE if batch_size is None and max_tokens is None else batch_size
    spec = BatchSpec(size, max_tokens, "sorted", pad_to_multiple_of=padding_of(collator).multiple, too_long="alone")
    source = source_of(data)
    with fixed_random_state():  # Rows that are cropped at random must be the same on every rank.
        sizes = _sizes(source, collation, exact=max_tokens is not None)
        plan = _sorted_plan(sizes, spec)
        if by_prefix:
            plan = _in_prefix_order(source, plan, spec, sizes)
    if world_size > 1 and any(other != plan for other in ranks.from_every_rank(plan)):
        raise ValueError("The ranks have different rows or options. Give apply the whole dataset on every rank.")
    if world_size > 1:
        require_same_rows(sampled_contents(source), "Give apply the whole dataset on every rank")
    batches = SortedBatches(plan, rank, world_size)
    mine = _results(fn, data, collation, batches, device, shows_progress=rank == 0)
    without_filler = mine[: np.count_nonzero(batches.rows[:, rank])]
    results = [result for of_rank in ranks.from_every_rank(without_filler) for result in of_rank]
    return joined(results, per_token) if results else []


def _results(
    fn: Callable[[Any], object],
    data: object,
    collation: Collation,
    batches: SortedBatches,
    device: torch.device | str | int | None,
    shows_progress: bool,
) -> list[Result]:
    collated: Iterator[Any] = ((batch, real_in(batch)) for batch in collation.batches(data, batches))
    if device is not None:
        collated = on_device(collated, torch.device(device))
    results, progress = [], tqdm(total=len(batches.plan.indices), unit=" rows", delay=1, disable=not shows_progress)
    with torch.no_grad(), progress:
        for rows, of_all_ranks, (batch, real) in zip(batches, batches.rows, collated, strict=True):
            results.append(result_of(np.array(rows), fn(batch), real))
            progress.update(int(of_all_ranks.sum()))
    return results


def _sorted_plan(sizes: Array, spec: BatchSpec) -> Plan:
    """Plans two widths at least, if the rows allow: only then can a value for each token be told from a vector."""
    planner = spec.planner(sizes)
    plan = planner.plan(0)
    widths = spec.cost.of_rows(planner.sizes[plan.indices])
    if len(plan) and widths[plan.offsets[-2]] == widths[0] > widths[-1]:
        last = plan.offsets[-2] + int(np.argmax(widths[plan.offsets[-2] :] < widths[0]))
        plan = Plan(plan.indices, np.insert(plan.offsets, -1, last))
    return plan


def _sizes(source: RowSource, collation: Collation, exact: bool) -> Array:
    """Without a budget, characters sort raw text well enough, and spare tokenizing it twice."""
    if not exact and not token_columns(source):
        if _characters(first := sampled_rows(source)[0][1]):
            return np.array([_characters(row) for _, row in numbered_rows(source)])
        column = next((name for name in MEDIA if isinstance(first, Mapping) and name in first), USUAL_COLUMN)
        with suppress(NoLengths):
            return Measurer(column, collation, collates=False).sizes(source).for_planning()
        return np.zeros(len(source), np.int32)
    try:
        return Measurer(USUAL_COLUMN, replace(collation, budget=math.inf), collates=exact).sizes(source).for_planning()
    except NoLengths:
        raise NoLengths(
            "max_tokens needs rows with input_ids, or a collator that makes them. Pass batch_size."
        ) from None


def _characters(row: Row) -> int:
    return sum(len(text) + 1 for text in _texts_in(row))


def _in_prefix_order(source: RowSource, by_length: Plan, spec: BatchSpec, sizes: Array) -> Plan:
    """Orders the rows by their beginnings. The last batch stays, since it gives the plan its second width."""
    if len(by_length) < 3 or sizes.ndim > 1:
        return by_length
    last = by_length.offsets[-2]
    windows = _windows(source, np.sort(by_length.indices[:last]))
    order = np.concatenate([np.array(rows)[sorted_by_prefix(beginnings)[0]] for rows, beginnings in windows])
    starts = np.fromiter(_starts(sizes[order], spec), np.int64)
    return Plan(np.concatenate([order, by_length.indices[last:]]), np.concatenate([starts, by_length.offsets[-2:]]))


def _texts_in(row: Row) -> list[str]:
    values = row.values() if isinstance(row, Mapping) else row if isinstance(row, (list, tuple)) else [row]
    return [value for value in values if isinstance(value, str)]


def _windows(source: RowSource, indices: Int64s) -> Iterator[tuple[list[int], list[Array]]]:
    """Rows' numbers with their ids, or with their bytes if they are raw text."""
    has_ids = token_columns(source)[:1] == ["input_ids"]
    rows, beginnings, size = list[int](), list[Array](), 0
    for number, row in numbered_rows(source.select({"input_ids", "attention_mask"}) if has_ids else source, indices):
        text = b"" if has_ids else "\n".join(_texts_in(row)).encode(errors="replace")
        rows.append(number)
        beginnings.append(token_lines(row)[0] if has_ids else np.frombuffer(text, np.uint8))
        size += len(beginnings[-1])
        if size >= _WINDOW or number == indices[-1]:
            yield rows, beginnings
            rows, beginnings, size = [], [], 0


def _starts(sizes: Array, spec: BatchSpec) -> Iterator[int]:
    """Of batches of neighbours, each within both limits once it is padded."""
    start, widest = 0, 0
    yield start
    for row, width in enumerate(spec.cost.of_rows(sizes).tolist()):
        rows, widest = row + 1 - start, max(widest, width)
        if rows > 1 and (rows > (spec.batch_size or rows) or rows * widest > (spec.max_tokens or np.inf)):
            start, widest = row, width
            yield start
