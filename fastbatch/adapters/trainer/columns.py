"""Trainer removes the columns that a model does not take. Some of those decide a collator's labels."""

from collections.abc import Callable
from functools import partial

from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.habits import Habits
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.collators.kinds import parts_of
from fastbatch.models.kinds import with_head

# A packer makes bounds of these names, which a model takes without naming them.
_PACKERS_OWN = "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "position_ids"


def wanted_and_removed(habits: Habits) -> tuple[frozenset[str] | None, frozenset[str]]:
    """The columns that the collator gets, or None for all, and those that are taken out of its batches."""
    trainer, parts = habits.trainer, parts_of(habits.trainer.data_collator)
    if parts.padder is not None:
        parts.padder.meet(with_head(trainer.model))
    if not (trainer.args.remove_unused_columns and habits.removes_columns):
        return None, frozenset()
    taken, read = upstream.model_columns(trainer), parts.columns_read
    return read.union(taken), read.union(["pixel_mask"]).difference(taken, _PACKERS_OWN if parts.packer else ())


def for_stock_loaders(habits: Habits) -> dict[str, object]:
    """Stand-ins by which the loaders that a trainer keeps do the same."""
    trainer = habits.trainer
    if not parts_of(trainer.data_collator).columns_read:
        return {}
    removed = wanted_and_removed(habits)[1]
    removers = {name: partial(_keeping, habits, getattr(trainer, name)) for name in upstream.REMOVE_COLUMNS}
    return removers | {upstream.PREPARES_INPUTS: partial(_without, removed, getattr(trainer, upstream.PREPARES_INPUTS))}


def _keeping(habits: Habits, remove: Callable[..., object], *arguments: object, **options: object) -> object:
    trainer: Trainer = habits.trainer
    with upstream.taking_columns(trainer, wanted_and_removed(habits)[0] or upstream.model_columns(trainer)):
        return remove(*arguments, **options)


def _without(removed: frozenset[str], prepare: Callable[[object], object], inputs: object) -> object:
    if isinstance(inputs, dict):
        for name in removed.intersection(inputs):
            del inputs[name]
    return prepare(inputs)
