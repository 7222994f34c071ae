"""Tables on disk: a folder of column files, and a manifest whose replacement is the only step that shows."""

import glob
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from fastbatch._core.arguments import one_of
from fastbatch.store.column_files import (
    FILE_NAME,
    entry_in,
    new_file_in,
    open_column,
    pieces_of,
    sync,
    verify_column,
    write_column,
)
from fastbatch.store.encoding import Piece
from fastbatch.store.journal import Journal
from fastbatch.table.arrow import may_be_transformed
from fastbatch.table.columns import Column
from fastbatch.table.table import Table, columns_in

FORMAT, FORMAT_VERSION = "fastbatch-table", 1
MANIFEST = "manifest.json"
# The marker shows that a folder is ours even if its first save was killed.
_NEW_MANIFEST, _LOCK, _MARKER = ".manifest.new", ".lock", ".fastbatch"
_ENTRY_TYPES = {"name": str, "file": str, "bytes": int, "kind": str}

WriteColumns = Callable[[Path], list[dict[str, Any]]]


def save(table: Any, path: str | os.PathLike[str], *, compression: Literal["zstd", "lz4"] | None = None) -> None:
    """Writes a table of numbers, text, lists, arrays and tensors to a folder: wholly or not at all.

    It replaces a table that is there, but no other folder. Columns loaded from that folder keep
    their files. Compressed columns are read into memory by `load`, not mapped.
    """
    one_of("compression", compression, None, "zstd", "lz4")
    table = Table(table)
    publish(Path(path).resolve(), len(table), partial(_write_columns, columns_in(table), compression))


def _write_columns(columns: dict[str, Column], compression: str | None, folder: Path) -> list[dict[str, Any]]:
    pieces = {name: partial(_pieces_alone, name, column) for name, column in columns.items()}
    transformed = {name: column for name, column in columns.items() if may_be_transformed(column)}
    if len(transformed) > 1:
        # A transform runs once for all its columns, which then wait on the disk to be written one by one.
        journal = Journal(new_file_in(folder))
        for rows in pieces_of(transformed):
            journal.append(rows)
        pieces |= {name: partial(journal.pieces, name) for name in transformed}
    entries = []
    for name, column in columns.items():
        entry = entry_in(folder, column)
        if entry and compression in (None, entry.get("compression")):
            entries.append(entry | {"name": name})
        else:
            entries.append(write_column(folder, name, pieces[name], compression))
    return entries


def _pieces_alone(name: str, column: Column) -> Iterator[Piece]:
    return (pieces[name] for pieces in pieces_of({name: column}))


def load(path: str | os.PathLike[str], *, verify: bool = False) -> Table:
    """Opens a saved table by mapping its files, so that workers and ranks share its pages.

    With `verify`, it reads every file, and raises if one has changed since it was written.
    """
    folder = Path(path).resolve()
    while True:
        manifest = _read_manifest(folder)
        try:
            columns = {entry["name"]: open_column(folder, entry, manifest["rows"]) for entry in manifest["columns"]}
            for entry in tqdm(manifest["columns"], "Verifying", delay=1, leave=False) if verify else ():
                verify_column(folder, entry)
            return Table(columns)
        except (FileNotFoundError, ValueError):
            if _read_manifest(folder) == manifest:  # Otherwise a save has just replaced those files.
                raise


def publish(folder: Path, rows: int, write_columns: WriteColumns) -> None:
    if folder.exists():
        _refuse_foreign(folder)
        _replace_contents(folder, rows, write_columns)
        return
    # A first version is made beside its place and renamed, so that there is never a folder without a table.
    folder.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{folder.name[:100]}.partial-"
    _remove_abandoned(folder.parent, prefix)
    staging = folder.parent / f"{prefix}{uuid.uuid4().hex}"
    staging.mkdir()
    try:
        _replace_contents(staging, rows, write_columns)
        try:
            staging.rename(folder)
        except OSError:
            if not folder.exists():
                raise
            publish(folder, rows, write_columns)  # Another process was first.
        _sync_folder(folder.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """What killed saves left: column files, but no finished manifest and nobody holding the lock."""
    for staging in parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 32}"):
        with suppress(Timeout, OSError):
            if any(staging.glob("*.arrow")):
                with FileLock(staging / _LOCK, timeout=0):
                    abandoned = not (staging / MANIFEST).exists()
                if abandoned:
                    shutil.rmtree(staging)


def _refuse_foreign(folder: Path) -> None:
    try:
        is_blank = folder.is_dir() and (not os.listdir(folder) or (folder / _MARKER).exists())
        if (folder / MANIFEST).exists() or not is_blank:
            _read_manifest(folder)
    except (OSError, ValueError) as error:
        raise FileExistsError(f"{folder} exists and will not be replaced: {error} Choose another path.") from None


def _replace_contents(folder: Path, rows: int, write_columns: WriteColumns) -> None:
    (folder / _MARKER).touch()
    with FileLock(folder / _LOCK):
        try:
            manifest = {"format": FORMAT, "version": FORMAT_VERSION, "rows": rows, "columns": write_columns(folder)}
            with open(folder / _NEW_MANIFEST, "w", encoding="utf-8", errors="backslashreplace") as file:
                json.dump(manifest, file, ensure_ascii=False, indent=1)
                file.flush()
                sync(file.fileno())
            _sync_folder(folder)
            os.replace(folder / _NEW_MANIFEST, folder / MANIFEST)
            _sync_folder(folder)
        finally:
            _remove_unlisted(folder)


def _remove_unlisted(folder: Path) -> None:
    entries = _read_manifest(folder)["columns"] if (folder / MANIFEST).exists() else []
    for name in set(os.listdir(folder)) - {entry["file"] for entry in entries}:
        if name == _NEW_MANIFEST or FILE_NAME.fullmatch(name):
            with suppress(OSError):  # Windows keeps a mapped file; a later save removes it.
                (folder / name).unlink()


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"There is no saved table at {folder}: it has no {MANIFEST}.")
    try:
        manifest = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: it is not JSON ({error}).") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} is not the manifest of a fastbatch table.")
    if manifest.get("version") != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {manifest.get('version')!r}, and this fastbatch reads version "
            f"{FORMAT_VERSION}. If it is newer, upgrade fastbatch."
        )
    entries = manifest.get("columns")
    if not (
        isinstance(manifest.get("rows"), int)
        and isinstance(entries, list)
        and all(isinstance(e, dict) and all(isinstance(e.get(k), t) for k, t in _ENTRY_TYPES.items()) for e in entries)
        and all(entry["kind"] in ("plain", "array", "tensor") for entry in entries)
        and len({entry["name"] for entry in entries}) == len(entries)
    ):
        raise ValueError(f"{path} is damaged: its rows or columns are not as the format says.")
    return manifest
