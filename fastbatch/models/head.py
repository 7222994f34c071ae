"""transformers' heads that have a label, or an answer, for each token."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from fastbatch._core.overriding import overridden
from fastbatch.collators.settings import IGNORED_LABEL
from fastbatch.models import labels as labelling
from fastbatch.models.call import Arguments, Forward, is_plain
from fastbatch.models.directions import Directions, directed
from fastbatch.models.kinds import (
    backbones_of,
    has_head,
    is_stock_head,
    parameters_of,
    rounding_of,
    shifts_labels,
)
from fastbatch.models.layout import HostMask, Layout, on_host
from fastbatch.models.outputs import agree, tensors_in
from fastbatch.models.probe import made_up_ids
from fastbatch.models.state import State
from fastbatch.models.traceless import traceless

_TRIAL_WIDTH = 6


class Steering(NamedTuple):
    """How one call of the stock `forward` is made, and what is done to its output."""

    arguments: Arguments
    directions: Directions
    finish: Callable[[Any], Any] | None = None


def head_of(module: Any, backbone: State) -> "Head | None":
    """`backbone` is the one whose outputs the module's head reads."""
    if not is_stock_head(module):
        return None
    if "start_positions" in parameters_of(module):
        return Answers(backbone)
    has_vocabulary = module.get_output_embeddings() is not None
    if "labels" in parameters_of(module) and (has_vocabulary or has_head(module, "ForTokenClassification")):
        return TokenLabels(backbone, has_vocabulary, shifts_labels(module))
    return None


class Head:
    def __init__(self, backbone: State) -> None:
        self.backbone = backbone

    def steer(self, module: nn.Module, stock: Forward, arguments: Arguments) -> Steering:
        raise NotImplementedError


class Answers(Head):
    """The stock softmax runs over padded places too, so its gradient cannot be had without computing them."""

    def steer(self, module: nn.Module, stock: Forward, arguments: Arguments) -> Steering:
        mask = arguments.get("attention_mask")
        if self.backbone.wanted == "auto" or not isinstance(mask, torch.Tensor) or mask.ndim != 2:
            return Steering(arguments, Directions(permits=(lambda *_: False,)))
        unanswered, finish = labelling.answers_among_real_tokens(arguments)
        return Steering(unanswered, Directions(), finish)

    def explain(self, name: str) -> None:
        self.backbone.tell(
            f'{name} keeps its padding, because its softmax reads padded places. fb.unpad(model, method="flat") or '
            '"groups" leaves them out, which changes the loss to what each row has alone.'
            if self.backbone.wanted == "auto"
            else f"{name} now leaves padded places out of its softmax. Each row has the loss that it has alone, "
            "which is lower than the stock model's on a padded batch."
        )


class TokenLabels(Head):
    def __init__(self, backbone: State, has_vocabulary: bool, shifts: bool) -> None:
        super().__init__(backbone)
        self.has_vocabulary, self._shifts = has_vocabulary, shifts
        self.keep_logits = True
        # For each kind of call, whether the head gives its stock loss from the labelled places alone.
        self._can_skip: dict[frozenset[str], bool] = {}
        self.passes_without_logits = 0

    def steer(self, module: Any, stock: Forward, arguments: Arguments) -> Steering:
        shifted = arguments.get("shift_labels")
        labels = arguments.get("labels") if shifted is None else shifted
        if not isinstance(labels, torch.Tensor) or labels.ndim != 2 or labels.is_floating_point() or not labels.numel():
            return Steering(arguments, Directions())
        skips = self.has_vocabulary and not self.keep_logits and module.training and shifted is None
        skips = skips and self._passes_trial(module, stock, arguments, labels)
        self.passes_without_logits += skips
        return self._steer(module, arguments, labels, skips)

    def _steer(self, module: Any, arguments: Arguments, labels: torch.Tensor, skips: bool) -> Steering:
        targets = labelling.targets_of(labels, self._shifts and arguments.get("shift_labels") is None)
        masks: list[Any] = [arguments.get("attention_mask"), arguments.get("decoder_attention_mask")]
        implied: tuple[State, torch.Tensor] | None = None
        decoder_ids = arguments.get("decoder_input_ids")
        if module.config.is_encoder_decoder and arguments.get("decoder_inputs_embeds") is None:
            if masks[1] is None and (decoder_ids is None or decoder_ids.shape == labels.shape):
                mask = labelling.implied_mask(labels, decoder_ids, getattr(module.config, "pad_token_id", None))
                masks[1], implied = mask, (self.backbone, mask)
            if skips and decoder_ids is None:
                arguments = arguments | {"decoder_input_ids": labelling.decoder_inputs(module, labels)}
        flat_masks = [mask for mask in masks if isinstance(mask, torch.Tensor) and mask.ndim == 2]
        labelled, *on_hosts = on_host(targets.ne(IGNORED_LABEL), *flat_masks)
        fetched = {id(mask): (mask, found) for mask, found in zip(flat_masks, on_hosts, strict=True)}
        permits = (lambda backbone, layout: backbone is not self.backbone or self._is_real(labelled, layout),)
        if not skips:
            return Steering(arguments, Directions(fetched, implied, permits))
        only = labelling.LabelledOnly(self.backbone, targets, labelled, self._shifts)
        directions = Directions(fetched, implied, permits, (only.picked,))
        return Steering(arguments | {"labels": only.labels}, directions, only.finish)

    def _is_real(self, labelled: HostMask, layout: Layout) -> bool:
        if labelled.shape != layout.mask.shape:
            return False
        if not (labelled & ~layout.mask).any():
            return True
        also = ", and also the first token after padding on the left, which a pad predicts" if self._shifts else ""
        remedy = f"Give padded places the label {IGNORED_LABEL}{also}."
        self.backbone.tell(
            f"{self.backbone.name} keeps the padding of batches whose loss reads a padded place. {remedy}"
        )
        return False

    def _passes_trial(self, module: Any, stock: Forward, arguments: Arguments, labels: torch.Tensor) -> bool:
        options = {name: value for name, value in arguments.items() if is_plain(value)}
        kind = frozenset(f"{name}={value is not False}" for name, value in options.items())
        if kind not in self._can_skip:
            # Its decoder gets no mask here, which says nothing of how real batches run.
            unnoted = overridden(self.backbone, stock_in_trial=False)
            with unnoted, traceless(module, labels.device, in_eval=module.modules()):
                self._can_skip[kind] = self._skips_rightly(module, stock, options, arguments, labels.device)
            if not self._can_skip[kind]:
                name = type(module).__name__
                self.backbone.tell(f"{name} keeps its logits, because its loss is not the same from the labels alone.")
        return self._can_skip[kind]

    def _skips_rightly(
        self,
        module: Any,
        stock: Forward,
        options: Arguments,
        given: Arguments,
        device: torch.device,
    ) -> bool:
        try:
            ids = made_up_ids(backbones_of(module)[-1], (2, _TRIAL_WIDTH)).to(device)
            labels = ids.flip(1).where(torch.arange(ids.numel(), device=device).view_as(ids) % 4 == 0, IGNORED_LABEL)
            arguments = options | {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
            if (main := module.main_input_name) != "input_ids":  # Speech or an image, which only a real row has.
                arguments = options | {main: given[main][:1], "labels": labels[:1]}
            with directed(Directions(permits=(lambda *_: False,))):
                expected = stock(**arguments)
                steering = self._steer(module, arguments, arguments["labels"], skips=True)
                assert steering.finish is not None
                with directed(steering.directions):
                    found = steering.finish(stock(**steering.arguments))
            pairs = zip(tensors_in(found), tensors_in(expected, skip="logits"), strict=True)
            tolerance = max(1e-5, rounding_of(module, device))
            return "loss" in found and all(agree(a, b, tolerance) for (_, a), (_, b) in pairs)
        except (RuntimeError, ValueError, TypeError, IndexError, KeyError, AttributeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return False
