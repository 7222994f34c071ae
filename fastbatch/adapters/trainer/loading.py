"""DataLoaders for Trainer. They bypass accelerate's sharding, so that exactly one party deals the rows."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_utils import seed_worker

from fastbatch.collators.kinds import parts_of
from fastbatch.planning.cost import padding_of
from fastbatch.table.ragged import row_number
from fastbatch.table.rows import rows_at
from fastbatch.table.source import Row, RowSource
from fastbatch.table.sources import pruned, source_of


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
    def __init__(self, source: RowSource) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Row:
        return rows_at(self._source, [row_number(index, len(self))])[0]

    def __getitems__(self, draw: Draw) -> tuple[int, list[Sequence[Row]]]:
        return draw.key, [rows_at(self._source, draw[start:end]) for start, end in pairwise(draw.cuts)]


class TrainerCollator:
    """The trainer's collator, after the removal of unused columns."""

    def __init__(self, trainer: Any, collate: Callable[[Any], Any], rows_are_pruned: bool) -> None:
        self._collate = collate
        self._wanted = used_columns(trainer)
        self._prunes = self._wanted is not None and not rows_are_pruned
        self._masking = parts_of(trainer.data_collator).masker
        self.pad_to_multiple_of = padding_of(collate).multiple

    def __call__(self, rows: Any) -> Any:
        wanted = self._wanted
        if wanted is None:
            return self._collate(rows)
        if self._prunes:
            rows = pruned(rows, wanted)
        batch = self._collate(rows)
        if "pixel_mask" not in wanted and isinstance(batch, dict):
            batch.pop("pixel_mask", None)
        return batch

    def collate_draw(self, drawn: tuple[int, list[Any]]) -> Any:
        key, parts = drawn
        if self._masking is not None:
            self._masking.seek(key)
        return self(parts[0]) if len(parts) == 1 else MicroBatches(map(self, parts))


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def used_columns(trainer: Any) -> frozenset[str] | None:
    if not trainer.args.remove_unused_columns:
        return None
    trainer._set_signature_columns_if_needed()
    return frozenset(
        [*trainer._signature_columns, *(["special_tokens_mask"] if parts_of(trainer.data_collator).masker else [])]
    )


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
    source, wanted = source_of(dataset), used_columns(trainer)
    collator = TrainerCollator(trainer, collate, rows_are_pruned=True)
    rows = _DrawnRows(source if wanted is None else source.select(wanted))
    collate_draw: Any = collator.collate_draw
    return DataLoader(rows, batch_sampler=draws, collate_fn=collate_draw, **_options(trainer, training))


def stream_loader(trainer: Any, stream: Any) -> DataLoader[Any]:
    return DataLoader(stream, batch_size=None, collate_fn=_as_it_is, **_options(trainer, training=True))


def _as_it_is(batch: Any) -> Any:
    return batch
