"""The files that a function reads, so that its results are not used once one of them has changed."""

import ctypes
import fnmatch
import json
import os
import re
import stat
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import source_from_cache
from itertools import filterfalse, product, starmap
from pathlib import Path
from typing import Any

from fastbatch.store.fingerprint import INSTALLED

# A file's size and times. None if it is not there.
Stamp = list[int] | None
_END_OF_A_FILE_NAME, _LONGEST_NAME, _LONGEST_END = re.compile(rf"(\.\w+|[/\{os.sep}]\S+)$"), 1024, 48
_WRITES = os.O_WRONLY | os.O_CREAT
_NO_DATA = *INSTALLED, "/proc/", "/sys/", "/dev/"
_WATCHING: list["FileStamps"] = []


class FileStamps:
    """Each file as it was before it was first read. Python reports what it opens. Compiled code does not, so a file
    also counts if an input or the function names it. A file that the function writes is its log, and does not count.

    Nor does Python report a test for a file, so one that may come counts too: by its name if the function has that,
    and else by a pattern such as `captions/*.txt`, whose stamp is of the names that match.
    """

    def __init__(self, path: Path, named: Sequence[str]) -> None:
        """They are kept at `path`, with those that an interrupted run left there."""
        self.path, self.stamps = path, stamps_at(path)
        self._unsaved: dict[str, Stamp] = {}
        self._written: set[str] = set()
        self._folders = ["", *filter(os.path.isdir, named)]
        # A function often makes a file's name of a folder, a row's id and an ending.
        self._by_stem: dict[str, list[str]] = {}
        for folder in filter(lambda folder: folder and os.access(folder, os.R_OK), self._folders):
            for name in os.listdir(folder):
                self._by_stem.setdefault(name.partition(".")[0], []).append(os.path.join(folder, name))
        self._endings = {text for text in named if re.fullmatch(r"\.\w+", text)}
        names = (f"*{name}" if name in self._endings else name for name in filter(_is_file_name, named))
        for path_named in filterfalse(os.path.isdir, starmap(os.path.join, product(self._folders, names))):
            self._add(path_named)

    @property
    def has_any(self) -> bool:
        return any(map(os.path.isfile, self._unsaved))

    def add_inputs(self, batch: Mapping[str, list[object]]) -> None:
        for column in batch.values():
            self._add_named(column)
            stems = (str(value) for value in column if isinstance(value, (str, int))) if self._by_stem else ()
            self._add_found(path for stem in stems for path in self._by_stem.get(stem, ()))

    def _add_named(self, values: Iterable[object]) -> None:
        """The files that are named anywhere in them, by themselves or inside a folder that the function names."""
        for value in values:
            if isinstance(value, (str, os.PathLike)):
                if _is_file_name(name := os.fsdecode(value)):
                    self._add_found(os.path.join(folder, name) for folder in self._folders)
            elif isinstance(value, Mapping):
                self._add_named(value.values())
            elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
                self._add_named(value)

    def _add_found(self, paths: Iterable[str]) -> None:
        for path in filter(os.path.isfile, paths):
            self._add(path)
            for ending in {os.path.splitext(path)[1], *self._endings} - {""}:
                self._add(os.path.join(os.path.dirname(path), f"*{ending}"))

    @contextmanager
    def watching(self) -> Iterator[None]:
        _listen()
        _WATCHING.append(self)
        try:
            yield
        finally:
            _WATCHING.remove(self)

    def save(self) -> None:
        unsaved, self._unsaved = self._unsaved, {}
        read = {name: stamp for name, stamp in unsaved.items() if os.path.abspath(name) not in self._written}
        self.stamps |= read
        with self.path.open("a", encoding="ascii") as file:
            file.write(f"\n{json.dumps(read)}" if read else "")

    def note_opened(self, name: str, flags: int) -> None:
        if flags & _WRITES:
            self._written.add(os.path.abspath(name))
        elif not os.path.abspath(name).startswith(_NO_DATA) and not os.path.isdir(name):
            with suppress(ValueError):
                name = source_from_cache(name)
            self._add(name)

    def note_listed(self, name: str) -> None:
        """Importing lists the folders of modules, which are no data."""
        folder = os.path.abspath(name)
        is_of_modules = folder in map(os.path.abspath, sys.path) or os.path.exists(os.path.join(folder, "__init__.py"))
        if not is_of_modules and not folder.startswith(_NO_DATA):
            self._add(name)

    def _add(self, name: str) -> None:
        if name not in self.stamps and name not in self._unsaved:
            self._unsaved[name] = _stamp_of(name)


def _is_file_name(name: str) -> bool:
    return len(name) < _LONGEST_NAME and bool(_END_OF_A_FILE_NAME.search(name[-_LONGEST_END:]))


def stamps_at(path: Path) -> dict[str, Stamp]:
    stamps: dict[str, Stamp] = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):  # A crash cut it short, before its rows were kept.
            stamps |= json.loads(line)
    return stamps


def are_unchanged(stamps: Mapping[str, Stamp]) -> bool:
    return all(_stamp_of(name) == stamp for name, stamp in stamps.items())


def _stamp_of(name: str) -> Stamp:
    """The time of change too, since copying can keep the time of modification."""
    with suppress(OSError, ValueError):
        if os.path.basename(name).startswith("*."):
            matches = fnmatch.filter(os.listdir(os.path.dirname(name) or "."), os.path.basename(name))
            return [zlib.crc32(ascii(sorted(matches)).encode())]
        status = os.stat(name)
        if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            return [status.st_size, status.st_mtime_ns, _time_of_change(name, status)]
    return None


def _time_of_change(name: str, status: os.stat_result) -> int:
    """Returns when the file last changed. On Windows, `st_ctime` says when it was created, so ask the system."""
    if sys.platform == "win32":
        system, basic_info = ctypes.windll.kernel32, (ctypes.c_int64 * 5)()
        # To read attributes only, shared with everyone, of a file or folder that exists.
        handle = ctypes.c_void_p(system.CreateFileW(name, 0x80, 7, None, 3, 0x02000000, None))
        system.GetFileInformationByHandleEx(handle, 0, basic_info, ctypes.sizeof(basic_info))
        system.CloseHandle(handle)
        return int(basic_info[3])
    return status.st_ctime_ns


@cache
def _listen() -> None:
    """Python has no way to take such a hook off again."""
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if (
        _WATCHING
        and event in ("open", "os.listdir", "os.scandir")
        and isinstance(arguments[0], (str, bytes, os.PathLike))
    ):
        for stamps in _WATCHING:
            if event == "open":
                stamps.note_opened(os.fsdecode(arguments[0]), arguments[2] or 0)
            else:
                stamps.note_listed(os.fsdecode(arguments[0]))
