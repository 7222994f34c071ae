"""Computing columns once."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock
from tqdm.auto import tqdm

from fastbatch._core.arguments import Int64s, whole_number
from fastbatch.common.log import warn
from fastbatch.store.encoding import Piece, encode
from fastbatch.store.fingerprint import Fingerprint, digest_of
from fastbatch.store.folders import load, publish
from fastbatch.store.input_digest import column_digest
from fastbatch.store.journal import Journal
from fastbatch.table import arrow
from fastbatch.table.columns import Column, Fetched, has_items, is_indexed
from fastbatch.table.sources import ColumnSource
from fastbatch.table.table import Table, columns_in

BatchFunction = Callable[[dict[str, list[Any]]], Mapping[str, Any]]


def precompute(
    data: object,
    fn: BatchFunction,
    *,
    inputs: str | Sequence[str],
    cache_dir: str | os.PathLike[str],
    key: object = None,
    batch_size: int = 1000,
) -> Table:
    """The new columns that `fn` makes from the `inputs` of `data`, computed once and mapped from `cache_dir`.

    `fn` takes a dict of lists and returns a dict of new columns, with a value for each row. Join the
    result to your data with `|`. It is computed again when the inputs, `fn`, the values `fn` refers to,
    `batch_size` or `key` change. Put in `key` whatever else it depends on, such as files that it reads.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of a batch, not {type(fn).__name__}.")
    batch_size = whole_number("batch_size", batch_size)
    table = _inputs_of(data, [inputs] if isinstance(inputs, str) else list(inputs))
    unseen: set[str] = set()
    contents = [column_digest(column, unseen) for column in table.columns.values()]
    if unseen and key is None:
        raise ValueError(
            f"The inputs hold {sorted(unseen)}, whose contents cannot be read to tell whether they have changed. "
            "Pass key=, and change it when they do."
        )

    cache = Path(cache_dir).resolve()

    fingerprint = Fingerprint()
    identity = _identity(fingerprint(fn), cache)
    if fingerprint.unseen and key is None:
        warn(f"fn refers to {sorted(fingerprint.unseen)}, whose state precompute cannot see. Pass key= if it matters.")
    folder = cache / digest_of(identity.encode(), fingerprint((key, batch_size, table.names)), *contents).hex()[:32]
    if folder.exists():
        return load(folder)
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            journal = Journal(folder.with_suffix(".journal"))
            try:
                _compute(table, fn, batch_size, journal)
            finally:
                # Running may have changed what fn refers to, such as a counter or a cache. It is still the same fn.
                if (afterwards := _identity(Fingerprint()(fn), cache)) != identity:
                    (cache / f"{afterwards}.{identity}.alias").touch()
            publish(folder, len(table), journal.write_columns)
            journal.path.unlink()
    return load(folder)


def _identity(digest: bytes, cache: Path) -> str:
    """The function's name in the cache: its digest, or the one it had before it first ran."""
    name = digest_of(digest).hex()[:32]
    return min((alias.name.split(".")[1] for alias in cache.glob(f"{name}.*.alias")), default=name)


def _compute(table: ColumnSource, fn: BatchFunction, batch_size: int, journal: Journal) -> None:
    with tqdm(total=len(table), initial=journal.rows, desc="Precomputing", unit=" rows") as progress:
        for start in range(journal.rows, len(table), batch_size):
            rows = np.arange(start, min(start + batch_size, len(table)), dtype=np.int64)
            journal.append(_encoded(fn(table.values(rows)), start, len(rows)))
            progress.update(len(rows))


def _encoded(result: object, start: int, rows: int) -> dict[str, Piece]:
    if not isinstance(result, Mapping) or not result or not all(isinstance(name, str) for name in result):
        raise ValueError(
            f"fn must return a dict of named columns, but for row {start} on it returned {repr(result)[:60]}."
        )
    for name, values in result.items():
        sized = has_items(values)
        if not sized or len(values) != rows:
            found = f"{len(values):,} values" if sized else type(values).__name__
            raise ValueError(
                f"column {name!r}: fn returned {found} for the {rows:,} rows from row {start} on. "
                "Return one value for each row; to cut long rows, use Table.split afterwards."
            )
    return {name: encode(values, name, start) for name, values in result.items()}


class _FromRows(Column):
    """One key of a dataset's row dicts."""

    def __init__(self, data: Any, name: str) -> None:
        self._data, self._name, self.size = data, name, len(data)

    def values(self, indices: Int64s, fetched: Fetched) -> list[object]:
        key = id(self._data), indices.tobytes()
        if key not in fetched:
            fetched[key] = [self._data[row] for row in indices.tolist()]
        for number, row in zip(indices, fetched[key], strict=True):
            if not isinstance(row, Mapping) or self._name not in row:
                raise ValueError(f"column {self._name!r} is missing from row {number}. Give every row the inputs.")
        return [row[self._name] for row in fetched[key]]


def _inputs_of(data: object, names: list[str]) -> ColumnSource:
    if not names:
        raise ValueError("inputs must name at least one column.")
    if isinstance(data, (Table, pa.Table)) or arrow.is_dataset(data):
        data = columns_in(data)
    if not is_indexed(data):
        raise TypeError(f"precompute needs a dataset with len() and rows by number, not {type(data).__name__}.")
    columns = data if isinstance(data, Mapping) else {name: _FromRows(data, name) for name in names}
    if missing := [name for name in names if name not in columns]:
        raise ValueError(f"inputs names column {missing[0]!r}, but the columns are {list(columns)}.")
    table = Table({name: columns[name] for name in names})
    return ColumnSource(columns_in(table), len(table))
