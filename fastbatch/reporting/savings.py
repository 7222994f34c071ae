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
from fastbatch.planning.prefixes import LEAST_SHARED
from fastbatch.planning.sizes import as_sizes
from fastbatch.planning.spec import Spec
from fastbatch.reporting.repeats import Read, Repeats
from fastbatch.reporting.tally import Tally
from fastbatch.table.columns import is_indexed
from fastbatch.table.parts import Part, padded_sizes, parts_in, token_columns, token_lines
from fastbatch.table.row_source import RowSource
from fastbatch.table.sources import numbered_rows, source_of
from fastbatch.table.table import Table


class Report:
    """It prints as a table. `to_dict` has the same figures, and `plot` draws them."""

    def __init__(self, tally: Tally, repeats: Repeats, batch_size: int, max_tokens: int | None) -> None:
        whole, rows, real, max_length = tally.sample(), tally.rows, tally.real, tally.max_length
        parts = tally.cut(whole)
        self._given, self._lengths, self._batch_size = padded_sizes(whole), padded_sizes(parts), batch_size
        widths = [max_length or max(math.ceil(widest), 1) for widest in tally.widest]
        self._width = width = int(np.dot(widths, tally.most_lines))
        # By default a budget allows as many real tokens as the mean batch has.
        budget = max_tokens or max(width, 1 << (max(int(batch_size * real // rows), 1) - 1).bit_length())
        if budget < tally.longest[0]:
            raise ValueError(
                f"row {tally.longest[1]} has {tally.longest[0]:,} tokens, more than max_tokens={budget:,}. "
                "Raise that, or cut rows with max_length (--max-length)."
            )
        self._plans: dict[str, Plan] = {}
        # What a plan's figures are multiplied by, which is 1 unless it is of a sample.
        scale = max(real / (sum(part.real.sum().item() for part in parts) or 1), 1)

        def figures(batches: float, computed: float, code: str) -> dict[str, object]:
            padding, share = 1 - real / computed if computed else 0.0, computed / (rows * width)
            return dict(batches=round(batches), padding=padding, tokens=round(computed), against_fixed=share, code=code)

        one_width, steps = len(set(widths)) == 1, -(-rows // batch_size)
        code = f'fb.Collator(tokenizer, padding="max_length", max_length={widths[0]})' if one_width else ""
        strategies = {"fixed": figures(steps, rows * width, code or f"parts padded to {widths}")}
        for name, (spec, code) in self._specs(budget).items():
            planner = spec.planner(self._lengths)
            plan = planner.plan(0)
            padded = (part.padded(plan.indices, plan.offsets, Padded().widths) for part in parts)
            computed = planner.computed(plan) if name == "packing" else sum(padded)
            strategies[name] = figures(
                steps if name in ("random", "uniform") else len(plan) * scale, computed * scale, code
            )
            if name in ("random", "split", "uniform"):
                self._plans[name] = plan
        if self._lengths.dtype.kind == "i":  # Only tokens can be unpadded.
            strategies["unpadded"] = figures(steps, real, "fb.attach(trainer)")
        self._figures: dict[str, Any] = {
            "rows": rows,
            "tokens": round(real),
            "lengths": tally.spread(),
            "batch_size": batch_size,
            "max_length": max_length,
            "cut_rows": tally.cut_rows,
            "cut_tokens": round(tally.given - real),
            "strategies": strategies,
        }
        if tally.has_padding:
            self._figures["stored_padding"] = 1 - tally.given / tally.stored_places
        if len(self._given) < rows:
            self._figures["planned_rows"] = len(self._given)
        if (repeated := repeats.share(batch_size, max_length)) >= LEAST_SHARED:
            self._figures |= {"distinct_tokens": round(real * (1 - repeated)), "distinct_from_rows": repeats.rows}

    def _specs(self, budget: int) -> dict[str, tuple[Spec, str]]:
        size, width = self._batch_size, self._width
        split = f'fb.attach(trainer, strategy="split", micro_batches={USUAL_PIECES})'
        specs: dict[str, tuple[Spec, str]] = {
            "random": (BatchSpec(size, strategy="random"), 'fb.attach(trainer, strategy="random")'),
            "split": (BatchSpec(size, strategy="split", pieces=USUAL_PIECES), split),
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
        if figures["max_length"]:
            lines.append(
                f"max_length={figures['max_length']} would cut {figures['cut_rows']:,} rows "
                f"({figures['cut_rows'] / figures['rows']:.1%}) and lose {figures['cut_tokens']:,} tokens; "
                "for the code below, truncate to that when tokenizing"
            )
        if "stored_padding" in figures:
            lines.append(
                f"{figures['stored_padding']:.1%} of what is stored is padding, and lengths are counted by the mask; "
                'for the code below, tokenize without padding, or use strategy="unpadded"'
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
        lines += ["", f"{'strategy':<13}{'batches':>10}{'padding':>9}{'tokens computed':>17}{'of fixed':>10}  code"]
        lines += [
            f"{name:<13}{of['batches']:>10,}{of['padding']:>9.1%}{of['tokens']:>17,}"
            f"{of['against_fixed']:>10.1%}  {of['code']}"
            for name, of in figures["strategies"].items()
        ]
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of the lengths and of the batches with their padding, saved to `path` if given."""
        from fastbatch.reporting.plot import draw

        paddings = {name: of["padding"] for name, of in self._figures["strategies"].items()}
        figure = draw(across(self._given), self._lengths, self._width, self._plans, paddings, self._batch_size)
        if path is not None:
            figure.savefig(path, dpi=90)
        return figure


def report(
    lengths: object, batch_size: int = 32, *, max_length: int | None = None, max_tokens: int | None = None
) -> Report:
    """Each strategy's batches, padding and tokens computed, against padding all rows to `max_length` or the longest.

    `lengths` may have the shape (rows, parts). It may also be tokenized rows, which are counted by their masks.
    """
    return report_on([_measured(lengths)], batch_size, max_length, max_tokens)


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


def report_on(blocks: Iterable[Measured], batch_size: int, max_length: int | None, max_tokens: int | None) -> Report:
    batch_size = whole_number("batch_size", batch_size, most=MAX_ROWS)
    max_tokens = optional_number("max_tokens", max_tokens)
    tally, repeats = Tally(optional_number("max_length", max_length, most=MAX_LENGTH)), Repeats()
    for parts, read, counts in blocks:
        tally.add(parts, counts)
        if read is not None and len(parts[0].lengths):
            repeats.add(parts[0].by_row(np.add), read)
    if not tally.rows:
        raise ValueError("There are no rows to report on.")
    return Report(tally, repeats, batch_size, max_tokens)


def _measured(data: Any) -> Measured:
    is_table = isinstance(data, Mapping) or hasattr(data, "column_names")
    if is_table or (is_indexed(data) and not hasattr(data, "ndim") and len(data) and isinstance(data[0], Mapping)):
        source = source_of(Table(data) if isinstance(data, Mapping) else data)
        return measured_ids(source, token_columns(source) or ["input_ids"])
    sizes: Array = as_sizes(data)
    return Measured([Part(column, column) for column in (sizes.T if sizes.ndim > 1 else [sizes])])
