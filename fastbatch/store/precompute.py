"""Computing columns once."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock
from tqdm.auto import tqdm

from fastbatch._core.arguments import Int64s, require_type, whole_number
from fastbatch.store.encoding import Piece, encode
from fastbatch.store.file_stamps import FileStamps, are_unchanged, stamps_at
from fastbatch.store.fingerprint import Fingerprint, column_digest, digest_of
from fastbatch.store.folders import load, publish
from fastbatch.store.journal import Journal
from fastbatch.table import arrow
from fastbatch.table.columns import Column, Fetched, blocks, has_items, is_indexed
from fastbatch.table.sources import ColumnSource
from fastbatch.table.table import Table, columns_in

BatchFunction = Callable[[dict[str, list[Any]]], Mapping[str, Any]]
_ROWS_AT_ONCE = 64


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
    the files that it reads, `batch_size` or `key` change. Put in `key` whatever else it depends on, such as a service.
    """
    require_type(callable(fn), "fn", "a function of a batch", fn)
    batch_size = whole_number("batch_size", batch_size)
    table = _inputs_of(data, [inputs] if isinstance(inputs, str) else list(inputs))
    unseen: set[str] = set()
    contents = [column_digest(column, unseen) for column in table.columns.values()]
    cache, fingerprint = Path(cache_dir).resolve(), Fingerprint()
    identity, named = _identity(fingerprint(fn), cache), sorted(fingerprint.texts - fingerprint.logs)
    for what, kinds in ("The inputs hold", unseen), ("fn refers to", fingerprint.unseen):
        if kinds and key is None:
            raise ValueError(
                f"{what} {sorted(kinds)}, whose contents cannot be read to tell whether they have changed. "
                "Pass key=, and change it when they do."
            )
    stem = cache / digest_of(identity.encode(), fingerprint((key, batch_size, table.names)), *contents).hex()[:32]
    if (folder := _stored(stem, table, named)) is not None:
        return load(folder)
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(stem.with_suffix(".lock")):
        if (folder := _stored(stem, table, named)) is None:
            try:
                folder = _computed(stem, table, fn, batch_size, named)
            finally:
                # Running may have changed what fn refers to, such as a counter or a cache. It is still the same fn.
                if (afterwards := _identity(Fingerprint()(fn), cache)) != identity:
                    (cache / f"{afterwards}.{identity}.alias").touch()
    return load(folder)


def _stored(stem: Path, table: ColumnSource, named: list[str]) -> Path | None:
    """A result that read files is in a folder of another name, to which a list of those files leads."""
    for path in stem.parent.glob(f"{stem.name}.*.files"):
        if (folder := stem.with_name(path.name.split(".")[1])).exists() and are_unchanged(stamps_at(path)):
            return folder
    if not stem.exists() or stem.with_suffix(f".{stem.name}.files").exists():
        return None
    # An earlier release made no list, so its result serves only if no file is in sight.
    files = FileStamps(stem.with_suffix(".none"), named)
    for rows in blocks(len(table), _ROWS_AT_ONCE):
        files.add_inputs(table.values(rows))
        if files.has_any:
            return None
    return stem


def _computed(stem: Path, table: ColumnSource, fn: BatchFunction, batch_size: int, named: list[str]) -> Path:
    journal_path, files_path = stem.with_suffix(".journal"), stem.with_suffix(".reading")
    if not files_path.exists() or not are_unchanged(stamps_at(files_path)):
        journal_path.unlink(missing_ok=True)
        files_path.write_bytes(b"")
    journal, files = Journal(journal_path), FileStamps(files_path, named)
    with tqdm(total=len(table), initial=journal.rows, desc="Precomputing", unit=" rows") as progress:
        for start in range(journal.rows, len(table), batch_size):
            rows = np.arange(start, min(start + batch_size, len(table)), dtype=np.int64)
            files.add_inputs(batch := table.values(rows))
            with files.watching():
                result = fn(batch)
            files.save()
            journal.append(_encoded(result, start, len(rows)))
            progress.update(len(rows))
    is_plain = not files.stamps and not stem.exists()
    folder = stem if is_plain else stem.with_name(digest_of(stem.name.encode(), files_path.read_bytes()).hex()[:32])
    if not folder.exists():
        publish(folder, len(table), journal.write_columns)
    files_path.replace(stem.with_suffix(f".{folder.name}.files"))
    journal_path.unlink()
    return folder


def _identity(digest: bytes, cache: Path) -> str:
    """The function's name in the cache: its digest, or the one it had before it first ran."""
    name = digest_of(digest).hex()[:32]
    return min((alias.name.split(".")[1] for alias in cache.glob(f"{name}.*.alias")), default=name)


def _encoded(result: object, start: int, rows: int) -> dict[str, Piece]:
    if not isinstance(result, Mapping) or not result or not all(isinstance(name, str) for name in result):
        raise ValueError(
            f"fn must return a dict of named columns, but for row {start} on it returned {repr(result)[:60]}."
        )
    for name, values in result.items():
        sized = has_items(values)
        if not sized or len(values) != rows:
            returned = f"{len(values):,} values" if sized else type(values).__name__
            raise ValueError(
                f"column {name!r}: fn returned {returned} for the {rows:,} rows from row {start} on. "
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
