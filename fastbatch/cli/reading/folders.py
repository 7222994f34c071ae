"""Which files of a folder are its rows."""

import re
from collections import Counter
from pathlib import Path

from fastbatch.cli.printing import tell
from fastbatch.cli.reading.lines import suffix_of
from fastbatch.cli.reading.sentences import CONLL
from fastbatch.store.folders import MANIFEST

PARQUET, ARROW = (".parquet", ".pq"), (".arrow", ".feather")
JSON = ".jsonl", ".ndjson", ".json"
# A folder may also hold notes and settings. The kind that takes the most bytes is its data.
_KINDS = PARQUET, ARROW, JSON[:2], JSON[2:], (".csv", ".tsv"), CONLL, (".npy",), (".txt",)
_SPLIT = re.compile(r"(?i)(?<![a-z])(train(?:ing)?|test|validation|valid|val|dev|eval)(?![a-z])")
_NO_DATA = re.compile(r"[._].*|cache-\w+\.arrow|(dataset_infos?|dataset_dict|state)\.json")


def files_in(folder: Path) -> list[Path]:
    """A table from `fb.save` counts as one file."""
    if (folder / MANIFEST).is_file():
        return [folder]
    if (folder / "dataset_dict.json").is_file() or ((folder / "state.json").is_file() and any(folder.glob("*.arrow"))):
        return _saved_by_datasets(folder)
    names = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    readable = [name for name in names if _kind_of(name) and not any(map(_NO_DATA.fullmatch, name.parts))]
    if not readable:
        raise ValueError(
            f"{folder} holds no data file. Give a folder of Parquet, JSON Lines or CSV, or a saved dataset."
        )
    splits = {name: _is_for_training(name) for name in readable}
    chosen = next(filter(None, ([name for name in readable if splits[name] is kind] for kind in (True, None, False))))
    sizes: Counter[object] = Counter()
    for name in chosen:
        sizes[_kind_of(name)] += (folder / name).stat().st_size
    chosen = [name for name in chosen if _kind_of(name) == max(sizes, key=sizes.__getitem__)]
    if others := sorted({*readable} - {*chosen}):
        tell(f"reading {len(chosen):,} files of {folder}, and not {len(others):,} others, such as {others[0]}.")
    return [folder / name for name in chosen]


def _kind_of(name: Path) -> tuple[str, ...] | None:
    return next((kind for kind in _KINDS if suffix_of(name) in kind), None)


def _is_for_training(name: Path) -> bool | None:
    """By the last split that its path names, if any."""
    named = _SPLIT.findall(str(name))
    return named[-1].lower().startswith("train") if named else None


def _saved_by_datasets(folder: Path) -> list[Path]:
    """The folder may also hold the caches of later maps, which are not its rows."""
    import datasets

    saved = datasets.load_from_disk(folder, keep_in_memory=False)
    if isinstance(saved, datasets.DatasetDict):
        if "train" not in saved and len(saved) != 1:
            raise ValueError(f"{folder} has the splits {list(saved)}. Give the folder of one, inside it.")
        name = "train" if "train" in saved else next(iter(saved))
        tell(f"reading the split {name!r} of {folder}.")
        saved = saved[name]
    return [Path(file["filename"]) for file in saved.cache_files]
