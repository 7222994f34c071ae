"""What each strategy would waste on a set of lengths."""

import os
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastbatch._core.arguments import optional_number, whole_number
from fastbatch._core.buffers import MAX_LENGTH, MAX_ROWS
from fastbatch._core.packs import MAX_CAPACITY
from fastbatch.planning.batches import USUAL_PIECES, BatchSpec
from fastbatch.planning.packs import PackSpec
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import as_lengths
from fastbatch.planning.spec import Spec


class Report:
    """It prints as a table. `to_dict` has the same figures, and `plot` draws them."""

    def __init__(self, lengths: ArrayLike, batch_size: int, max_length: int | None, max_tokens: int | None) -> None:
        self._given = given = as_lengths(lengths)
        if not len(given):
            raise ValueError("There are no rows to report on.")
        self._width = width = max_length or max(int(given.max()), 1)
        self._lengths = np.minimum(given, width)
        self._batch_size = batch_size
        real, fixed = int(self._lengths.sum(dtype=np.int64)), len(given) * width
        # By default a budget allows as many real tokens as the mean batch has.
        budget = max_tokens or max(width, 1 << (max(batch_size * real // len(given), 1) - 1).bit_length())
        if budget < self._lengths.max():
            raise ValueError(
                f"row {self._lengths.argmax()} has {self._lengths.max():,} tokens, more than max_tokens={budget:,}. "
                "Raise that, or cut rows with max_length (--max-length)."
            )
        self._plans: dict[str, Plan] = {}

        def figures(batches: int, computed: int, code: str) -> dict[str, object]:
            padding = 1 - real / computed if computed else 0.0
            return dict(batches=batches, padding=padding, tokens=computed, against_fixed=computed / fixed, code=code)

        code = f'fb.Collator(tokenizer, padding="max_length", max_length={width})'
        strategies = {"fixed": figures(-(-len(given) // batch_size), fixed, code)}
        for name, (spec, code) in self._specs(budget).items():
            planner = spec.planner(self._lengths)
            strategies[name] = figures(len(plan := planner.plan(0)), planner.computed(plan), code)
            if name in ("random", "split", "uniform"):
                self._plans[name] = plan
        spread = int(given.min()), float(np.median(given)), float(given.mean()), int(given.max())
        self._figures: dict[str, Any] = {
            "rows": len(given),
            "tokens": real,
            "lengths": dict(zip(("min", "median", "mean", "max"), spread, strict=True)),
            "batch_size": batch_size,
            "max_length": max_length,
            "cut_rows": int(np.count_nonzero(given > width)),
            "cut_tokens": int(given.sum(dtype=np.int64)) - real,
            "strategies": strategies,
        }

    def _specs(self, budget: int) -> dict[str, tuple[Spec, str]]:
        size, width = self._batch_size, self._width
        specs: dict[str, tuple[Spec, str]] = {
            "random": (BatchSpec(size, strategy="random"), 'fb.attach(trainer, strategy="random")'),
            "split": (BatchSpec(size, strategy="split", pieces=USUAL_PIECES), 'fb.attach(trainer, strategy="split")'),
            "uniform": (BatchSpec(size), "fb.attach(trainer)"),
            "token budget": (BatchSpec(max_tokens=budget), f"fb.attach(trainer, max_tokens={budget})"),
        }
        capacity = max(width, min(budget, 1 << (width - 1).bit_length()))
        if capacity <= MAX_CAPACITY:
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
                f"max_length={self._width} would cut {figures['cut_rows']:,} rows "
                f"({figures['cut_rows'] / figures['rows']:.1%}) and lose {figures['cut_tokens']:,} tokens; "
                "for the code below, truncate to that when tokenizing"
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
        from fastbatch.planning.plot import draw

        paddings = {name: of["padding"] for name, of in self._figures["strategies"].items()}
        figure = draw(self._given, self._width, self._plans, paddings, self._batch_size)
        if path is not None:
            figure.savefig(path, dpi=90)
        return figure


def report(
    lengths: ArrayLike, batch_size: int = 32, *, max_length: int | None = None, max_tokens: int | None = None
) -> Report:
    """Each strategy's batches, padding and tokens computed, against padding all rows to `max_length` or the longest."""
    batch_size, max_tokens = (
        whole_number("batch_size", batch_size, most=MAX_ROWS),
        optional_number("max_tokens", max_tokens),
    )
    return Report(lengths, batch_size, optional_number("max_length", max_length, most=MAX_LENGTH), max_tokens)
