"""Several datasets as one, in chosen proportions."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from fastbatch._core.arguments import Int64s, optional_number, seed_number, whole_number
from fastbatch._core.cells import Cells, as_lists, merge_cells
from fastbatch._core.lists import as_indices
from fastbatch._core.plans import MAX_MIXTURE, mix, sort_rows, stream_key
from fastbatch.mixing import shares
from fastbatch.table.columns import blocks
from fastbatch.table.ragged import row_number
from fastbatch.table.rows import Rows
from fastbatch.table.table import Table, as_table


class Mixture:
    """A map-style dataset of `size` rows, drawn untouched from named sources and evenly interleaved.

    `size` is the whole training budget: a second epoch would draw the same rows, so train for one.

    Shares are in proportion to `min(rows, max_rows) ** alpha`, where `temperature` is 1 / `alpha` and
    the default is 1; or to `weights`; or as equal as `max_epochs` passes over each source allow (UniMax).
    A source repeats no row before it has served all, and is shuffled anew for each pass.

    >>> Mixture({"big": range(900), "small": range(100)}, 400, alpha=0.5).summary()["small"]
    {'rows': 100, 'share': 0.25, 'drawn': 100, 'passes': 1.0}
    """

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
    ) -> None:
        shares.check_sources(sources)
        for name, source in sources.items():
            if isinstance(source, (str, Mapping)) or not (
                hasattr(source, "__len__") and hasattr(source, "__getitem__")
            ):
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

        options = {"alpha": alpha, "temperature": temperature, "weights": weights, "max_epochs": max_epochs}
        given = [name for name, value in options.items() if value is not None]
        if max_rows is not None and given[:1] in (["weights"], ["max_epochs"]):
            given.append("max_rows")
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each set the shares. Pass only one of them.")
        if not any(sizes):
            raise ValueError("Every source is empty, so there are no rows to draw.")
        if weights is not None:
            found = [
                w if rows else 0 * w for w, rows in zip(shares.named_weights(weights, self._names), sizes, strict=True)
            ]
            if not any(found):
                raise ValueError("Every source with a weight above 0 is empty. Give a weight to one that has rows.")
        elif max_epochs is not None:
            found = shares.unimax_weights(
                sizes, max(self._size, 1), shares.real_number("max_epochs", max_epochs, zero=False)
            )
        else:
            if temperature is not None:
                alpha = 1 / shares.real_number("temperature", temperature, zero=False)
            cap = optional_number("max_rows", max_rows) or max(sizes)
            found = shares.power_weights(
                [min(rows, cap) for rows in sizes], shares.real_number("alpha", 1 if alpha is None else alpha)
            )
        self._shares = [float(weight / sum(found)) for weight in found]
        self._sizes = np.array(sizes, np.int64)
        self._draws = np.cumsum([0, *shares.apportion(found, self._size)], dtype=np.int64)

    def summary(self) -> dict[str, dict[str, float]]:
        """Each source's `rows`, its `share`, the rows `drawn` and the `passes` over it. It prints as a table."""
        figures = zip(self._names, self._sizes.tolist(), self._shares, np.diff(self._draws).tolist(), strict=True)
        return _Summary(
            (name, {"rows": rows, "share": share, "drawn": drawn, "passes": drawn / max(rows, 1)})
            for name, rows, share, drawn in figures
        )

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        return self._rows(np.array([row_number(index, self._size)], np.int64))[0]

    def __getitems__(self, indices: Iterable[int]) -> Sequence[Any]:
        chosen = as_indices(indices, self._size)
        return Rows(self, chosen) if self._tables else self._rows(chosen)

    def __iter__(self) -> Iterator[Any]:
        return (row for block in blocks(self._size, 64) for row in self._rows(block))

    def __repr__(self) -> str:
        return f"Mixture({self._size:,} rows from {self._names})"

    @cached_property
    def _tables(self) -> dict[int, Table]:
        """A table for each source that is drawn from, if all have buffers and the same columns."""
        found = {source: as_table(self._sources[source]) for source in np.flatnonzero(np.diff(self._draws)).tolist()}
        tables = {source: table for source, table in found.items() if table is not None}
        alike = len({frozenset(table.column_names) for table in tables.values()}) == 1
        return tables if alike and len(tables) == len(found) else {}

    def _with_sources(self, change: Callable[[Any], Any]) -> "Mixture":
        changed = copy.copy(self)
        changed.__dict__.pop("_tables", None)
        changed._sources = [change(source) for source in self._sources]
        return changed

    def _by_source(self, indices: Int64s) -> Iterator[tuple[int, Int64s, Int64s]]:
        """For each source: its places among the indices, and its rows there."""
        sources, rows = mix(self._draws, self._sizes, self._key, indices)
        order, runs = sort_rows(sources.astype(np.int32))
        for places in np.split(order.astype(np.int64), runs[1:-1]) if len(order) else ():
            yield int(sources[places[0]]), places, rows[places]

    def _rows(self, indices: Int64s) -> list[Any]:
        sources, rows = mix(self._draws, self._sizes, self._key, indices)
        return [self._sources[source][row] for source, row in zip(sources.tolist(), rows.tolist(), strict=True)]

    def _cells(self, indices: Int64s, rows: Int64s) -> dict[str, Any]:
        groups = list(self._by_source(indices))
        if not groups:
            return {}
        parts = [self._tables[source]._cells(chosen, rows[places]) for source, places, chosen in groups]
        places = np.concatenate([group[1] for group in groups])
        columns: dict[str, Any] = {}
        for name in parts[0]:
            cells = [part[name] for part in parts]
            if all(isinstance(part, Cells) and part.scalar == cells[0].scalar for part in cells):
                columns[name] = merge_cells(cells, places, name, rows)
            else:
                values = [v for part in cells for v in (part if isinstance(part, list) else as_lists(part))]
                columns[name] = [values[i] for i in places.argsort().tolist()]
        return columns

    def _per_row(self, measure: Callable[[Any, Int64s | None], Int64s]) -> Int64s:
        """`measure(source, rows)` for every row. A source is measured only where it is drawn from."""
        found = np.empty(self._size, np.int64)
        for source, places, rows in self._by_source(np.arange(self._size, dtype=np.int64)):
            data = self._sources[source]
            try:
                found[places] = measure(data, rows) if len(rows) < len(data) else measure(data, None)[rows]
            except ValueError as error:
                raise type(error)(f"source {self._names[source]!r}: {error}") from error
        return found


class _Summary(dict[str, dict[str, float]]):
    def __repr__(self) -> str:
        width = max(len(str(name)) for name in ["source", *self])
        lines = [f"{'source':<{width}} {'rows':>14} {'share':>8} {'drawn':>14} {'passes':>9}"]
        lines += [
            f"{name!s:<{width}} {of['rows']:>14,} {of['share']:>8.2%} {of['drawn']:>14,} {of['passes']:>9,.2f}"
            for name, of in self.items()
        ]
        total = sum(of["drawn"] for of in self.values())
        return "\n".join([*lines, f"These {total:,} rows are the whole training budget: train for one epoch."])
