"""What a collated batch holds: its rows, its tokens, and which of those are padding."""

from collections.abc import Iterable, Mapping
from itertools import chain

import torch

from fastbatch._core.arguments import Array
from fastbatch.table.columns import is_sequence


def rows_in(batch: Iterable[object]) -> int:
    if isinstance(batch, Mapping) and is_sequence(batch.get("input_ids")):
        return len(batch["input_ids"])  # Images may be joined.
    values = batch.values() if isinstance(batch, Mapping) else batch
    tensors = (value for value in values if isinstance(value, torch.Tensor) and value.ndim)
    lists = (value for value in values if isinstance(value, list) and isinstance(batch, Mapping))
    return next(chain(map(len, tensors), map(len, lists)), 1)


def sequences_in(batch: Iterable[object]) -> int:
    """Its rows, also where they are flattened into one line."""
    items = batch.items() if isinstance(batch, Mapping) else ()
    bounds = next((value for name, value in items if str(name).endswith("cu_seq_lens_q")), None)
    return rows_in(batch) if bounds is None else len(bounds) - 1


def token_tensors(batch: object, is_seq2seq: bool) -> dict[str, Array | torch.Tensor]:
    """What counts against a budget: the ids, and a decoder's labels or else its own ids."""
    items = batch.items() if isinstance(batch, Mapping) else ()
    tensors = {name: value for name, value in items if getattr(value, "ndim", 0) > 1}
    ids = {name: value for name, value in tensors.items() if str(name).endswith("input_ids")}
    if ids and is_seq2seq and "labels" in tensors:
        ids.pop("decoder_input_ids", None)
        ids["labels"] = tensors["labels"]
    return ids


def input_masks(batch: object) -> list[torch.Tensor]:
    """Where the inputs have real tokens, or frames of speech. A batch has several if it has several texts."""
    items = batch.items() if isinstance(batch, Mapping) else ()
    tensors = {str(name): value for name, value in items if isinstance(value, torch.Tensor)}
    prefixes = [name.removesuffix("input_ids") for name in tensors if name.endswith("input_ids")]
    masks = []
    for prefix in [prefix for prefix in prefixes if prefix != "decoder_"] or [""]:
        ids, mask = tensors.get(f"{prefix}input_ids"), tensors.get(f"{prefix}attention_mask")
        if ids is not None and (mask is None or mask.shape != ids.shape):
            mask = torch.ones_like(ids)
        masks += [] if mask is None else [mask != 0]
    return masks
