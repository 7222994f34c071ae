"""How values become the Arrow arrays of a stored column, and how those become a column again."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastbatch._core.arguments import Array, Int64s
from fastbatch._core.buffers import BFLOAT16, as_array, check_offsets, is_supported, is_tensor
from fastbatch._core.cells import Cells, Chunks
from fastbatch._core.lists import rank_of, read_sequences
from fastbatch.table import arrow
from fastbatch.table.columns import (
    Column,
    Fetched,
    ObjectColumn,
    Reordered,
    Windows,
    compact,
    has_choices,
    is_buffers,
    locate_rows,
)

# Arrow has no bfloat16 and packs bools into bits, so these are stored as their bytes.
_STORED_AS = {"bool": "uint8", "bfloat16": "uint16"}
_UNSTORABLE = (pa.ArrowException, OverflowError, TypeError, ValueError)


@dataclass(frozen=True)
class Form:
    """What a column's rows are: "plain" Python values, or an "array" or "tensor" of one dtype and rank."""

    type: pa.DataType
    kind: str = "plain"
    dtype: str | None = None
    rank: int | None = None

    def __str__(self) -> str:
        return str(self.type) if self.kind == "plain" else f"a {self.dtype} {self.kind} with {self.rank} axes"

    def joined(self, other: "Form", where: str) -> "Form":
        """The form that holds both: integers widen, also to floats, and nulls take any type."""
        if other == self:
            return self
        if self.kind == other.kind == "plain":
            try:
                schemas = [pa.schema({"": form.type}) for form in (self, other)]
                both = pa.unify_schemas(schemas, promote_options="permissive")
            except pa.ArrowException:
                pass
            else:
                # Arrow would also turn text into bytes.
                if len({"binary" in str(form.type) for form in (self, other) if "null" not in str(form.type)}) < 2:
                    return replace(self, type=both.field(0).type)
        raise ValueError(f"{where} holds {other}, and earlier rows hold {self}. Give the column one type.")


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a column."""

    array: pa.Array
    form: Form


def _lists(flat: Array, lengths: Int64s) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), pa.array(flat))


def _from_cells(cells: Cells, flat: Array) -> pa.Array:
    return pa.array(flat) if cells.scalar else _lists(flat, cells.lengths())


def portion(column: Column, indices: Int64s, fetched: Fetched | None = None) -> Any:
    """Those rows in the cheapest form that keeps their type. `encode` takes it."""
    if is_buffers(column):
        cells = column.cells(indices, "", indices, {})
        assert isinstance(cells, Cells)
        return _from_cells(cells, cells.flat(cells.dtype))
    if isinstance(column, Reordered) and not isinstance(column, Windows):
        return portion(column.column, column.row_map[indices], fetched)
    if isinstance(column, arrow.ArrowColumn) and not isinstance(column.array.type, pa.FixedShapeTensorType):
        if len(indices) and (np.diff(indices) == 1).all():
            return column.array.slice(indices[0], len(indices)).combine_chunks()
        return pa.array(column.values(indices, {}), column.array.type)
    if isinstance(column, ObjectColumn) and hasattr(column.items, "ndim"):
        return column.items[indices]
    return column.values(indices, {} if fetched is None else fetched)


def formatted(column: Column, indices: Int64s) -> Piece | None:
    """Lists of numbers as the dataset's format gives them, without making each row's array. None for others."""
    if not isinstance(column, arrow.DatasetColumn) or column.stored is None:
        return None
    if not is_buffers(column.stored) or not len(indices):
        return None
    cells, (first,) = column.stored.cells(indices, "", indices, {}), column.values(indices[:1], {})
    if not isinstance(cells, Cells) or not _is_array(first) or as_array(first).ndim != (not cells.scalar):
        return None
    flat = cells.flat(cells.dtype).astype(as_array(first).dtype)
    shapes = np.zeros((len(indices), 0)) if cells.scalar else cells.lengths()[:, None]
    return _arrays(flat, shapes, is_tensor(first))


def encode(values: Any, name: str, first_row: int) -> Piece:
    rows = range(first_row, first_row + len(values))
    if isinstance(values, (pa.Array, pa.ChunkedArray)):
        return _plain(values)
    if isinstance(values, np.ma.MaskedArray):
        raise ValueError(f"column {name!r} is a masked array, whose mask would be lost. Return its filled().")
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "Mm":
        return _plain(pa.array(values))
    if _is_array(values) and rank_of([values]) > 0:
        whole = as_array(values)
        if whole.ndim > 1 or whole.dtype == BFLOAT16:
            return _arrays(whole.ravel(), np.tile(whole.shape[1:], (len(whole), 1)), is_tensor(values))
        return _plain(pa.array(whole.astype(whole.dtype.newbyteorder("="), copy=False)))
    values = values.tolist() if isinstance(values, np.ndarray) else list(values)
    kinds = set(map(type, values))
    if any(_is_array(next(v for v in values if type(v) is kind)) for kind in kinds):
        return _listed_arrays(values, name, rows)
    if kinds == {list} and (ids := _token_lists(values, name, rows)) is not None:
        return _plain(ids)
    try:
        array = pa.array(values)
    except _UNSTORABLE as error:
        first_bad = bisect_left(range(len(values)), True, key=lambda last: _is_unstorable(values[: last + 1]))
        raise ValueError(
            f"column {name!r}, row {rows[first_bad]} cannot be stored ({error}). "
            "Use numbers, text, bytes, arrays, tensors, or lists of one type."
        ) from None
    if "binary" in str(array.type) or "date" in str(array.type):  # Arrow would make bytes of text, and cut off times.
        for row, value, stored in zip(rows, values, array.to_pylist(), strict=True):
            if (list(value) if isinstance(value, tuple) else value) != stored:
                raise ValueError(
                    f"column {name!r}, row {row} would be changed to {array.type}. Give the column one type."
                )
    return _plain(array)


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def _token_lists(values: list[object], name: str, rows: range) -> pa.Array | None:
    """Lists of integers, read far faster than by Arrow's inference, in 32 bits where they fit."""
    try:
        cells = read_sequences(values, name, rows)
    except ValueError:
        return None
    if cells.dtype != np.int64 or not cells.longest:
        return None
    return _from_cells(cells, compact(cells.flat()))


def _is_unstorable(values: list[object]) -> bool:
    try:
        pa.array(values)
    except _UNSTORABLE:
        return True
    return False


def _widened(kind: pa.DataType) -> pa.DataType:
    """With 64-bit offsets, so that pieces can be joined whatever their size."""
    if pa.types.is_dictionary(kind):
        return _widened(kind.value_type)
    if arrow.is_list(kind):
        return pa.large_list(_widened(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _widened(field.type)) for field in kind])
    if kind in (pa.string(), pa.string_view()):
        return pa.large_string()
    return pa.large_binary() if kind in (pa.binary(), pa.binary_view()) else kind


def _plain(array: pa.Array | pa.ChunkedArray) -> Piece:
    if (wide := _widened(array.type)) != array.type:
        array = array.cast(wide)
    return Piece(array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array, Form(array.type))


def _listed_arrays(values: list[Any], name: str, rows: range) -> Piece:
    first = next(value for value in values if _is_array(value))
    for row, value in zip(rows, values, strict=True):
        alike = _is_array(value) and (value.dtype, value.ndim) == (first.dtype, first.ndim)
        if not alike or isinstance(value, np.ma.MaskedArray) or not is_supported(as_array(value).dtype):
            kind = f"{value.dtype} with {value.ndim} axes" if _is_array(value) else type(value).__name__
            raise ValueError(
                f"column {name!r}, row {row} holds {kind}. "
                "Give every row an array or tensor of real numbers, all with one dtype and as many axes."
            )
    arrays = [as_array(value) for value in values]
    flat = np.concatenate([array.ravel() for array in arrays])
    return _arrays(flat, np.array([array.shape for array in arrays]), is_tensor(first))


def _arrays(flat: Array, shapes: Array, tensors: bool) -> Piece:
    dtype, shapes = "bfloat16" if flat.dtype == BFLOAT16 else flat.dtype.name, shapes.astype(np.int64)
    flat = flat.view(_STORED_AS[dtype]) if dtype in _STORED_AS else flat.astype(dtype, copy=False)
    parts = _lists(flat, shapes.prod(axis=1)), _lists(shapes.ravel(), np.full(len(shapes), shapes.shape[1]))
    array = pa.StructArray.from_arrays(parts, ["data", "shape"])
    return Piece(array, Form(array.type, "tensor" if tensors else "array", dtype, shapes.shape[1]))


class ArrayColumn(Column):
    """Stored arrays or tensors. Rows are copies, since the mapped file cannot be written to."""

    def __init__(self, array: pa.ChunkedArray, form: Form, name: str) -> None:
        self.size, self._form = len(array), form
        dtype = BFLOAT16 if form.dtype == "bfloat16" else np.dtype(form.dtype)
        self._parts: list[tuple[Array, Array]] = []
        self._shapes: list[Int64s] = []
        for chunk in array.chunks:
            data, sizes = arrow.buffers_of(chunk.field("data")), arrow.buffers_of(chunk.field("shape"))
            if not data or not sizes or data[1] is None or data[0].dtype != _STORED_AS.get(str(form.dtype), dtype):
                raise ValueError(f"column {name!r} does not hold {form}")
            shapes = sizes[0].reshape(len(chunk), form.rank or 0).astype(np.int64, copy=False)
            odd = np.flatnonzero((shapes.prod(axis=1) != np.diff(data[1])) | (shapes < 0).any(axis=1))
            if len(odd):
                raise ValueError(f"column {name!r}, row {sum(map(len, self._shapes)) + odd[0]} does not fill its shape")
            self._parts.append((data[0].view(dtype), data[1]))
            self._shapes.append(shapes)
        self._starts = np.cumsum([0, *map(len, self._shapes)])
        self.chunks = Chunks(self._parts) if form.rank == 1 else None

    def _views(self, indices: Int64s) -> list[Array]:
        views = []
        for part, row in locate_rows(self._starts, indices):
            values, offsets = self._parts[part]
            views.append(values[offsets[row] : offsets[row + 1]].reshape(self._shapes[part][row]))
        return views

    def values(self, indices: Int64s, fetched: Fetched) -> list[Any]:
        arrays = [view.copy() for view in self._views(indices)]
        if self._form.kind == "array":
            return arrays
        import torch

        if self._form.dtype == "bfloat16":
            return [torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16) for array in arrays]
        return [torch.from_numpy(array) for array in arrays]

    def cells(self, indices: Int64s, name: str, rows: Int64s, fetched: Fetched) -> Cells | list[Any]:
        return self._views(indices) if (self._form.rank or 0) > 1 else super().cells(indices, name, rows, fetched)

    def lengths(self, name: str, indices: Int64s | slice) -> Int64s | None:
        if not self._shapes or not self._form.rank or (self._form.rank > 1 and has_choices(name)):
            return None
        return np.concatenate([shapes[:, 0] for shapes in self._shapes])[indices]


def decode(array: pa.ChunkedArray, form: Form, name: str) -> Column:
    """A column over arrays from a file, once it is sure that no offset leads outside them."""
    first_row = 0
    for chunk in array.chunks:
        chunk.validate()
        _check_offsets(chunk, f"column {name!r}", first_row)
        first_row += len(chunk)
    return arrow.arrow_column(array) if form.kind == "plain" else ArrayColumn(array, form, name)


def _check_offsets(array: pa.Array, what: str, first_row: int) -> None:
    # Arrow's own full check would also read every byte of text.
    if not len(array) or arrow.is_number(array.type):
        return
    if pa.types.is_large_list(array.type):
        check_offsets(arrow.offsets_of(array), len(array.values), what, first_row)
        _check_offsets(array.values, f"the values of {what}", 0)
    elif array.type in (pa.large_string(), pa.large_binary()):
        check_offsets(arrow.offsets_of(array), getattr(array.buffers()[2], "size", 0), what, first_row)
    elif pa.types.is_struct(array.type):
        for field in range(array.type.num_fields):
            _check_offsets(array.field(field), what, first_row)
    else:
        array.validate(full=True)
