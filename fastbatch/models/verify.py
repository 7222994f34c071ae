"""Checking, on the user's own model, that packed rows do not see each other."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from fastbatch.collators.batch import Batch
from fastbatch.collators.kinds import parts_of
from fastbatch.models.kinds import unwrapped

# The last is longer than the common attention windows' halves.
_LENGTHS = (7, 3, 12, 5, 80)
_TOLERANCE = 1e-4
_REMEDY = "Pass model= to fb.PackingCollator, or use fb.Collator with fb.BatchSampler."


def verify_packing(model: Any, collator: Callable[[list[dict[str, Any]]], Any]) -> None:
    """Raises `ValueError` unless each row's packed outputs equal those that it gets alone.

    It runs a few short, made-up rows, and leaves the model and its gradients as they were.
    """
    if (packer := parts_of(collator).packer) is not None and packer.masker is not None:
        masker, packer.masker = packer.masker, None
        try:
            return verify_packing(model, collator)
        finally:
            packer.masker = masker
    config = getattr(unwrapped(model), "config", None)
    limit = (getattr(config, "max_position_embeddings", None) or 512) - 2
    limit = min(limit, (getattr(collator, "capacity", None) or 2 * limit) // 2)
    lengths = [min(length, max(limit, 1)) for length in _LENGTHS]
    reserved = [getattr(config, "pad_token_id", None), 0]
    vocabulary = [i for i in range(min(getattr(config, "vocab_size", 100), 5000)) if i not in reserved]
    generator = np.random.default_rng(0)
    rows = [generator.choice(vocabulary, length).tolist() for length in lengths]

    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            alone = [_outputs(model, {"input_ids": torch.tensor([row])})[0] for row in rows]
        with torch.enable_grad(), _watched_embeddings(model) as embeddings:
            batch = collator([{"input_ids": row} for row in rows])
            outputs, places = _outputs(model, batch).flatten(0, 1), _places(batch, rows)
            # However weak a leak is, it gives other rows' tokens a gradient that is not exactly zero.
            pulls = torch.autograd.grad(outputs[places[1]].square().sum(), embeddings[:1]) if embeddings else ()
    finally:
        for module, training in modes.items():
            module.training = training

    # Half precision rounds differently in another shape.
    tolerance = max(_TOLERANCE, 16 * torch.finfo(next(model.parameters()).dtype).eps)
    for row, (expected, place) in enumerate(zip(alone, places, strict=True)):
        difference = float((expected - outputs[place].detach()).abs().max())
        if not difference <= tolerance * float(expected.abs().max()):
            raise ValueError(
                f"Packing leaks or shifts positions: packed row {row} differs from the same row alone, "
                f"by up to {difference:.3g}. {_REMEDY}"
            )
    if any(pull.flatten(0, 1)[place].any() for pull in pulls for place in (places[0], *places[2:])):
        raise ValueError(f"Packing leaks: a packed row's outputs depend on the rows beside it. {_REMEDY}")


@contextmanager
def _watched_embeddings(model: Any) -> Iterator[list[torch.Tensor]]:
    """Collects the token embeddings as tensors that take a gradient, if the model says which layer makes them."""
    found: list[torch.Tensor] = []

    def watch(layer: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        found.append(output.detach().requires_grad_())
        return found[-1].clone()

    model = unwrapped(model)
    with (
        model.get_input_embeddings().register_forward_hook(watch)
        if hasattr(model, "get_input_embeddings")
        else nullcontext()
    ):
        yield found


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


def _places(batch: Mapping[str, Any], rows: list[list[int]]) -> list[slice]:
    """Where each row lies among the batch's tokens."""
    tokens, places, start = batch["input_ids"].reshape(-1).tolist(), [], 0
    for row in rows:
        start = next((i for i in range(start, len(tokens)) if tokens[i : i + len(row)] == row), -1)
        if start < 0:
            raise ValueError("The collator changes or reorders tokens, so rows cannot be compared. Turn masking off.")
        places.append(slice(start, start + len(row)))
        start += len(row)
    return places
