"""The tokens of a training step: the real ones, and those that the model computes on."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from fastbatch.models.backbone import UnpaddedBackbone
from fastbatch.models.kinds import backbones_of, with_head
from fastbatch.models.logits import implied_mask
from fastbatch.models.unpad import unpadded_backbones
from fastbatch.training.steps import MicroBatches


@dataclass
class Step:
    draws: list[object]
    # Input tokens: the real ones, and all that the model computes on.
    real: int = 0
    computed: int = 0
    # Those that a separate decoder computes on.
    decoded: int = 0
    nbytes: int = 0

    @property
    def cost(self) -> int:
        return self.computed + self.decoded


class TokenCounter:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device = device
        self._has_decoder = getattr(getattr(with_head(model), "config", None), "is_encoder_decoder", False)
        decoders = backbones_of(model)[-1:] if self._has_decoder else []
        patches = unpadded_backbones(model)
        self._of_inputs = next((patch for patch in patches if patch.module not in decoders), None)
        self._of_decoder = next((patch for patch in patches if patch.module in decoders), None)

    def step_of(self, draws: list[object]) -> Step:
        step = Step(draws)
        for batch in (own for draw in draws for own in (draw if isinstance(draw, MicroBatches) else [draw])):
            items = batch.items() if isinstance(batch, Mapping) else ()
            tensors = {str(name): own for name, own in items if isinstance(own, torch.Tensor)}
            step.nbytes += sum(own.nbytes for own in tensors.values())
            if (packed := getattr(batch, "row_lengths", None)) is not None:
                step.real += int(packed.sum())
                step.computed += tensors["input_ids"].numel()
                continue
            masks, patch = _masks_in(tensors), self._of_inputs
            targets = _decoder_mask_in(tensors) if self._has_decoder else None
            if targets is not None and masks:
                step.decoded += self._computed(targets, self._of_decoder)
            elif targets is not None:  # Whisper's inputs have one size, and no tokens.
                masks, patch = [targets], self._of_decoder
            step.real += sum(int(mask.sum()) for mask in masks)
            step.computed += sum(self._computed(mask, patch) for mask in masks)
        return step

    def _computed(self, mask: torch.Tensor, patch: UnpaddedBackbone | None) -> int:
        if patch is None or patch.declined_calls:
            return mask.numel()
        return patch.tokens_computed(mask.reshape(-1, mask.shape[-1]).numpy(), self._device)


def _masks_in(tensors: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    """Of the inputs' real tokens, or of the frames of speech."""
    prefixes = [name.removesuffix("input_ids") for name in tensors if name.endswith("input_ids")]
    masks = []
    for prefix in [own for own in prefixes if own != "decoder_"] or [""]:
        ids, mask = tensors.get(f"{prefix}input_ids"), tensors.get(f"{prefix}attention_mask")
        if ids is not None and (mask is None or mask.shape != ids.shape):
            mask = torch.ones_like(ids)
        masks += [] if mask is None else [mask != 0]
    return masks


def _decoder_mask_in(tensors: dict[str, torch.Tensor]) -> torch.Tensor | None:
    """None where labels are classes or spectrograms."""
    if "decoder_attention_mask" in tensors:
        return tensors["decoder_attention_mask"] != 0
    labels = tensors.get("labels")
    if labels is None or labels.ndim != 2 or labels.is_floating_point() or not labels.numel():
        return None
    return implied_mask(labels, None, None) != 0
