"""A backbone's call: its arguments, sorted by what each has an entry for, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeGuard

import torch

# What transformers' `forward` methods take and give has no type that says more.
Arguments = dict[str, Any]
Forward = Callable[..., Any]
_SWITCHES = "output_hidden_states", "output_router_logits", "use_cache", "is_causal"
_BY_ROW = ("encoder_hidden_states", "encoder_attention_mask")
# Heads hand this on, but only a loss reads it.
_LOSS_COUNT = "num_items_in_batch"
_CACHE_FIELDS = "cache", "past_key_values", "cache_params"
_NO_CACHE = "An unpadded pass makes no cache unless it is asked to. Call the model with use_cache=True."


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
    # The call itself always asks for a dict.
    wants_tuple: bool = False
    # The rows and the width of each micro-batch, if it joins several.
    part_shapes: tuple[tuple[int, int], ...] = ()

    @property
    def kind(self) -> object:
        """Is the same for calls that differ only in their rows."""
        tensors = frozenset((name, value.ndim) for name, value in (self.tokens | self.context).items())
        return self.switches, tensors, frozenset(self.ready_masks), self.wants_tuple

    @property
    def mask(self) -> torch.Tensor:
        return self.tokens["attention_mask"]

    @property
    def context_mask(self) -> torch.Tensor | None:
        return self.context.get("encoder_attention_mask")

    @property
    def inputs(self) -> torch.Tensor:
        return self.tokens["input_ids" if "input_ids" in self.tokens else "inputs_embeds"]

    def without_cache(self) -> "Call":
        return replace(self, options=self.options | {"use_cache": False})

    def arguments(self) -> Arguments:
        arguments: Arguments = self.tokens | self.context | self.options
        if "position_ids" in self.tokens and self.tokens["position_ids"].ndim == 3:
            arguments["position_ids"] = self.tokens["position_ids"].movedim(2, 0)
        return arguments | {"attention_mask": self.ready_masks} if self.ready_masks else arguments


def autocast_of(device: torch.device) -> tuple[str, torch.dtype, bool]:
    """Gives the arguments of `torch.autocast` that are in force."""
    return device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)


def setting_of(name: str, arguments: Arguments, config: object) -> object:
    """Gives an option as the call has it, or else the config. None if neither does."""
    value = arguments.get(name)
    return vars(config).get(name) if value is None or not is_plain(value) else value


def call_of(arguments: Arguments, config: object) -> Call | None:
    """Sorts a backbone's arguments.

    None for what only the stock model can run: a cache, a single mask over pairs, attention weights, unknown tensors.
    """
    wants_tuple = setting_of("return_dict", arguments, config) is False
    arguments, ready = arguments | {"return_dict": True} if wants_tuple else arguments, {}
    if isinstance(masks := arguments.get("attention_mask"), dict) and masks:
        inputs = arguments.get("input_ids" if arguments.get("inputs_embeds") is None else "inputs_embeds")
        shown = _keys_shown(list(masks.values()), inputs) if isinstance(inputs, torch.Tensor) else None
        arguments, ready = arguments | {"attention_mask": shown}, masks
    call, attentions = _sorted(arguments), arguments.get("output_attentions")
    if call is None or (getattr(config, "output_attentions", False) if attentions is None else attentions):
        return None
    switches = {name for name in _SWITCHES if setting_of(name, arguments, config)}
    if setting_of("is_causal", arguments, config) is False:
        switches.add("sees both ways")
    return Call(call.tokens, call.context, call.options, frozenset(switches), ready, wants_tuple)


def _keys_shown(masks: list[Any], inputs: torch.Tensor) -> torch.Tensor:
    """Finds the places that any query sees under any of these masks.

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
        if value is None or name == _LOSS_COUNT or (isinstance(value, int) and shape.get(name) == value):
            continue
        if is_plain(value):
            call.options[name] = value
        elif not isinstance(value, torch.Tensor):
            return None
        elif name in _BY_ROW and len(value) == len(mask) and value.ndim == (2 if name.endswith("mask") else 3):
            call.context[name] = value
        else:
            is_other_shape = name == "position_ids" and value.shape != mask.shape
            if is_other_shape and value.ndim in (2, 3) and value.shape[-2] in (1, len(mask)):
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


def with_fields(output: Any, **fields: Any) -> Any:
    """Makes a `ModelOutput` anew, which keeps its fields in their order and leaves out those that are None."""
    return type(output)(**{**output, **fields})


def cache_field(output: Any) -> str | None:
    return next((name for name in output if name in _CACHE_FIELDS), None)


class NoCache:
    """Refuses to be used as a cache. A decoding loop would pass None on, and silently lose its prompt."""

    def refuse(self, *_: object) -> NoReturn:
        raise RuntimeError(_NO_CACHE)

    __getitem__ = refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name}: {_NO_CACHE}")
