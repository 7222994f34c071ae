"""Checking, on the user's own model, that packed rows do not see each other."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from fastbatch.collators.batch import Batch
from fastbatch.collators.packing import Packer
from fastbatch.hf.models import unwrapped

# The last is longer than the common attention windows' halves.
_LENGTHS = (7, 3, 12, 5, 80)
_TOLERANCE = 1e-4
_REMEDY = "Pass model= to fb.PackingCollator, or use fb.Collator with fb.BatchSampler."


def verify_packing(model: Any, collator: Callable[[list[dict[str, Any]]], Any]) -> None:
    """Raises `ValueError` unless each row's packed outputs equal those that it gets alone.

    It runs a few short, made-up rows without gradients, and leaves the model as it was.
    """
    if isinstance(collator, Packer):
        collator = copy.copy(collator)
        collator._masking = None
    config = getattr(unwrapped(model), "config", None)
    limit = (getattr(config, "max_position_embeddings", None) or 512) - 2
    limit = min(limit, (getattr(collator, "capacity", None) or 2 * limit) // 2)
    lengths = [min(length, max(limit, 1)) for length in _LENGTHS]
    reserved = [getattr(config, "pad_token_id", None), 0]
    vocabulary = [i for i in range(min(getattr(config, "vocab_size", 100), 5000)) if i not in reserved]
    generator = np.random.default_rng(0)
    rows, others = ([generator.choice(vocabulary, length).tolist() for length in lengths] for _ in range(2))

    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            packed = _packed_outputs(model, collator, rows)
            alone = [_outputs(model, {"input_ids": torch.tensor([row])})[0] for row in rows]
            among_others = _packed_outputs(model, collator, [others[0], rows[1], *others[2:]])
    finally:
        for module, training in modes.items():
            module.training = training

    # Half precision rounds differently in another shape, but hardly with other neighbours in the same shape.
    step = torch.finfo(next(model.parameters()).dtype).eps
    for row, (expected, found) in enumerate(zip(alone, packed, strict=True)):
        _compare(expected, found, max(_TOLERANCE, 16 * step), f"row {row} differs from the same row alone")
    _compare(packed[1], among_others[1], max(_TOLERANCE, step), "row 1 changes with the rows beside it")


def _outputs(model: Any, batch: Mapping[str, Any]) -> torch.Tensor:
    inputs = Batch(
        {k: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for k, v in batch.items() if k != "labels"}
    )
    try:
        result = model(**inputs.to(next(model.parameters()).device))
    except (TypeError, ValueError) as error:
        raise ValueError(f"The model does not take this collator's batches ({error!s:.100}). {_REMEDY}") from error
    outputs: torch.Tensor = result if isinstance(result, torch.Tensor) else result[0]
    if outputs.shape[:2] != inputs["input_ids"].shape or outputs.ndim < 3:
        raise ValueError(f"The model gives no output for each token, so it reads a packed line as one row. {_REMEDY}")
    return outputs.float().cpu()


def _packed_outputs(
    model: Any, collator: Callable[[list[dict[str, Any]]], Any], rows: list[list[int]]
) -> list[torch.Tensor]:
    batch = collator([{"input_ids": row} for row in rows])
    outputs = _outputs(model, batch).flatten(0, 1)
    tokens, found, start = batch["input_ids"].reshape(-1).tolist(), [], 0
    for row in rows:
        start = next((i for i in range(start, len(tokens)) if tokens[i : i + len(row)] == row), -1)
        if start < 0:
            raise ValueError(
                "The collator changes or reorders tokens, so its rows cannot be compared. Turn masking off."
            )
        found.append(outputs[start : start + len(row)])
        start += len(row)
    return found


def _compare(expected: torch.Tensor, found: torch.Tensor, tolerance: float, what: str) -> None:
    difference = float((expected - found).abs().max())
    if not difference <= tolerance * float(expected.abs().max()):
        raise ValueError(f"Packing leaks or shifts positions: packed {what}, by up to {difference:.3g}. {_REMEDY}")
