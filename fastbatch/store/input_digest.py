"""A digest of a column's contents, whatever files or chunks they lie in."""

import hashlib
import os
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastbatch.store.encoding import portion
from fastbatch.store.fingerprint import Fingerprint
from fastbatch.table import arrow
from fastbatch.table.columns import Column, Reordered, blocks

_ARROW_ROWS, _OBJECT_ROWS = 4096, 64


def column_digest(column: Column, unseen: set[str]) -> bytes:
    """Adds to `unseen` the types whose contents could not be read."""
    digest = hashlib.sha256(str(len(column)).encode())
    decodes = False
    if isinstance(column, arrow.DatasetColumn) and not arrow.has_transform(column.dataset):
        # What is stored and how it is decoded say all, so no image needs decoding.
        dataset, name, decodes = column.dataset, column.name, True
        digest.update(repr((dataset.features[name], dataset.format["type"])).encode())
        column, row_map = arrow.arrow_column(dataset.data.column(name)), arrow.dataset_row_map(dataset)
        column = column if row_map is None else Reordered(column, row_map)
    in_arrow = len(column) and isinstance(portion(column, np.zeros(1, np.int64)), pa.Array)
    for block in blocks(len(column), _ARROW_ROWS if in_arrow and not decodes else _OBJECT_ROWS):
        values = portion(column, block)
        if isinstance(values, pa.Array):
            _add_array(digest, values, decodes)
        else:
            fingerprint = Fingerprint()
            digest.update(fingerprint(values))
            unseen |= fingerprint.unseen
    return digest.digest()


def _add_array(digest: Any, array: pa.Array, follow_paths: bool) -> None:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    digest.update(b"nulls" + array.is_null().to_numpy(zero_copy_only=False).tobytes() if array.null_count else b"none")
    array = array.drop_null() if array.null_count else array
    kind = array.type
    if not len(array):
        return
    if arrow.is_number(kind):
        digest.update(str(kind).encode())
        digest.update(arrow.numbers_of(array).data)
    elif arrow.is_list(kind) or kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        offsets = arrow.offsets_of(array)
        digest.update(str(kind).removeprefix("large_").partition("<")[0].encode())
        digest.update(np.diff(offsets).astype(np.int64).data)
        if arrow.is_list(kind):
            _add_array(digest, array.flatten(), follow_paths)
        elif offsets[-1] > offsets[0]:
            digest.update(array.buffers()[2][int(offsets[0]) : int(offsets[-1])])
    elif pa.types.is_struct(kind):
        fields = dict(zip([field.name for field in kind], array.flatten(), strict=True))
        for name, values in fields.items():
            digest.update(name.encode())
            _add_array(digest, values, follow_paths)
        if follow_paths and set(fields) == {"bytes", "path"}:  # Images and audio that lie in files of their own.
            for path in pc.filter(fields["path"], fields["bytes"].is_null()).to_pylist():
                if path and os.path.exists(path):
                    digest.update(repr((os.stat(path).st_size, os.stat(path).st_mtime_ns)).encode())
    else:
        digest.update(ascii(array.to_pylist()).encode())
