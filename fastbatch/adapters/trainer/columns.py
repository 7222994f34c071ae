"""Trainer removes the columns that a model does not take. Some of those decide a collator's labels."""

from collections.abc import Callable
from functools import partial

from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.profiles import is_sentence_trainer
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.collators.kinds import parts_of
from fastbatch.models.known.kinds import with_head

# A packer makes bounds of these names, which a model takes without naming them.
_MADE_BY_PACKER = "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "position_ids"


def wanted_and_removed(trainer: Trainer) -> tuple[frozenset[str] | None, frozenset[str]]:
    """The columns that the collator gets, or None for all, and those that are taken out of its batches."""
    parts = parts_of(trainer.data_collator)
    if parts.padder is not None:
        parts.padder.meet(with_head(trainer.model))
    if not trainer.args.remove_unused_columns or is_sentence_trainer(trainer):
        return None, frozenset()
    taken, read = upstream.model_columns(trainer), parts.columns_read
    return read.union(taken), read.union(["pixel_mask"]).difference(taken, _MADE_BY_PACKER if parts.packer else ())


def column_stand_ins(trainer: Trainer) -> dict[str, object]:
    """By which the trainer's own loaders do the same, if the collator is one of ours that needs it."""
    parts = parts_of(trainer.data_collator)
    if parts.padder is None:
        return {}
    (wanted, removed), methods = wanted_and_removed(trainer), dict[str, object]()
    for name in upstream.REMOVE_COLUMNS if wanted and parts.columns_read else ():
        methods[name] = partial(_keeping, trainer, getattr(trainer, name))
    if wanted and (parts.columns_read or "pixel_values" in wanted):
        methods[upstream.PREPARES_INPUTS] = partial(_without, removed, getattr(trainer, upstream.PREPARES_INPUTS))
    return methods


def _keeping(trainer: Trainer, remove: Callable[..., object], *arguments: object, **options: object) -> object:
    with upstream.taking_columns(trainer, wanted_and_removed(trainer)[0] or upstream.model_columns(trainer)):
        return remove(*arguments, **options)


def _without(removed: frozenset[str], prepare: Callable[[object], object], inputs: object) -> object:
    if isinstance(inputs, dict):
        for name in removed.intersection(inputs):
            del inputs[name]
    return prepare(inputs)
