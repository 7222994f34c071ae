"""DataLoaders for Trainer. They bypass accelerate's sharding, so that exactly one party deals the rows."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_utils import seed_worker

from fastbatch.collators.language import MaskedLMCollator
from fastbatch.mixing.mixture import Mixture
from fastbatch.table.table import Table, as_table


class Draw(list[int]):
    """The rows of one of Trainer's batches, the cuts between its micro-batches, and a key for its masks."""

    def __init__(self, parts: Iterable[list[int]] = (), key: int = 0) -> None:
        self.cuts, self.key = [0], key
        for part in parts:
            self.extend(part)
            self.cuts.append(len(self))


class MicroBatches(list[Any]):
    """Several batches where Trainer expects one."""


class _DrawnRows(torch.utils.data.Dataset[Any]):
    def __init__(self, data: Any) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int) -> Any:
        return self._data[index]

    def __getitems__(self, draw: Draw) -> tuple[int, list[Any]]:
        read = getattr(self._data, "__getitems__", None) or (lambda rows: [self._data[row] for row in rows])
        return draw.key, [read(draw[start:end]) for start, end in pairwise(draw.cuts)]


class TrainerCollator:
    """The trainer's collator, after the removal of unused columns."""

    def __init__(self, trainer: Any, collate: Callable[[Any], Any], rows_are_pruned: bool) -> None:
        self._collate = collate
        self._wanted = used_columns(trainer)
        self._prunes = self._wanted is not None and not rows_are_pruned
        self._masking = _masking_of(trainer)
        self.pad_to_multiple_of = getattr(collate, "pad_to_multiple_of", None)

    def __call__(self, rows: Any) -> Any:
        wanted = self._wanted
        if wanted is None:
            return self._collate(rows)
        if self._prunes:
            rows = [{k: v for k, v in row.items() if k in wanted} if isinstance(row, Mapping) else row for row in rows]
        batch = self._collate(rows)
        if "pixel_mask" not in wanted and isinstance(batch, dict):
            batch.pop("pixel_mask", None)
        return batch

    def collate_draw(self, drawn: tuple[int, list[Any]]) -> Any:
        key, parts = drawn
        if self._masking is not None:
            self._masking._seek(key)
        return self(parts[0]) if len(parts) == 1 else MicroBatches(map(self, parts))


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def used_columns(trainer: Any) -> frozenset[str] | None:
    if not trainer.args.remove_unused_columns:
        return None
    trainer._set_signature_columns_if_needed()
    return frozenset([*trainer._signature_columns, *(["special_tokens_mask"] if _masking_of(trainer) else [])])


def _masking_of(trainer: Any) -> MaskedLMCollator | None:
    masking = getattr(trainer.data_collator, "_masking", trainer.data_collator)
    return masking if isinstance(masking, MaskedLMCollator) else None


def _pruned(dataset: Any, wanted: frozenset[str] | None) -> Table | Mixture | None:
    """The dataset over its buffers, without unused columns; None if its rows must be read one by one."""
    if isinstance(dataset, Mixture):
        direct = all(as_table(source) is not None for source in dataset._sources)
        return dataset._with_sources(lambda source: _pruned(source, wanted)) if direct else None
    table = as_table(dataset)
    if table is None or wanted is None or not len(table):
        return table
    names = [name for name in table.column_names if name in wanted]
    if not names:
        raise ValueError(
            f"The model takes none of the columns {table.column_names}. "
            "Tokenize the dataset, or pass remove_unused_columns=False."
        )
    return table._select(names)


def _options(trainer: Any, training: bool) -> dict[str, Any]:
    args = trainer.args
    options = {
        "num_workers": args.dataloader_num_workers,
        "pin_memory": args.dataloader_pin_memory and torch.accelerator.is_available(),
        "persistent_workers": args.dataloader_persistent_workers,
        "prefetch_factor": args.dataloader_prefetch_factor,
        "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
        # A generator of its own keeps loading from moving the one that dropout draws on.
        "generator": torch.Generator(),
    }
    if training:
        options["in_order"] = getattr(args, "dataloader_in_order", True)
        options["worker_init_fn"] = partial(
            seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index
        )
    return options


def draw_loader(
    trainer: Any, dataset: Any, draws: Any, collate: Callable[[Any], Any], training: bool
) -> DataLoader[Any]:
    pruned = _pruned(dataset, used_columns(trainer))
    collator = TrainerCollator(trainer, collate, pruned is not None)
    rows = _DrawnRows(dataset if pruned is None else pruned)
    collate_draw: Any = collator.collate_draw
    return DataLoader(rows, batch_sampler=draws, collate_fn=collate_draw, **_options(trainer, training))


def stream_loader(trainer: Any, stream: Any) -> DataLoader[Any]:
    return DataLoader(stream, batch_size=None, collate_fn=_as_it_is, **_options(trainer, training=True))


def _as_it_is(batch: Any) -> Any:
    return batch
