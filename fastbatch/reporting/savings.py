"""What each strategy would waste on a set of rows."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastbatch._core.arguments import Array, Int64s, optional_number, whole_number
from fastbatch._core.buffers import MAX_LENGTH, MAX_ROWS
from fastbatch._core.packs import MAX_CAPACITY
from fastbatch.planning.batches import USUAL_PIECES, BatchSpec
from fastbatch.planning.cost import Padded, across
from fastbatch.planning.packs import PackSpec
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import Spec
from fastbatch.planning.prefixes import LEAST_SHARED
from fastbatch.planning.sizes import as_sizes
from fastbatch.reporting.advice import for_report
from fastbatch.reporting.repeats import Read, Repeats, shares_left
from fastbatch.reporting.tally import Tally
from fastbatch.table.columns import is_indexed
from fastbatch.table.parts import Part, padded_sizes, parts_in, token_columns, token_lines
from fastbatch.table.row_source import RowSource
from fastbatch.table.sources import numbered_rows, source_of
from fastbatch.table.table import Table


class Report:
    """It prints as a table. `to_dict` has the same figures, and `plot` draws them."""

    def __init__(
        self, tally: Tally, repeats: Repeats, batch_size: int, accumulation: int, max_tokens: int | None
    ) -> None:
        sample, rows, real, max_length = tally.sample(), tally.rows, tally.real, tally.max_length
        stored = tally.cut(sample)
        parts = [part.trimmed for part in stored]
        self._given, self._lengths = padded_sizes([part.trimmed for part in sample]), padded_sizes(parts)
        self._batch_size, self._accumulation = batch_size, accumulation
        widths = [max_length or max(math.ceil(widest), 1) for widest in tally.widest]
        self._width = width = int(np.dot(widths, tally.most_lines))
        # By default a budget allows as many real tokens as the mean batch has.
        budget = max_tokens or max(width, 1 << (max(int(batch_size * real // rows), 1) - 1).bit_length())
        if budget < tally.longest[0]:
            raise ValueError(
                f"row {tally.longest[1]} has {tally.longest[0]:,} tokens, more than max_tokens={budget:,}. "
                "Raise that, or cut rows with max_length (--max-length)."
            )
        self._figures: dict[str, Any] = {
            "rows": rows,
            "tokens": round(real),
            "lengths": tally.spread(),
            "batch_size": batch_size,
            "gradient_accumulation_steps": accumulation,
            "max_length": max_length,
            "cut_rows": tally.cut_rows,
            "cut_tokens": round(tally.given - real),
            "strategies": {},
        }
        if tally.has_padding:
            self._figures["stored_padding"] = 1 - tally.given / tally.stored_places
        if len(self._given) < rows:
            self._figures["planned_rows"] = len(self._given)
        self._plans: dict[str, Plan] = {}
        # What a plan's figures are multiplied by, which is 1 unless it is of a sample.
        scale = max(real / (sum(part.real.sum().item() for part in parts) or 1), 1)
        one_width, batches = len(set(widths)) == 1, -(-rows // batch_size)
        code = f'fb.Collator(tokenizer, padding="max_length", max_length={widths[0]})' if one_width else ""
        self._add("fixed", batches, rows * width, code or f"parts padded to {widths}")
        for name, (spec, code) in self._specs(budget).items():
            planner = spec.planner(self._lengths)
            self._plans[name] = plan = planner.plan(0)
            padded = (
                part.padded(plan.indices, plan.offsets, Padded().widths)
                for part in (stored if name == "random" else parts)
            )
            computed = planner.computed(plan) if name == "packing" else sum(padded)
            self._add(name, batches if name in ("random", "uniform") else len(plan) * scale, computed * scale, code)
        if self._lengths.dtype.kind == "i":  # Only tokens can be unpadded.
            self._add_attached(batches, stored, repeats)
        for figures in self._figures["strategies"].values():
            figures["against_random"] = figures["tokens"] / (self._figures["strategies"]["random"]["tokens"] or 1)
        step_tokens = accumulation * batch_size * width if accumulation > 1 and len(parts) == 1 else None
        self._figures["advice"], self._last_lines = for_report(self._figures["strategies"], step_tokens)

    def _add(self, name: str, batches: float, computed: float, code: str, passes_a_batch: float = 1) -> None:
        self._figures["strategies"][name] = {
            "batches": round(batches),
            "passes": round(batches * passes_a_batch),
            "padding": max(1 - self._figures["tokens"] / computed, 0.0) if computed else 0.0,
            "tokens": round(computed),
            "against_fixed": computed / (self._figures["rows"] * self._width),
            "code": code,
        }

    def _add_attached(self, batches: int, stored: list[Part], repeats: Repeats) -> None:
        """Rows of several parts count as they are batched, since a decoder joins no batches."""
        share, passes_a_batch = repeats.shares_left(self._batch_size, self._accumulation)
        if share <= 1 - LEAST_SHARED:
            distinct = round(self._figures["tokens"] * share)
            self._figures |= {"distinct_tokens": distinct, "distinct_from_rows": len(repeats.rows)}
        elif len(stored) == 1:
            share, passes_a_batch = shares_left(stored[0], self._plans["random"], self._accumulation)
        self._add("unpadded", batches, self._figures["tokens"] * share, "fb.attach(trainer)", passes_a_batch)

    def _specs(self, budget: int) -> dict[str, tuple[Spec, str]]:
        size, width, accumulated = self._batch_size, self._width, self._accumulation
        pieces = USUAL_PIECES if accumulated == 1 else accumulated
        split = f'fb.attach(trainer, strategy="split", micro_batches={pieces})'
        specs: dict[str, tuple[Spec, str]] = {
            "random": (BatchSpec(size, strategy="random"), "# your batches, without fastbatch"),
            "split": (BatchSpec(size, strategy="split", micro_batches=accumulated, pieces=pieces), split),
            "uniform": (BatchSpec(size), 'fb.attach(trainer, strategy="uniform")'),
            "token budget": (BatchSpec(max_tokens=budget), f"fb.attach(trainer, max_tokens={budget})"),
        }
        capacity = max(width, min(budget, 1 << (width - 1).bit_length()))
        # No collator packs several parts, or seconds.
        if capacity <= MAX_CAPACITY and self._lengths.ndim == 1 and self._lengths.dtype.kind == "i":
            packs = max(budget // capacity, 1)
            code = f"fb.attach(trainer, fb.PackingSampler(lengths, {capacity}, {packs})), with fb.PackingCollator"
            specs["packing"] = PackSpec(capacity, packs), code
        return specs

    def to_dict(self) -> dict[str, Any]:
        return self._figures

    def __repr__(self) -> str:
        figures = self._figures
        spread = "{min:,} to {max:,}, median {median:,g}, mean {mean:,.1f}".format(**figures["lengths"])
        lines = [f"{figures['rows']:,} rows; lengths {spread}; batch size {self._batch_size:,}"]
        if self._accumulation > 1:
            lines[0] += f"; {self._accumulation:,} batches a step"
        if figures["max_length"]:
            lines.append(
                f"max_length={figures['max_length']} would cut {figures['cut_rows']:,} rows "
                f"({figures['cut_rows'] / figures['rows']:.1%}) and lose {figures['cut_tokens']:,} tokens; "
                "for the code below, truncate to that when tokenizing"
            )
        if "stored_padding" in figures:
            lines.append(
                f"{figures['stored_padding']:.1%} of what is stored is padding, and lengths are counted by the mask; "
                "for the code below, other than fb.attach(trainer), tokenize without padding"
            )
        if "planned_rows" in figures:
            lines.append(f"batches and padding are estimated from a random {figures['planned_rows']:,} of the rows")
        if distinct := figures.get("distinct_tokens"):
            sampled = figures["distinct_from_rows"]
            lines.append(
                f"{1 - distinct / figures['tokens']:.1%} of a random batch's tokens repeat a prefix"
                f"{f', by a random {sampled:,} of the rows' * (sampled < figures['rows'])}; "
                f"under fb.attach(trainer), a causal model computes only the {distinct:,} distinct ones"
            )
        lines += ["", f"{'strategy':<13}{'passes':>10}{'padding':>9}{'tokens computed':>17}{'of random':>11}  code"]
        lines += [
            f"{name:<13}{of['passes']:>10,}{of['padding']:>9.1%}{of['tokens']:>17,}"
            f"{of['against_random']:>11.1%}  {of['code']}"
            for name, of in figures["strategies"].items()
        ]
        if "unpadded" in figures["strategies"]:
            lines.append("a model that can be unpadded also skips the padding of split, uniform and budgeted batches")
        return "\n".join([*lines, "", *filter(None, [self._last_lines, figures["advice"]])])

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of the lengths and of the batches with their padding, saved to `path` if given."""
        from fastbatch.reporting.plot import draw

        paddings = {name: of["padding"] for name, of in self._figures["strategies"].items()}
        plans = {name: self._plans[name] for name in ("random", "split", "uniform")}
        figure = draw(across(self._given), self._lengths, self._width, plans, paddings, self._batch_size)
        if path is not None:
            figure.savefig(path, dpi=90)
        return figure


def report(
    lengths: object,
    batch_size: int = 32,
    *,
    max_length: int | None = None,
    max_tokens: int | None = None,
    gradient_accumulation_steps: int = 1,
) -> Report:
    """Counts each strategy's passes, padding and tokens against those of random batches, and says what would help.

    `lengths` may have the shape (rows, parts). It may also be tokenized rows, which are counted by their masks.
    """
    return report_on([_measured(lengths)], batch_size, gradient_accumulation_steps, max_length, max_tokens)


class Measured(NamedTuple):
    """Some rows' parts, and a way to their tokens if they have one part and those are known.

    In a histogram, each stands for as many rows as `counts` says.
    """

    parts: list[Part]
    read: Read | None = None
    counts: Int64s | None = None


def measured_ids(source: RowSource, columns: list[str]) -> Measured:
    def read(rows: Int64s) -> list[list[Array]]:
        return [token_lines(row) for _, row in numbered_rows(source.select({"input_ids", "attention_mask"}), rows)]

    return Measured(parts_in(source, columns), read if columns == ["input_ids"] else None)


def report_on(
    blocks: Iterable[Measured], batch_size: int, accumulation: int, max_length: int | None, max_tokens: int | None
) -> Report:
    batch_size = whole_number("batch_size", batch_size, most=MAX_ROWS)
    max_tokens = optional_number("max_tokens", max_tokens)
    accumulation = whole_number("gradient_accumulation_steps", accumulation, most=MAX_ROWS)
    max_length = optional_number("max_length", max_length, most=MAX_LENGTH)
    tally, repeats = Tally(max_length), Repeats(max_length)
    for parts, read, counts in blocks:
        tally.add(parts, counts)
        if read is not None and len(parts[0].lengths):
            repeats.add(across(padded_sizes(tally.cut(parts))), read)
    if not tally.rows:
        raise ValueError("There are no rows to report on.")
    return Report(tally, repeats, batch_size, accumulation, max_tokens)


def _measured(data: Any) -> Measured:
    is_table = isinstance(data, Mapping) or hasattr(data, "column_names")
    if is_table or (is_indexed(data) and not hasattr(data, "ndim") and len(data) and isinstance(data[0], Mapping)):
        source = source_of(Table(data) if isinstance(data, Mapping) else data)
        return measured_ids(source, token_columns(source) or ["input_ids"])
    sizes: Array = as_sizes(data)
    return Measured([Part(column, column) for column in (sizes.T if sizes.ndim > 1 else [sizes])])
