"""The finished chunks of a `precompute`, or of a `save` through a transform, that is under way.

Each record is a length, a CRC-32 and an Arrow IPC stream. A record that a crash cut short fails its
check and is dropped, so appending needs no wait for the disk.
"""

import json
import struct
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from fastbatch.store.column_files import write_column
from fastbatch.store.encoding import Form, Piece

_HEADER = struct.Struct("<QI")


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows = 0
        self.forms: dict[str, Form] = {}
        self._records: list[tuple[int, int]] = []
        path.touch()
        end, size = 0, path.stat().st_size
        with open(path, "r+b") as file:
            while size - end >= _HEADER.size:
                length, checksum = _HEADER.unpack(file.read(_HEADER.size))
                if not 0 < length <= size - end - _HEADER.size or zlib.crc32(body := file.read(length)) != checksum:
                    break
                self._note(_pieces(body), end, length)
                end = file.tell()
            file.truncate(end)

    def append(self, pieces: dict[str, Piece]) -> None:
        if self.forms and set(pieces) != set(self.forms):
            raise ValueError(
                f"fn returned the columns {list(pieces)} from row {self.rows} on, and {list(self.forms)} before. "
                "Return the same columns for every batch."
            )
        forms = {name: [piece.form.kind, piece.form.dtype, piece.form.rank] for name, piece in pieces.items()}
        batch = pa.record_batch([piece.array for piece in pieces.values()], [str(i) for i in range(len(pieces))])
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema.with_metadata({"forms": json.dumps(forms)})) as writer:
            writer.write_batch(batch)
        body = sink.getvalue()
        with open(self.path, "ab") as file:
            self._note(pieces, file.tell(), body.size)
            file.write(_HEADER.pack(body.size, zlib.crc32(body)))
            file.write(body)

    def _note(self, pieces: dict[str, Piece], start: int, length: int) -> None:
        for name, piece in pieces.items():
            where = f"column {name!r}, from row {self.rows},"
            self.forms[name] = self.forms.get(name, piece.form).joined(piece.form, where)
        self.rows += len(piece.array)
        self._records.append((start + _HEADER.size, length))

    def write_columns(self, folder: Path) -> list[dict[str, Any]]:
        return [write_column(folder, name, partial(self.pieces, name), None) for name in self.forms]

    def pieces(self, name: str) -> Iterator[Piece]:
        with open(self.path, "rb") as file:
            for start, length in self._records:
                file.seek(start)
                piece = _pieces(file.read(length))[name]
                # A copy, or a narrow column would keep its wide neighbours in memory.
                yield Piece(pa.concat_arrays([piece.array]), piece.form) if len(self.forms) > 1 else piece


def _pieces(body: bytes) -> dict[str, Piece]:
    reader = pa.ipc.open_stream(body)
    forms = json.loads(reader.schema.metadata[b"forms"])
    arrays = zip(forms.items(), reader.read_next_batch().columns, strict=True)
    return {name: Piece(array, Form(array.type, *form)) for (name, form), array in arrays}
