"""Digests of functions, values and columns that are the same in every process, and change when their meaning does."""

import copyreg
import dis
import functools
import hashlib
import importlib.metadata
import importlib.util
import inspect
import io
import json
import os
import random
import re
import site
import sys
import sysconfig
import threading
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastbatch._core.buffers import as_array, is_tensor
from fastbatch.store.encoding import portion
from fastbatch.table import arrow
from fastbatch.table.columns import Column, Reordered, blocks

_SIMPLE = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis)})
_SITES = site.getusersitepackages(), *site.getsitepackages()
INSTALLED = *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), *_SITES
# What these hold differs from run to run, and is documented as unseen.
_AMBIENT = (os.environ, random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
# These find code by a computed name, or read the truncation and padding that a tokenizer's last call has left.
_BEYOND_SIGHT = frozenset({"import_module", "__import__", "globals", "backend_tokenizer"})
_MAX_DEPTH = 100
_ARROW_ROWS, _OBJECT_ROWS = 4096, 64
# A longer list is a vocabulary.
_MOST_TEXTS = 256
_LOCKS = type(threading.Lock()), type(threading.RLock())
_DEFINED_IN_PYTHON = 1 << 9  # Py_TPFLAGS_HEAPTYPE


def digest_of(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(len(part).to_bytes(8, "little") + part for part in parts)).digest()


class Fingerprint:
    """Walks from a value to all that it refers to: the user's own code by its bytecode, installed code by version.

    `unseen` collects the types whose state could not be read, `texts` the single texts and paths that it met, and
    `logs` the names of files that are open for writing.
    """

    def __init__(self) -> None:
        self.unseen: set[str] = set()
        self.texts: set[str] = set()
        self.logs: set[str] = set()
        # Objects are held, so that no id is used twice.
        self._known: dict[int, tuple[object, bytes]] = {}
        self._depth = 0

    def __call__(self, value: Any) -> bytes:
        kind = type(value)
        if kind is str or isinstance(value, PurePath):
            self.texts.add(str(value))
        elif kind in (list, tuple) and len(value) <= _MOST_TEXTS:
            self.texts.update(item for item in value if type(item) is str)
        if kind in _SIMPLE or (kind in (list, tuple) and _SIMPLE.issuperset(map(type, value))):
            return hashlib.sha256(value if kind is bytes else ascii(value).encode()).digest() + kind.__name__.encode()
        if id(value) not in self._known:
            self._known[id(value)] = value, b"cycle"
            self._depth += 1
            parts = self._parts(value) if self._depth < _MAX_DEPTH else self._unseen(value)
            self._known[id(value)] = value, digest_of(kind.__qualname__.encode(), *map(self, parts))
            self._depth -= 1
        return self._known[id(value)][1]

    def _unseen(self, value: object) -> list[object]:
        self.unseen.add(type(value).__name__)
        return []

    def _parts(self, value: Any) -> Iterable[object]:
        kind, torch = type(value), sys.modules.get("torch")
        if kind in (list, tuple):
            return list(value)
        if kind in (dict, types.MappingProxyType):
            return list(value), list(value.values())
        if kind in (set, frozenset):
            return sorted(map(self, value))
        if any(value is ambient for ambient in _AMBIENT):
            return []
        if isinstance(value, (np.ndarray, np.generic)) or is_tensor(value):
            return _array_parts(value)
        if kind is types.CodeType:
            self.unseen |= _BEYOND_SIGHT.intersection(value.co_names)
        if isinstance(value, (types.CodeType, types.FunctionType, types.MethodType, types.ModuleType, type)):
            return _code_parts(value)
        if isinstance(value, property):
            return value.fget, value.fset
        if hasattr(kind, "cache_clear") or isinstance(value, (staticmethod, classmethod)):
            return [getattr(value, "__wrapped__", None)]
        if torch is not None and isinstance(value, torch.device):
            return [value.type]  # Ranks differ only in the index.
        if torch is not None and isinstance(value, torch.nn.Module):
            return kind, vars(value)  # Some layers refuse to be pickled.
        if hasattr(kind, "backend_tokenizer"):
            # Each call leaves its own truncation and padding in the backend.
            backend = json.loads(value.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
            settings = {name: part for name, part in vars(value).items() if type(part) in _SIMPLE or type(part) is list}
            return kind, json.dumps(backend, sort_keys=True), settings, value.special_tokens_map, value.chat_template
        try:
            state = copyreg.dispatch_table[kind](value) if kind in copyreg.dispatch_table else value.__reduce_ex__(4)
        except Exception:  # Files, locks and the like refuse in many ways.
            if is_log := isinstance(value, io.IOBase) and not value.closed and not value.readable():
                self.logs.add(str(getattr(value, "name", "")))
            return kind, *([] if is_log or kind in _LOCKS else self._unseen(value))
        if isinstance(state, str):
            return kind, state
        return kind, *(list(part) if isinstance(part, Iterator) else part for part in state)


def _array_parts(value: Any) -> Iterable[object]:
    dtype, mask = str(value.dtype), getattr(value, "mask", None)
    if is_tensor(value):
        if value.is_meta:
            return dtype, tuple(value.shape)
        value = value.dequantize() if value.is_quantized else value.to_dense()
        value = value.float() if "float8" in dtype else value
    array = as_array(value)
    data = array.tolist() if array.dtype.hasobject else hashlib.sha256(array.ravel().view(np.uint8).data).digest()
    return dtype, array.shape, data, mask


@functools.cache
def _package_version(name: str) -> str:
    try:
        return str(getattr(sys.modules.get(name), "__version__", None) or importlib.metadata.version(name))
    except importlib.metadata.PackageNotFoundError:
        return ""


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """The packages that pip put there. A project's own .egg-info, or an editable install, lists none."""
    records = (package.read_text("RECORD") or "" for package in importlib.metadata.distributions(path=[folder]))
    return frozenset(re.split("[/.,]", line)[0] for record in records for line in record.splitlines())


def _is_installed(path: str, module_name: str) -> bool:
    """Also in a folder that a .pth file or PYTHONPATH names."""
    folders = (os.path.abspath(folder) for folder in sys.path if isinstance(folder, str))
    top = module_name.partition(".")[0]
    return path.startswith(INSTALLED) or any(
        path.startswith(os.path.join(folder, top)) and top in _installed_in(folder) for folder in folders
    )


def _installed_version(module_name: str | None) -> str | None:
    """None for the user's own code."""
    module = sys.modules.get(module_name or "")
    path = getattr(module, "__file__", None)
    if (
        module is None
        or module_name in ("__main__", "__mp_main__")
        or (path and not _is_installed(path, module.__name__))
    ):
        return None
    if not path and module.__name__.partition(".")[0] not in sys.stdlib_module_names and hasattr(module, "__path__"):
        return None
    return _package_version(module.__name__.partition(".")[0])


def _names_in(code: types.CodeType) -> list[str]:
    inner = [name for part in code.co_consts if isinstance(part, types.CodeType) for name in _names_in(part)]
    return [*code.co_names, *inner]


def _installed_file(top: str) -> str | None:
    """Finds the file of an installed package without importing it."""
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
    return spec.origin if spec and spec.origin and _is_installed(spec.origin, top) else None


def _imported(code: types.CodeType, names: dict[str, Any]) -> Iterator[object]:
    """Gives what the import statements in a function's body bind. An installed package counts by its file's time."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname != "IMPORT_NAME":
            continue
        with suppress(ImportError, AttributeError):  # The function meets these too, if it gets that far.
            if not level.argval and (file := _installed_file(step.argval.partition(".")[0])):
                yield os.stat(file).st_mtime_ns
            else:
                module = __import__(step.argval, names, None, members.argval, level.argval)
                yield from [getattr(module, name) for name in members.argval] if members.argval else [module]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _imported(inner, names)


def _captured(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # Not assigned yet.
            yield None


def _code_parts(value: Any) -> Iterable[object]:
    if isinstance(value, types.CodeType):
        layout = value.co_argcount, value.co_kwonlyargcount, value.co_varnames, getattr(value, "co_exceptiontable", b"")
        return value.co_code, value.co_consts, value.co_names, layout
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.ModuleType):
        if (version := _installed_version(value.__name__)) is not None:
            return value.__name__, version
        return [{name: part for name, part in vars(value).items() if not name.startswith("__")}]
    if isinstance(value, type):
        # A class made by exec or make_dataclass claims a module of the standard library.
        made = value.__module__ in ("builtins", "types") and value.__flags__ & _DEFINED_IN_PYTHON
        if not made and (version := _installed_version(value.__module__)) is not None:
            return value.__module__, value.__qualname__, version
        members, hidden = vars(value).items(), ("__", "_abc_")
        methods = {name: part for name, part in members if inspect.isfunction(part) or not name.startswith(hidden)}
        return value.__qualname__, value.__bases__, methods
    # A decorator's wrapper claims the module of what it wraps; its globals tell where it really lives.
    home = value.__globals__.get("__name__")
    if (version := _installed_version(home)) is not None:
        return home, value.__code__.co_name, version, list(_captured(value))
    used = {name: value.__globals__[name] for name in _names_in(value.__code__) if name in value.__globals__}
    own = value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), list(_captured(value))
    return *own, used, *_imported(value.__code__, value.__globals__)


def column_digest(column: Column, unseen: set[str]) -> bytes:
    """Digests a column's contents, whatever chunks they lie in. Adds the types that it cannot read to `unseen`."""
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
