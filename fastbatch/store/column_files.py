"""One column in one Arrow IPC file."""

import errno
import os
import re
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm

from fastbatch.common.log import warn
from fastbatch.store.encoding import Form, Piece, decode, encode, formatted, portion
from fastbatch.table.columns import Column, Fetched

Pieces = Callable[[], Iterator[Piece]]
FILE_NAME = re.compile(r"[0-9a-f]{32}\.arrow")

# With Arrow's framing, this fills one block of the disk, where it cannot shrink.
_LARGEST_PLAIN = 3500
_LEAST_SAVING = 0.1
_SAMPLE_BYTES = 1 << 20
_BATCH_BYTES = 1 << 25


def new_file_in(folder: Path) -> Path:
    """Names a file that is removed when the save ends, unless the manifest lists it."""
    return folder / f"{uuid.uuid4().hex}.arrow"


def pieces_of(columns: dict[str, Column]) -> Iterator[dict[str, Piece]]:
    """Consecutive rows of these columns, which are read together."""
    start, rows, size = 0, 64, max(map(len, columns.values()))
    with tqdm(total=size, desc=f"Saving {', '.join(columns)[:40]}", unit=" rows", delay=1, leave=False) as progress:
        while start < size:
            indices = np.arange(start, min(start + rows, size), dtype=np.int64)
            fetched: Fetched = {}
            pieces = {
                name: formatted(column, indices) or encode(portion(column, indices, fetched), name, start)
                for name, column in columns.items()
            }
            yield pieces
            progress.update(len(indices))
            held = sum(piece.array.nbytes for piece in pieces.values())
            start, rows = start + len(indices), max(min(rows * 8, rows * _BATCH_BYTES // (4 * held + 1)), 1)


class _Widen(Exception):
    def __init__(self, form: Form) -> None:
        self.form = form


def write_column(folder: Path, name: str, pieces: Pieces, compression: str | None) -> dict[str, Any]:
    """Writes a new file through to the disk, and returns its entry for the manifest."""
    path, form = new_file_in(folder), None
    while True:
        try:
            form, compression_used = _write(path, name, _record_batches(pieces(), form, name), compression)
            break
        except _Widen as wider:  # A later row needs a wider type than the first ones: start again with that.
            form = wider.form
    entry = {"name": name, "file": path.name, "bytes": path.stat().st_size, "compression": compression_used}
    entry |= {"kind": form.kind, "crc32": _checksum(path)}
    return entry | ({} if form.kind == "plain" else {"dtype": form.dtype, "rank": form.rank})


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(_SAMPLE_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def verify_column(folder: Path, entry: dict[str, Any]) -> None:
    name, path = entry["name"], folder / entry["file"]
    if "crc32" not in entry:
        warn(f"column {name!r} in {folder} has no checksum, and is not verified. Save the table in another folder.")
    elif _checksum(path) != entry["crc32"]:
        raise ValueError(
            f"The file of column {name!r}, {path}, is damaged: its checksum has changed since it was written. "
            "Restore the folder, or delete it and make the table again."
        )


def sync(descriptor: int) -> None:
    """Some network and container file systems cannot, and say so."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM):
            raise


def _record_batches(pieces: Iterator[Piece], form: Form | None, name: str) -> Iterator[Piece]:
    """Joins small pieces, as a column with fewer chunks opens sooner. There is always one at least."""
    held: list[pa.Array] = []
    size = rows = 0
    for piece in pieces:
        form, where = form or piece.form, f"column {name!r}, from row {rows},"
        if (wider := form.joined(piece.form, where)) != form:
            raise _Widen(wider)
        if size >= _BATCH_BYTES:
            yield Piece(pa.concat_arrays(held), form)
            held, size = [], 0
        try:
            held.append(piece.array if piece.form == form else piece.array.cast(form.type))
        except pa.ArrowException as error:
            raise ValueError(f"{where} does not fit the column's type, {form} ({error}). Give it one type.") from None
        size, rows = size + piece.array.nbytes, rows + len(piece.array)
    yield Piece(pa.concat_arrays(held), form) if form else Piece(pa.nulls(0), Form(pa.null()))


def _write(path: Path, name: str, batches: Iterator[Piece], compression: str | None) -> tuple[Form, str | None]:
    piece: Piece | None = next(batches)
    assert piece is not None
    form = piece.form
    if compression and not _worth_compressing(piece.array, compression):
        compression = None
    schema = pa.schema({name.encode(errors="replace").decode(): form.type})
    with open(path, "wb") as file:
        with pa.ipc.new_file(file, schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
            while piece is not None:
                writer.write_batch(pa.record_batch([piece.array], schema=schema))
                piece = next(batches, None)
        file.flush()
        sync(file.fileno())
    return form, compression


def _worth_compressing(array: pa.Array, compression: str) -> bool:
    if array.nbytes <= _LARGEST_PLAIN:
        return False
    samples = [(buffer.size, buffer[:_SAMPLE_BYTES]) for buffer in array.buffers() if buffer]
    packed = sum(size * pa.compress(sample, compression).size / sample.size for size, sample in samples)
    return bool(packed <= (1 - _LEAST_SAVING) * sum(size for size, _ in samples))


def open_column(folder: Path, entry: dict[str, Any], rows: int) -> Column:
    """Maps the file. The column pickles as a call of this function."""
    name, path = entry["name"], folder / entry["file"]
    if not FILE_NAME.fullmatch(entry["file"]) or path.resolve().parent != folder:
        raise ValueError(
            f"The file of column {name!r}, {entry['file']!r}, is outside the table's folder or not its own."
        )
    if not path.is_file():
        raise FileNotFoundError(
            f"The file of column {name!r}, {path}, is gone. If the table was saved anew, load it again."
        )
    try:
        if path.stat().st_size != entry["bytes"]:
            raise ValueError(f"it has {path.stat().st_size:,} bytes, not {entry['bytes']:,}, as if it was truncated")
        with pa.memory_map(str(path)) as file:
            (array,) = pa.ipc.open_file(file).read_all().columns
        if len(array) != rows:
            raise ValueError(f"it has {len(array):,} rows, not {rows:,}")
        column = decode(array, Form(array.type, entry["kind"], entry.get("dtype"), entry.get("rank")), name)
    except (pa.ArrowException, OSError, ValueError, TypeError, KeyError, AttributeError, SyntaxError) as error:
        raise ValueError(
            f"The file of column {name!r}, {path}, is damaged: {str(error).rstrip('.')}. "
            "Restore the folder, or delete it and make the table again."
        ) from error
    column.origin = open_column, (folder, entry, rows)
    return column


def entry_in(folder: Path, column: Column) -> dict[str, Any] | None:
    """The manifest's entry for a column that was opened from this folder, if its file is still there."""
    if column.origin is None or column.origin[0] is not open_column:
        return None
    home, entry, _ = column.origin[1]
    return entry if home == folder and (folder / entry["file"]).exists() else None
