"""A backbone's arguments, sorted by what each has an entry for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

# What transformers' `forward` methods take and give has no type that says more.
Arguments = dict[str, Any]
Forward = Callable[..., Any]
_BY_ROW = ("encoder_hidden_states", "encoder_attention_mask")


@dataclass(frozen=True)
class Call:
    # (rows, width, ...) tensors, with "attention_mask" among them.
    tokens: dict[str, torch.Tensor]
    # What a decoder attends to.
    context: dict[str, torch.Tensor]
    options: Arguments

    @property
    def mask(self) -> torch.Tensor:
        return self.tokens["attention_mask"]

    @property
    def masks(self) -> list[torch.Tensor]:
        """Its own, then the encoder's if there is one."""
        return [self.mask, *(value for name, value in self.context.items() if name.endswith("mask"))]

    @property
    def inputs(self) -> torch.Tensor:
        return self.tokens["input_ids" if "input_ids" in self.tokens else "inputs_embeds"]

    def without_cache(self, makes_one: object) -> "Call":
        return replace(self, options=self.options | {"use_cache": False}) if makes_one else self

    def arguments(self) -> Arguments:
        arguments: Arguments = self.tokens | self.context | self.options
        if "position_ids" in self.tokens and self.tokens["position_ids"].ndim == 3:
            arguments["position_ids"] = self.tokens["position_ids"].movedim(2, 0)
        return arguments


def call_of(arguments: Arguments) -> Call | None:
    """None for what only the stock model can run: a cache, a mask over pairs, attention weights, unknown tensors."""
    mask = arguments.get("attention_mask")
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or mask.requires_grad or not mask.numel():
        return None
    call = Call({}, {}, {})
    for name, value in arguments.items():
        if value is None:
            continue
        if is_plain(value):
            call.options[name] = value
        elif not isinstance(value, torch.Tensor):
            return None
        elif name in _BY_ROW and len(value) == len(mask) and value.ndim == (2 if name.endswith("mask") else 3):
            call.context[name] = value
        else:
            if name == "position_ids" and value.ndim in (2, 3) and value.shape[-2] in (1, len(mask)):
                # One row may stand for all, and images' positions have several axes, which come first.
                value = value.expand(*value.shape[:-2], len(mask), -1)
                value = value.movedim(0, 2) if value.ndim == 3 else value
            if value.shape[:2] != mask.shape:
                return None
            call.tokens[name] = value
    has_one_input = ("input_ids" in call.tokens) != ("inputs_embeds" in call.tokens)
    return call if has_one_input and not call.options.get("output_attentions") else None


def is_plain(value: object) -> bool:
    """Whether a value is the same for all rows and tokens."""
    if isinstance(value, (list, tuple)):
        return all(isinstance(item, int) for item in value)
    return isinstance(value, (bool, int, float, str)) or (isinstance(value, torch.Tensor) and not value.ndim)
