"""Pickling what is mapped from a file as its path, and finding out if another file has taken its place."""

import mmap
import os
import zlib
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any, NoReturn

import numpy as np

from fastbatch._core.arguments import Array, DType

_COMPARED_BYTES = 4096


class Lost:
    """Stands for what a new worker could not open. Raising while it is still being sent would hang its parent."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def fail(self, *_: object, **__: object) -> NoReturn:
        raise self.error

    __getattr__ = __len__ = __getitem__ = __iter__ = fail


def reduced(make: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
    """What `__reduce__` gives. For a worker that is being started, a failure waits until the object is used."""
    return (make, arguments) if get_spawning_popen() is None else (_made_or_lost, (make, arguments))


def _made_or_lost(make: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
    try:
        return make(*arguments)
    except (OSError, ValueError) as error:
        return Lost(error)


def file_number(path: str | os.PathLike[str]) -> int | None:
    """No other file gets it while this one is mapped."""
    return os.stat(path).st_ino if os.path.exists(path) else None


def replaced(path: object) -> ValueError:
    return ValueError(f"{path} was replaced or removed after a table was opened over it. Open the table again.")


class _MappedAgain:
    def __init__(self, path: str, offset: int, array: Array) -> None:
        self._path, self._offset, self._array, self._number = path, offset, array, file_number(path)

    def __reduce__(self) -> Any:
        # A stored pickle may be opened beside a copy of the file.
        number = None if get_spawning_popen() is None else self._number
        layout = self._offset, self._array.dtype, self._array.shape
        return reduced(_mapped, (self._path, *layout, number, _sampled(self._array)))


def _mapped(path: str, offset: int, dtype: DType, shape: tuple[int, ...], number: int | None, sample: int) -> Array:
    try:
        array = np.memmap(path, dtype, "r", offset, shape)
    except (OSError, ValueError) as error:
        raise replaced(path) from error
    if number not in (None, file_number(path)) or _sampled(array) != sample:
        raise replaced(path)
    return array


def _sampled(array: Array) -> int:
    flat = array.reshape(-1).view(np.uint8)
    middle = len(flat) // 2
    parts = flat[:_COMPARED_BYTES], flat[middle : middle + _COMPARED_BYTES], flat[-_COMPARED_BYTES:]
    return zlib.crc32(np.concatenate(parts).data)


def by_path(array: Any) -> Any:
    """What to pickle for an array: numpy itself would copy all of a mapped file into each worker."""
    root = array
    while isinstance(getattr(root, "base", None), np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename):
        return array
    if root.mode == "c" or not array.flags.c_contiguous or not array.size:
        return array
    return _MappedAgain(root.filename, root.offset + array.ctypes.data - root.ctypes.data, array)
