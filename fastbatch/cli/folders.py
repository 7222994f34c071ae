"""Which files of a folder are its rows."""

import re
import sys
from pathlib import Path

from fastbatch.cli.text_files import JSON, suffix_of
from fastbatch.store.folders import MANIFEST

PARQUET, ARROW = (".parquet", ".pq"), (".arrow", ".feather")
# A folder may also hold notes and settings. The first of these kinds that it has is its data.
_KINDS = PARQUET, ARROW, JSON[:2], (".csv", ".tsv"), JSON[2:], (".npy",), (".txt",)
_TRAIN, _HELD_OUT = (
    re.compile(rf"(?i)(?<![a-z])({names})(?![a-z])") for names in ("train", "test|validation|valid|val|dev|eval")
)


def is_parquet(path: Path) -> bool:
    """pandas' manual names a file that is compressed inside `data.parquet.gzip`."""
    return any(suffix.lower() in PARQUET for suffix in path.suffixes[-2:]) and path.suffix != ".crc"


def is_saved_table(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def files_in(folder: Path) -> list[Path]:
    if (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file():
        return _saved_by_datasets(folder)
    found = {path.relative_to(folder): path for path in sorted(folder.rglob("*")) if path.is_file()}
    found = {own: path for own, path in found.items() if not any(part[0] in "._" for part in own.parts)}
    kinds = [[own for own in found if (PARQUET[0] if is_parquet(own) else suffix_of(own)) in kind] for kind in _KINDS]
    if not (chosen := next(filter(None, kinds), [])):
        raise ValueError(
            f"{folder} holds no data file. Give a folder of Parquet, JSON Lines or CSV, or a saved dataset."
        )
    training = [own for own in chosen if _TRAIN.search(str(own))]
    if training and any(_HELD_OUT.search(str(own)) for own in chosen):
        chosen = training
    if others := [str(own) for kind in kinds for own in kind if own not in chosen]:
        _tell(f"reading {len(chosen):,} files of {folder}, and not {len(others):,} others, such as {others[0]}")
    return [found[own] for own in chosen]


def _saved_by_datasets(folder: Path) -> list[Path]:
    """The folder may also hold the caches of later maps, which are not its rows."""
    import datasets

    saved = datasets.load_from_disk(folder, keep_in_memory=False)
    if isinstance(saved, datasets.DatasetDict):
        if "train" not in saved and len(saved) != 1:
            raise ValueError(f"{folder} has the splits {list(saved)}. Give the folder of one, inside it.")
        name = "train" if "train" in saved else next(iter(saved))
        _tell(f"reading the split {name!r} of {folder}")
        saved = saved[name]
    return [Path(file["filename"]) for file in saved.cache_files]


def _tell(line: str) -> None:
    print(f"fastbatch: {line}.", file=sys.stderr)
