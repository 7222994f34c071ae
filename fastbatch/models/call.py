"""A backbone's arguments, sorted by what each has an entry for."""

from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

import torch

# What transformers' `forward` methods take and give has no type that says more.
Arguments = dict[str, Any]
_SWITCHES = "output_hidden_states", "output_router_logits", "use_cache", "is_causal"
_BY_ROW = ("encoder_hidden_states", "encoder_attention_mask")
# Only a loss reads it. Under nn.DataParallel it has two axes.
_LOSS_COUNT = "num_items_in_batch"


class Unsupported(RuntimeError):
    """The model does something that a method of unpadding cannot follow."""


@dataclass(frozen=True)
class Call:
    # (rows, width, ...) tensors, with "attention_mask" among them.
    tokens: dict[str, torch.Tensor]
    # What a decoder attends to.
    context: dict[str, torch.Tensor]
    options: Arguments
    # Those of the call and of the model's config that are on, and change what it returns or what a query sees.
    switches: frozenset[str] = frozenset()
    # Masks over pairs by the kind of layer, if the caller gave any. The mask in `tokens` has the keys that they show.
    ready_masks: dict[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> object:
        """The same for calls that differ only in their rows."""
        tensors = frozenset((name, value.ndim) for name, value in (self.tokens | self.context).items())
        return self.switches, tensors, frozenset(self.ready_masks)

    @property
    def returns_layers(self) -> bool:
        return any(name.startswith("output_") for name in self.switches)

    @property
    def mask(self) -> torch.Tensor:
        return self.tokens["attention_mask"]

    @property
    def context_mask(self) -> torch.Tensor | None:
        return self.context.get("encoder_attention_mask")

    @property
    def inputs(self) -> torch.Tensor:
        return self.tokens["input_ids" if "input_ids" in self.tokens else "inputs_embeds"]

    def without_cache(self, makes_one: object) -> "Call":
        return replace(self, options=self.options | {"use_cache": False}) if makes_one else self

    def arguments(self) -> Arguments:
        arguments: Arguments = self.tokens | self.context | self.options
        if "position_ids" in self.tokens and self.tokens["position_ids"].ndim == 3:
            arguments["position_ids"] = self.tokens["position_ids"].movedim(2, 0)
        return arguments | {"attention_mask": self.ready_masks} if self.ready_masks else arguments


def call_of(arguments: Arguments, config: object) -> tuple[Call | None, bool]:
    """The call, which asks for a dict, and whether its caller wants a tuple.

    None for what only the stock model can run: a cache, a single mask over pairs, attention weights, unknown tensors.
    """
    defaults, settings = vars(config), {}
    for name in (*_SWITCHES, "return_dict", "output_attentions"):
        is_given = (value := arguments.get(name)) is not None and is_plain(value)
        if is_given or name in defaults:
            settings[name] = value if is_given else defaults[name]
    as_tuple = not settings.get("return_dict", True)
    arguments, ready = arguments | {"return_dict": True} if as_tuple else arguments, {}
    if isinstance(masks := arguments.get("attention_mask"), dict) and masks:
        inputs = arguments.get("input_ids" if arguments.get("inputs_embeds") is None else "inputs_embeds")
        shown = _keys_shown(list(masks.values()), inputs) if isinstance(inputs, torch.Tensor) else None
        arguments, ready = arguments | {"attention_mask": shown}, masks
    call = _sorted(arguments)
    if call is None or settings.get("output_attentions", getattr(config, "output_attentions", False)):
        return None, as_tuple
    switches = frozenset(name for name in _SWITCHES if settings.get(name))
    switches |= {"sees both ways"} if settings.get("is_causal") is False else set()
    return Call(call.tokens, call.context, call.options, switches, ready), as_tuple


def _keys_shown(masks: list[Any], inputs: torch.Tensor) -> torch.Tensor:
    """The places that any query sees under any of these masks.

    Without padding a mask may be None. That is still a call of the same kind, which sharded ranks must all check.
    """
    shape = len(inputs), 1, *inputs.shape[1:2] * 2
    if any(not isinstance(mask, torch.Tensor) or mask.shape != shape or mask.requires_grad for mask in masks):
        return inputs.new_ones(inputs.shape[:2], dtype=torch.bool)
    shown = [x.amax(2) > torch.finfo(x.dtype).min if x.is_floating_point() else x.any(2) for x in masks]
    return torch.cat(shown, 1).any(1)


def _sorted(arguments: Arguments) -> Call | None:
    mask = arguments.get("attention_mask")
    if not is_padding_mask(mask):
        return None
    call = Call({}, {}, {})
    # ModernBERT's heads in transformers 4 restate the shape, which an unpadded pass does not have.
    shape = dict(zip(("batch_size", "seq_len"), mask.shape, strict=True))
    for name, value in arguments.items():
        if value is None or (isinstance(value, int) and shape.get(name) == value):
            continue
        if is_plain(value) or name == _LOSS_COUNT:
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
    return call if ("input_ids" in call.tokens) != ("inputs_embeds" in call.tokens) else None


def tokens_in(arguments: Arguments) -> int:
    ids, embeddings = arguments.get("input_ids"), arguments.get("inputs_embeds")
    if isinstance(ids, torch.Tensor):
        return ids.numel()
    return embeddings.shape[:-1].numel() if isinstance(embeddings, torch.Tensor) else 0


def is_padding_mask(mask: object) -> TypeGuard[torch.Tensor]:
    """Whether it says, in values that can be read, which places of a batch are real."""
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or not mask.numel():
        return False
    return not mask.requires_grad and mask.untyped_storage().device.type != "meta"


def is_plain(value: object) -> bool:
    """Whether a value is the same for all rows and tokens."""
    if isinstance(value, (list, tuple)):
        return all(isinstance(item, int) for item in value)
    return isinstance(value, (bool, int, float, str)) or (isinstance(value, torch.Tensor) and not value.ndim)
