"""Several datasets as one, in chosen proportions."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from fastbatch._core.arguments import Array, Int64s, one_of, seed_number, whole_number
from fastbatch._core.lists import transpose
from fastbatch._core.plans import MAX_MIXTURE, mix, sort_rows, stream_key
from fastbatch.mixing import shares
from fastbatch.table.columns import blocks, is_indexed, merged
from fastbatch.table.lengths import Measure, real_tokens_in
from fastbatch.table.ragged import row_number
from fastbatch.table.row_source import Columns, Row, RowSource
from fastbatch.table.sources import IndexedSource, pruned, register, rows_at, source_of
from fastbatch.table.table import Table


class Mixture:
    """A map-style dataset of `size` rows, drawn untouched from named sources and evenly interleaved.

    `size` is the whole training budget: a second epoch would draw the same rows, so train for one.

    Shares are in proportion to `min(rows, max_rows) ** alpha`, where `temperature` is 1 / `alpha` and
    the default is 1; or to `weights`; or as equal as `max_epochs` passes over each source allow (UniMax).
    A source repeats no row before it has served all, and is shuffled anew for each pass.

    With `unit="tokens"`, shares are of the real tokens in `column`, which is measured as in `lengths_of`, so a source
    of short rows gives more of them. `size` and `max_rows` still count rows.

    >>> Mixture({"big": range(900), "small": range(100)}, 400, alpha=0.5).summary()["small"]
    {'rows': 100, 'share': 0.25, 'drawn': 100, 'passes': 1.0}
    """

    # Under unit="tokens": each source's rows' tokens.
    _tokens: list[Array] | None = None

    def __init__(
        self,
        sources: Mapping[str, Any],
        size: int,
        *,
        alpha: float | None = None,
        temperature: float | None = None,
        weights: Mapping[str, float] | None = None,
        max_epochs: float | None = None,
        max_rows: int | None = None,
        seed: int = 0,
        unit: Literal["rows", "tokens"] = "rows",
        column: Measure = "input_ids",
    ) -> None:
        shares.check_sources(sources)
        for name, source in sources.items():
            if isinstance(source, (str, Mapping)) or not is_indexed(source):
                raise ValueError(
                    f"source {name!r} must have len() and rows by number. For iterables use MixtureStream."
                )
            if hasattr(source, "iloc"):
                raise ValueError(f"source {name!r} is a pandas object, indexed by label. Pass a list or a Table.")
        self._names = list(sources)
        self._sources = [Table(source) if isinstance(source, pa.Table) else source for source in sources.values()]
        self._size = whole_number("size", size, 0, MAX_MIXTURE)
        self._key = stream_key(seed_number(seed), "mixture")
        sizes = [len(source) for source in self._sources]
        means = [Fraction(1)] * len(sizes)
        if one_of("unit", unit, "rows", "tokens") == "tokens":
            self._tokens = [
                _tokens_in(name, source, column) for name, source in zip(self._names, self._sources, strict=True)
            ]
            means = [
                Fraction(tokens.sum().item()) / len(tokens) if len(tokens) else Fraction(1) for tokens in self._tokens
            ]
        rule = alpha, temperature, weights, max_epochs, max_rows
        by_source = shares.weights_for(self._names, sizes, means, self._size, *rule)
        whole = sum(by_source)
        self._shares = [float(weight / whole) for weight in by_source]
        self._sizes = np.array(sizes, np.int64)
        self._draws = np.cumsum([0, *shares.apportion(shares.of_rows(by_source, means), self._size)], dtype=np.int64)

    def summary(self) -> dict[str, dict[str, float]]:
        """Each source's `rows`, its `share`, the rows `drawn` and the `passes` over it. It prints as a table.

        With `unit="tokens"` the share is of tokens, and there are also the source's `tokens` and its `drawn_tokens`.
        """
        figures = zip(self._names, self._sizes.tolist(), self._shares, np.diff(self._draws).tolist(), strict=True)
        summary = _Summary(
            (name, {"rows": rows, "share": share, "drawn": drawn, "passes": drawn / max(rows, 1)})
            for name, rows, share, drawn in figures
        )
        for source, tokens in enumerate(self._tokens or ()):
            summary[self._names[source]] |= {
                "tokens": tokens.sum().item(),
                "drawn_tokens": self._drawn_tokens(source, tokens),
            }
        return summary

    def _drawn_tokens(self, source: int, tokens: Array) -> float:
        """Whole passes, and then the very rows of the last one."""
        drawn = int(self._draws[source + 1] - self._draws[source])
        passes, rest = divmod(drawn, max(len(tokens), 1))
        alone = np.where(np.arange(len(self._draws)) > source, drawn, 0)
        last = (mix(alone, self._sizes, self._key, drawn - rest + block)[1] for block in blocks(rest, 1 << 20))
        total: float = passes * tokens.sum().item() + sum(tokens[rows].sum().item() for rows in last)
        return total

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Row:
        return self._rows(np.array([row_number(index, self._size)], np.int64))[0]

    def __getitems__(self, indices: Iterable[int]) -> Sequence[Row]:
        return rows_at(self._source, indices)

    def __iter__(self) -> Iterator[Row]:
        return (row for block in blocks(self._size, 64) for row in self._rows(block))

    def __repr__(self) -> str:
        return f"Mixture({self._size:,} rows from {self._names})"

    def _rows(self, indices: Int64s) -> list[Row]:
        sources, rows = mix(self._draws, self._sizes, self._key, indices)
        return [self._sources[source][row] for source, row in zip(sources.tolist(), rows.tolist(), strict=True)]

    def _as_it_is_now(self) -> RowSource:
        """A dataset may be given a transform after it was measured, so only batches keep their source."""
        drawn = {source: self._sources[source] for source in np.flatnonzero(np.diff(self._draws)).tolist()}
        return _MixedSource(self, {source: _source_in_mixture(data) for source, data in drawn.items()})

    _source = cached_property(_as_it_is_now)


def _tokens_in(name: str, data: object, column: Measure) -> Array:
    source = _source_in_mixture(data)
    try:
        tokens = real_tokens_in(source, column)
    except ValueError as error:
        raise type(error)(f"source {name!r}: {error}") from error
    if len(tokens) and not tokens.any():
        raise ValueError(f"source {name!r} has rows but no tokens, so it can have no share of them. Leave it out.")
    return tokens


def _source_in_mixture(data: object) -> RowSource:
    changes_rows = isinstance(data, Mixture) and type(data).__getitem__ is not Mixture.__getitem__
    return IndexedSource(data) if changes_rows else source_of(data)


class _MixedSource:
    """`parts` has the sources that are drawn from. It has columns if they all have the same."""

    def __init__(self, mixture: Mixture, parts: dict[int, RowSource], wanted: Container[str] | None = None) -> None:
        self._mixture, self._parts, self._wanted = mixture, parts, wanted
        names = [part.names for part in parts.values()]
        self.names = (
            names[0] if names and all(columns and set(columns) == set(names[0] or ()) for columns in names) else None
        )

    def __len__(self) -> int:
        return len(self._mixture)

    def _by_source(self, indices: Int64s) -> Iterator[tuple[int, Int64s, Int64s]]:
        """For each source: its places among the indices, and its rows there."""
        sources, rows = mix(self._mixture._draws, self._mixture._sizes, self._mixture._key, indices)
        order, runs = sort_rows(sources.astype(np.int32))
        for places in np.split(order.astype(np.int64), runs[1:-1]) if len(order) else ():
            yield int(sources[places[0]]), places, rows[places]

    def sizes(self, column: str, indices: Int64s | None = None) -> Array:
        indices = np.arange(len(self), dtype=np.int64) if indices is None else indices
        sizes: Array = np.zeros(len(indices), np.int64)
        for source, places, rows in self._by_source(indices):
            part = self._parts[source]
            try:
                of_part = part.sizes(column, rows) if len(rows) < len(part) else part.sizes(column)[rows]
            except ValueError as error:
                raise type(error)(f"source {self._mixture._names[source]!r}: {error}") from error
            sizes = sizes.astype(np.result_type(sizes, of_part), copy=False)
            sizes[places] = of_part
        return sizes

    def cells(self, indices: Int64s, numbers: Int64s) -> Columns:
        if self.names is None or not len(indices):
            return transpose(self.rows(indices), numbers)
        groups = list(self._by_source(indices))
        parts = [self._parts[source].cells(rows, numbers[places]) for source, places, rows in groups]
        places = np.concatenate([group[1] for group in groups])
        return {name: merged([part[name] for part in parts], places, name, numbers) for name in parts[0]}

    def rows(self, indices: Int64s) -> list[Row]:
        if self.names is None or self._wanted is None:
            return pruned(self._mixture._rows(indices), self._wanted)
        rows: dict[int, Row] = {}  # From the parts, which decode no column that was left out.
        for source, places, chosen in self._by_source(indices):
            rows.update(zip(places.tolist(), self._parts[source].rows(chosen), strict=True))
        return [rows[place] for place in range(len(indices))]

    def select(self, names: Container[str]) -> RowSource:
        return _MixedSource(self._mixture, {source: part.select(names) for source, part in self._parts.items()}, names)


register(Mixture, Mixture._as_it_is_now)


class _Summary(dict[str, dict[str, float]]):
    def __repr__(self) -> str:
        width = max(len(str(name)) for name in ["source", *self])
        lines = [f"{'source':<{width}} {'rows':>14} {'share':>8} {'drawn':>14} {'passes':>9}"]
        lines += [
            f"{name!s:<{width}} {of['rows']:>14,} {of['share']:>8.2%} {of['drawn']:>14,} {of['passes']:>9,.2f}"
            for name, of in self.items()
        ]
        total = f"{sum(of['drawn'] for of in self.values()):,} rows"
        if all("tokens" in of for of in self.values()):
            more = [
                ("tokens", "drawn tokens"),
                *((f"{of['tokens']:,.0f}", f"{of['drawn_tokens']:,.0f}") for of in self.values()),
            ]
            lines = [f"{line} {tokens:>17} {drawn:>17}" for line, (tokens, drawn) in zip(lines, more, strict=True)]
            total += f", of {sum(of['drawn_tokens'] for of in self.values()):,.0f} tokens,"
        return "\n".join([*lines, f"These {total} are the whole training budget: train for one epoch."])
