"""Putting a collator's packs through the check."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from fastbatch.collators.batch import Batch
from fastbatch.collators.kinds import parts_of
from fastbatch.common.nested import tensors_in
from fastbatch.common.overriding import overridden
from fastbatch.models.checking.check import Check, made_up_ids
from fastbatch.models.known.call import Arguments, Call
from fastbatch.models.known.kinds import backward_has_side_effects, unwrapped
from fastbatch.models.patching.scratch import scratch
from fastbatch.table.row_source import Collate

# The last is longer than the common attention windows' halves.
_LENGTHS = (7, 3, 12, 5, 80)
ALTERNATIVE = "Use fb.Collator with fb.BatchSampler, which removes most padding and needs no isolation"
_REMEDY = f"{ALTERNATIVE}."


def verify_packing(model: nn.Module, collator: Collate) -> None:
    """Raises `ValueError` unless each row's packed outputs equal those that it gets alone.

    It runs a few short, made-up rows, and leaves the model and its gradients as they were.
    """
    device, packer = next(model.parameters()).device, parts_of(collator).packer
    unmasked = overridden(packer, masker=None) if packer else nullcontext()
    # An assigned `forward`, as TRL's, may call the one that it replaced, which no copy would. A closure is not copied.
    forward = vars(inner := unwrapped(model)).get("forward")
    uncopied = overridden(inner, forward=lambda *args, **kwargs: forward(*args, **kwargs)) if forward else nullcontext()
    with uncopied, scratch(model, device, keeps_hooks=True) as model, unmasked:
        _verify(model, collator, device)


def _verify(model: nn.Module, collator: Collate, device: torch.device) -> None:
    inner = unwrapped(model)
    limit = (getattr(getattr(inner, "config", None), "max_position_embeddings", None) or 512) - 2
    limit = max(min(limit, (getattr(collator, "capacity", None) or 2 * limit) // 2), 1)
    mask = torch.arange(min(limit, max(_LENGTHS))) < torch.tensor(_LENGTHS)[:, None]
    probe = Call({"input_ids": made_up_ids(inner, mask.shape).to(device), "attention_mask": mask.to(device)}, {}, {})

    def alone(call: Call) -> list[tuple[str, torch.Tensor]]:
        return [("", pad_sequence([_outputs(model, {"input_ids": torch.tensor([row])}) for row in _rows(call)], True))]

    def packed(call: Call) -> list[tuple[str, torch.Tensor]]:
        batch = collator([{"input_ids": row} for row in _rows(call)])
        outputs, places = _outputs(model, batch), _places(batch["input_ids"].reshape(-1).tolist(), _rows(call))
        return [("", pad_sequence([outputs[place] for place in places], True))]

    check = Check(inner, probe, alone)
    if difference := check.difference(packed):
        raise ValueError(f"Packing leaks or shifts positions: against each row alone, {difference}. {_REMEDY}")
    can_derive = hasattr(inner, "get_input_embeddings") and not backward_has_side_effects(model)
    if can_derive and (leak := check.leak(packed, by_mask=True)):
        raise ValueError(f"Packing leaks: {leak}. {_REMEDY}")


def _rows(call: Call) -> list[list[int]]:
    return [ids[real].tolist() for ids, real in zip(call.inputs, call.mask, strict=True)]


def _outputs(model: nn.Module, batch: Arguments) -> torch.Tensor:
    inputs = Batch({name: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for name, v in batch.items()})
    inputs.pop("labels", None)
    try:
        result = model(**inputs.to(next(model.parameters()).device))
    except (TypeError, ValueError) as error:
        raise ValueError(f"The model does not take this collator's batches ({error!s:.100}). {_REMEDY}") from error
    # A router's loss comes first, also without labels.
    outputs = next(tensor for _, tensor in tensors_in(result) if tensor.ndim)
    if outputs.shape[:2] != inputs["input_ids"].shape or outputs.ndim < 3:
        raise ValueError(f"The model gives no output for each token, so it reads a packed line as one row. {_REMEDY}")
    return outputs.flatten(0, 1).float()


def _places(tokens: list[int], rows: list[list[int]]) -> list[slice]:
    """Where each row lies among the batch's tokens."""
    places, start = [], 0
    for row in rows:
        start = next((i for i in range(start, len(tokens)) if tokens[i : i + len(row)] == row), -1)
        if start < 0:
            raise ValueError("The collator changes or reorders tokens, so rows cannot be compared. Turn masking off.")
        places.append(slice(start, start + len(row)))
        start += len(row)
    return places
