"""Columns over Arrow arrays and `datasets.Dataset`, without copying them."""

import operator
import sys
from collections.abc import Iterator, Mapping
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from fastbatch._core.arguments import Array, Int64s
from fastbatch._core.cells import Cells
from fastbatch._core.lists import read_scalars, read_sequences
from fastbatch.table import upstream
from fastbatch.table.columns import BufferColumn, Column, Fetched, Reordered, has_choices, locate_rows
from fastbatch.table.media import MEDIA, WITH_GAPS
from fastbatch.table.reopening import file_number, replaced

if TYPE_CHECKING:
    from datasets import Dataset


def is_dataset(data: object) -> bool:
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(data, datasets.Dataset)


def has_transform(dataset: "Dataset") -> bool:
    """Whether rows may differ from what is stored. Plain numpy and torch formats change only the container."""
    overridden = type(dataset).__getitem__ is not sys.modules["datasets"].Dataset.__getitem__
    return overridden or dataset.format["type"] not in (None, "numpy", "torch") or bool(dataset.format["format_kwargs"])


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _view(array: pa.Array, dtype: DTypeLike, count: int) -> Array:
    """The values of a number array, or the offsets of a list or text array."""
    return np.frombuffer(array.buffers()[1], dtype, count, array.offset * np.dtype(dtype).itemsize)


def numbers_of(array: pa.Array) -> Array:
    kind = "f" if pa.types.is_floating(array.type) else "i" if pa.types.is_signed_integer(array.type) else "u"
    dtype = f"{kind}{array.type.bit_width // 8}"
    return _view(array, dtype, len(array)) if len(array) else np.zeros(0, dtype)


def offsets_of(array: pa.Array) -> Array:
    if pa.types.is_fixed_size_list(array.type):
        return np.arange(array.offset, array.offset + len(array) + 1, dtype=np.int64) * int(array.type.list_size)
    wide = pa.types.is_large_list(array.type) or array.type in (pa.large_string(), pa.large_binary())
    return _view(array, np.int64 if wide else np.int32, len(array) + 1)


def buffers_of(array: pa.Array) -> tuple[Array, Array | None] | None:
    """The values and offsets of numbers or flat lists of numbers. None for other types, and if any is null."""
    if array.null_count:
        return None
    if is_number(array.type):
        return numbers_of(array), None
    if not is_list(array.type) or not is_number(array.type.value_type) or array.values.null_count:
        return None
    values = numbers_of(array.values)
    if pa.types.is_fixed_size_list(array.type):
        width = array.type.list_size
        return values[array.offset * width : (array.offset + len(array)) * width].reshape(len(array), width), None
    return values, offsets_of(array)


def _as_array(row: pa.ListScalar) -> object:
    """Nested lists of one shape, with the dtype that they get as Python's numbers but without making those."""
    if not row.is_valid:
        return None
    values, shape = row.values, [len(row)]
    while is_list(values.type) and len(values) and not values.null_count:
        lengths = np.diff(offsets_of(values))
        if lengths.min() < lengths.max():
            break
        values, shape = values.flatten(), [*shape, int(lengths[0])]
    if values.null_count or not is_number(values.type):
        return row.as_py()
    return numbers_of(values).astype("f4" if pa.types.is_floating(values.type) else "i8", copy=False).reshape(shape)


class ArrowColumn(Column):
    """Text, nested lists, structs, and anything with nulls."""

    def __init__(self, array: pa.ChunkedArray) -> None:
        self.array, self.size = array, len(array)
        self._arrays = [chunk for chunk in array.chunks if len(chunk)]
        self._starts = np.cumsum([0, *map(len, self._arrays)])

    def __reduce__(self) -> tuple[object, ...]:
        """Copies each chunk, since Arrow pickles the whole buffers of a slice."""
        return ArrowColumn, (pa.chunked_array([pa.concat_arrays([chunk]) for chunk in self._arrays], self.array.type),)

    def values(self, indices: Int64s, fetched: Fetched) -> list[object]:
        if isinstance(self.array.type, pa.FixedShapeTensorType):
            rows = (self._arrays[chunk].slice(row, 1) for chunk, row in locate_rows(self._starts, indices))
            return [None if row.null_count else row.to_numpy_ndarray()[0].copy() for row in rows]
        try:
            if len(indices) > 1 and (np.diff(indices) == 1).all():
                return list(self.array.slice(indices[0], len(indices)).to_pylist())
            # ChunkedArray.take would first join all the chunks.
            return [self._arrays[chunk][row].as_py() for chunk, row in locate_rows(self._starts, indices)]
        except UnicodeDecodeError as error:
            if len(indices) > 1:
                return [self.values(index, fetched)[0] for index in np.split(indices, len(indices))]
            raise ValueError(
                f"stored row {indices[0]} holds text that is not UTF-8. If the table was loaded, a file is damaged: "
                "load(path, verify=True) names it."
            ) from error

    def cells(self, indices: Int64s, name: str, rows: Int64s, fetched: Fetched) -> Cells | list[object]:
        kind = self.array.type
        if name in MEDIA and is_list(kind):
            return [_as_array(self._arrays[chunk][row]) for chunk, row in locate_rows(self._starts, indices)]
        values = self.values(indices, fetched)
        if name in WITH_GAPS:
            return values
        # A batch of only nulls would not show that they stand among numbers.
        if is_number(kind):
            return read_scalars(values, name, rows)
        if is_list(kind) and is_number(kind.value_type):
            return read_sequences(values, name, rows)
        return values

    def lengths(self, name: str, indices: Int64s | slice) -> Int64s | None:
        if not is_list(self.array.type) or (is_list(self.array.type.value_type) and has_choices(name)):
            return None
        if self.array.null_count and self.array.is_null().to_numpy()[indices].any():
            return None
        lengths = [np.diff(offsets_of(chunk)) for chunk in self._arrays]
        return np.concatenate([np.zeros(0, np.int64), *lengths])[indices]


def _without_views(array: pa.Array) -> pa.Array:
    """A list view's rows may overlap and lie in any order, and older releases of Arrow cannot cast it."""
    if not (pa.types.is_list_view(array.type) or pa.types.is_large_list_view(array.type)):
        return array
    offsets = np.append(0, array.value_lengths().fill_null(0).to_numpy().cumsum(dtype=np.int64))
    return pa.LargeListArray.from_arrays(offsets, _without_views(array.flatten()), mask=array.is_null())


def arrow_column(array: pa.Array | pa.ChunkedArray) -> Column:
    if isinstance(array, pa.Array):
        array = pa.chunked_array([array])
    if array.num_chunks and "list_view" in str(array.type).partition("<")[0]:
        array = pa.chunked_array([*map(_without_views, array.chunks)])
    buffers = [buffers_of(chunk) for chunk in array.chunks if len(chunk)]
    parts = [part for part in buffers if part is not None]
    return BufferColumn(parts) if parts and len(parts) == len(buffers) else ArrowColumn(array)


class DatasetColumn(Column):
    """A column whose values are what the dataset yields: decoded, formatted or transformed.

    `stored` has the same numbers in buffers, if there is such a column.
    """

    is_stored = False

    def __init__(self, dataset: "Dataset", name: str, stored: Column | None) -> None:
        self.dataset, self.name, self.stored, self.size = dataset, name, stored, len(dataset)
        self._reader: Dataset | None = None

    def values(self, indices: Int64s, fetched: Fetched) -> list[object]:
        if self._reader is None:
            whole = self.dataset.format["type"] == "custom"
            self._reader = self.dataset if whole else self.dataset.select_columns([self.name])
        key = id(self._reader), indices.tobytes()
        if key not in fetched:
            fetched[key] = self._reader[indices.tolist()] if len(indices) else {self.name: []}
        return list(fetched[key][self.name])

    def cells(self, indices: Int64s, name: str, rows: Int64s, fetched: Fetched) -> Cells | list[object]:
        return self.values(indices, fetched) if self.stored is None else self.stored.cells(indices, name, rows, fetched)

    def lengths(self, name: str, indices: Int64s | slice) -> Int64s | None:
        return None if self.stored is None else self.stored.lengths(name, indices)


class DatasetColumns(Mapping[str, Column]):
    """The columns that a dataset's rows have. Each is opened when it is first read."""

    def __init__(self, dataset: "Dataset") -> None:
        shown, self._dataset, self._row_map = dataset.format, dataset, dataset_row_map(dataset)
        if shown["type"] == "custom":
            names = list(dataset[0]) if len(dataset) else []
        else:
            names = [name for name in dataset.column_names if shown["output_all_columns"] or name in shown["columns"]]
        self._opened: dict[str, Column | None] = dict.fromkeys(names)

    def __getitem__(self, name: str) -> Column:
        if (column := self._opened[name]) is None:
            column = self._opened[name] = dataset_column(self._dataset, name, self._row_map)
        return column

    def __iter__(self) -> Iterator[str]:
        return iter(self._opened)

    def __len__(self) -> int:
        return len(self._opened)


def may_be_transformed(column: Column) -> bool:
    if isinstance(column, Reordered):
        return may_be_transformed(column.column)
    return has_transform(column.dataset) if isinstance(column, DatasetColumn) else not column.is_stored


def dataset_row_map(dataset: "Dataset") -> Int64s | None:
    if (numbers := upstream.row_numbers(dataset)) is None:
        return None
    chunks = [numbers_of(chunk) for chunk in numbers.chunks]
    row_map = chunks[0] if len(chunks) == 1 else np.concatenate([np.zeros(0, np.uint64), *chunks])
    return row_map.view(np.int64) if row_map.dtype == np.uint64 else row_map.astype(np.int64)


def is_plain(feature: object) -> bool:
    """Whether `datasets` yields a feature's values as Arrow has them, without decoding."""
    if isinstance(feature, dict):
        return all(map(is_plain, feature.values()))
    inner = getattr(feature, "feature", None)
    return type(feature).__name__ in ("Value", "ClassLabel") if inner is None else is_plain(inner)


class _View(Reordered):
    """Some rows of a dataset. Views of one dataset open its chunks once."""

    def __init__(self, array: pa.ChunkedArray, row_map: Int64s) -> None:
        first = [buffer and buffer.address for buffer in array.chunk(0).buffers()] if array.num_chunks else []
        known = _VIEWS.get(key := (len(array), array.num_chunks, *first))
        is_known = known is not None and known._array.equals(array)
        super().__init__(known.column if known is not None and is_known else arrow_column(array), row_map)
        self._array: pa.ChunkedArray = array
        _VIEWS.setdefault(key, self)


_VIEWS: WeakValueDictionary[tuple[object, ...], _View] = WeakValueDictionary()


def dataset_column(dataset: "Dataset", name: str, row_map: Int64s | None) -> Column:
    stored: Column | None = None
    if not has_transform(dataset) and is_plain(dataset.features[name]):
        array = dataset.data.column(name)
        stored = arrow_column(array) if row_map is None else _View(array, row_map)
    column = stored if stored is not None and dataset.format["type"] is None else DatasetColumn(dataset, name, stored)
    # A dataset that is backed by files pickles as their paths.
    column.origin = dataset_column, (_OfSameFiles(dataset), name, row_map)
    return column


class _OfSameFiles:
    """Pickles as the dataset. That would open its files again by their paths, whatever they now hold."""

    def __init__(self, dataset: "Dataset") -> None:
        self._dataset = dataset
        self._files = {file["filename"]: file_number(file["filename"]) for file in dataset.cache_files}

    def __reduce__(self) -> tuple[object, ...]:
        for path, number in self._files.items() if get_spawning_popen() is not None else ():
            if number is None or number != file_number(path):
                raise replaced(path)
        return operator.getitem, ((self._dataset,), 0)
