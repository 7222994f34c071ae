"""The tokens of a training step that has been loaded: the real ones, and those that the model would compute on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fastbatch.common.nested import tensors_in
from fastbatch.comparing.new_shapes import Shapes
from fastbatch.models.forward.backbone import UnpaddedBackbone
from fastbatch.models.forward.logits import implied_mask
from fastbatch.models.known.kinds import backbones_of, with_head
from fastbatch.training.tokens import input_masks
from fastbatch.training.weights import micro_batches_of


@dataclass
class Step:
    batches: list[object]
    # Input tokens: the real ones, and all that the model computes on.
    real: int = 0
    computed: int = 0
    # The real ones that it does not compute, because they repeat a prefix.
    shared: int = 0
    # Those that a separate decoder computes on.
    decoded: int = 0
    # Of its padded batches, or the sizes of the lines in their place.
    shapes: Shapes = frozenset()

    @property
    def cost(self) -> int:
        return self.computed + self.decoded


class TokenCounter:
    """It goes by the method of the model's latest pass."""

    def __init__(self, model: nn.Module, patches: list[UnpaddedBackbone]) -> None:
        self._has_decoder = getattr(getattr(with_head(model), "config", None), "is_encoder_decoder", False)
        decoders = backbones_of(model)[-1:] if self._has_decoder else []
        self._of_inputs = next((patch for patch in patches if patch.module not in decoders), None)
        self._of_decoder = next((patch for patch in patches if patch.module in decoders), None)

    def step_of(self, batches: list[object]) -> Step:
        step = Step(batches)
        for batch in (piece for whole in batches for piece in micro_batches_of(whole)):
            if (packed := getattr(batch, "row_lengths", None)) is not None:
                step.real += int(packed.sum())
                step.computed += self._computed(step, batch["input_ids"], None)
                continue
            masks, patch = input_masks(batch), self._of_inputs
            targets = _decoder_mask_in(batch) if self._has_decoder and isinstance(batch, Mapping) else None
            if targets is not None and masks:
                step.decoded += self._computed(step, targets, self._of_decoder)
            elif targets is not None:  # Whisper's inputs have one size, and no tokens.
                masks, patch = [targets], self._of_decoder
            step.real += sum(int(mask.sum()) for mask in masks)
            ids = batch.get("input_ids") if isinstance(batch, Mapping) and len(masks) == 1 else None
            step.computed += sum(self._computed(step, mask, patch, ids) for mask in masks)
        return step

    def _computed(self, step: Step, mask: torch.Tensor, patch: UnpaddedBackbone | None, ids: Any = None) -> int:
        """The step is given the shape, and the shared tokens."""
        tokens = mask.numel()
        if patch is not None:
            ids = ids.cpu().numpy() if isinstance(ids, torch.Tensor) and ids.shape == mask.shape else None
            counted = patch.tokens_computed(mask.reshape(-1, mask.shape[-1]).numpy(), ids)
            tokens, step.shared = counted.computed, step.shared + counted.shared
        step.shapes |= {tuple(mask.shape) if tokens == mask.numel() else (tokens,)}
        return tokens


def bytes_of(batches: object) -> int:
    return sum(tensor.nbytes for _, tensor in tensors_in(batches))


def _decoder_mask_in(batch: Mapping[str, Any]) -> torch.Tensor | None:
    """None where labels are classes or spectrograms."""
    if isinstance(mask := batch.get("decoder_attention_mask"), torch.Tensor):
        return mask != 0
    labels = batch.get("labels")
    if not isinstance(labels, torch.Tensor) or labels.ndim != 2 or labels.is_floating_point() or not labels.numel():
        return None
    return implied_mask(labels, None, None) != 0
