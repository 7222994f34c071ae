"""Attention over a line of rows, in which no row sees another.

The layout reaches each layer in its attention mask's place. A layer that gradient checkpointing runs again thus gets
that of its own pass, and an attention function other than ours fails on it, where it would otherwise mix the rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from fastbatch.models import upstream, varlen
from fastbatch.models.call import Arguments, Unsupported
from fastbatch.models.compiling import uncompiled
from fastbatch.models.layout import Group, Layout, select
from fastbatch.models.patch import ForwardPatch, View, needs_patch
from fastbatch.models.restore import Format1Patch as AttentionPatch  # noqa: F401
from fastbatch.models.upstream import Forward
from fastbatch.models.window import FULL, Window, window_of

_NAME = "fastbatch"
_KNOWN_TENSORS = ("position_ids", "cache_position", "s_aux")
# Takes (rows, heads, width, size) tensors, the keys that each query sees, and without those whether it is causal.
Attend = Callable[[list[torch.Tensor], torch.Tensor | None, bool], torch.Tensor]


class LineMask(NamedTuple):
    """What a layer gets as its `attention_mask` in a flat pass."""

    layout: Layout
    window: Window
    padded_mask: torch.Tensor
    # Whether the line has places that the mask leaves out, and whether a variable-length kernel may run it.
    has_gaps: bool
    use_kernel: bool
    # The arguments of the backbone, which it may hand on to attention without meaning them for it.
    passed: tuple[str, ...]
    # Each group's mask, once a layer has needed it.
    group_masks: dict[int, torch.Tensor]


def flat_config(config: object, **fields: Any) -> View:
    """A backbone that makes its masks by this config gets `LineMask`s with these fields, each with its own window."""
    return View(config, **{upstream.ATTENTION: _NAME}, line_mask=partial(LineMask, **fields))


@uncompiled
def _make_mask(mask_function: Forward, config: View, local_size: int | None = None, **_: object) -> object:
    """transformers calls this for each kind of mask. One that we cannot follow fails only if a layer uses it."""
    if (window := window_of(mask_function, local_size)) is None:
        return object()
    return config.line_mask(window=window, group_masks={})


class FlatAttention(ForwardPatch):
    """An attention module takes `attend` for a call that has a `LineMask`, and is the stock module for any other."""

    role = "attention"

    def make_forward(self, stock: Forward) -> Forward:
        inherits = "forward" not in vars(self.module)

        def forward(module: Any, /, *args: object, **kwargs: object) -> Any:
            function = module.__class__.forward if inherits else stock  # torch.compile can trace this.
            if any(isinstance(value, LineMask) for value in (*args, *kwargs.values())):
                module = View(module, config=View(module.config, **{upstream.ATTENTION: _NAME}))
            return function(module, *args, **kwargs)

        return forward


def patch_attention(backbone: nn.Module) -> None:
    for module in backbone.modules():
        if upstream.may_look_up_attention(module) and needs_patch(module):
            FlatAttention(module)


def attend(
    view: View, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Takes (1, heads, tokens, size) tensors and gives (1, tokens, heads, size), as transformers' own do.

    torch.compile can trace this without a break, and meets no number of the layout but as a tensor's size.
    """
    module, mask, compiling = view.viewed, attention_mask, torch.compiler.is_compiling()
    if not isinstance(mask, LineMask) or not query.shape[2] == key.shape[2] == mask.layout.gather_index.shape[0]:
        raise Unsupported("its attention is neither full nor a sliding window over its own tokens")
    for name, option in options.items():
        if isinstance(option, torch.Tensor) and name not in _KNOWN_TENSORS and name not in mask.passed:
            raise Unsupported(f"its attention takes {name}")
    layout, stock = mask.layout, upstream.attention_name(module.config)
    parts = [part.squeeze(0).transpose(0, 1) for part in (query, key, value)]
    if mask.use_kernel and "flash" in stock and not compiling:
        return _flash(module, _with_own_keys(parts, layout), layout, options), None

    beyond_sdpa = options.get("softcap") is not None or options.get("s_aux") is not None
    eager = stock == "eager" or (beyond_sdpa and stock != "sdpa")
    if mask.use_kernel and not eager and not options.get("dropout") and varlen.serves(parts, mask.window):
        offsets, width = (layout.cu_seqlens_q, layout.cu_seqlens_k), layout.scatter_index.shape[1]
        longest = (width, width) if compiling else (layout.max_seqlen_q, layout.max_seqlen_k)
        by_token = varlen.attend(_with_own_keys(parts, layout), offsets, longest, options.get("scaling"), mask.window)
        return by_token[None], None

    dense = partial(_eager, module, options) if eager else partial(_sdpa, options)
    over_rows = _over_padded_rows if compiling or layout.groups is None else _over_groups
    by_token = over_rows(dense, parts, mask)
    if "flash" in stock and mask.has_gaps:  # It leaves masked queries out, as well as masked keys.
        by_token = by_token * layout.gather(mask.padded_mask).ne(0).to(by_token)[:, None, None]
    return by_token[None], None


def _with_own_keys(parts: list[torch.Tensor], layout: Layout) -> list[torch.Tensor]:
    """Keys and values in the order that `cu_seqlens_k` counts them."""
    index = layout.key_index
    return parts if index is None else [parts[0], select(parts[1], index), select(parts[2], index)]


@uncompiled
def _over_groups(dense: Attend, parts: list[torch.Tensor], mask: LineMask) -> torch.Tensor:
    groups, attended = mask.layout.groups, []
    assert groups is not None
    has_filler = len(groups.slot_tokens) != len(groups.token_slots)
    by_slot = [select(part, groups.slot_tokens) for part in parts] if has_filler else parts
    for number, (group, *rows) in enumerate(zip(groups.shapes, *map(groups.split, by_slot), strict=True)):
        if number not in mask.group_masks and _needs_mask(group, mask):
            mask.group_masks[number] = _group_mask(groups.split(groups.slot_places)[number], group, mask)
        rows = [part.transpose(1, 2) for part in rows]
        attended.append(dense(rows, mask.group_masks.get(number), mask.window.causal).flatten(0, 1))
    joined = torch.cat(attended) if len(attended) > 1 else attended[0]
    return select(joined, groups.token_slots) if has_filler else joined


def _needs_mask(group: Group, mask: LineMask) -> bool:
    """A causal query never reaches the padding on its right."""
    wanted = group.tokens if mask.window.causal else group.rows * group.width
    return group.real != wanted or mask.window.limits(group.width)


def _group_mask(places: torch.Tensor, group: Group, mask: LineMask) -> torch.Tensor:
    """Which keys each query of a group sees, from the (rows, width) places of its slots."""
    allowed = select(mask.padded_mask.flatten(), places).ne(0)[:, None, None]
    has_gaps = group.real != group.tokens
    if mask.window.causal or mask.window.limits(mask.padded_mask.shape[1] if has_gaps else group.width):
        columns = places[:, None, None] if has_gaps else torch.arange(group.width, device=places.device)[None]
        allowed = allowed & mask.window.allows(columns - columns.mT).to(allowed.device)
    return allowed


def _over_padded_rows(dense: Attend, parts: list[torch.Tensor], mask: LineMask) -> torch.Tensor:
    """Right for any layout. Groups differ in number from batch to batch, and each number would be compiled anew."""
    layout, allowed = mask.layout, mask.padded_mask.ne(0)[:, None, None]
    if mask.window != FULL:
        columns = torch.arange(allowed.shape[-1], device=allowed.device)
        allowed = allowed & mask.window.allows(columns - columns[:, None])
    return layout.gather(dense([layout.scatter(part).transpose(1, 2) for part in parts], allowed, False))


def _sdpa(options: Arguments, parts: list[torch.Tensor], allowed: torch.Tensor | None, causal: bool) -> torch.Tensor:
    query, key, value = parts
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1 and not query.is_cpu:  # Only flash attention takes grouped keys there, and it takes no mask.
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    mask, dropout = None if allowed is None else allowed.to(query.device), options.get("dropout") or 0.0
    named: Arguments = {"scale": options.get("scaling"), "enable_gqa": query.shape[1] != key.shape[1]}
    attended = scaled_dot_product_attention(query, key, value, mask, dropout, mask is None and causal, **named)
    return attended.transpose(1, 2)


def _eager(
    module: nn.Module, options: Arguments, parts: list[torch.Tensor], allowed: torch.Tensor | None, causal: bool
) -> torch.Tensor:
    query, scores = parts[0], None
    if allowed is None and causal:
        allowed = query.new_ones(1, 1, query.shape[2], query.shape[2], dtype=torch.bool).tril()
    if allowed is not None:
        scores = torch.where(allowed.to(query.device), query.new_zeros(()), torch.finfo(query.dtype).min)
    attended: torch.Tensor = upstream.eager_attention_of(type(module))(module, *parts, scores, **options)[0]
    return attended


@uncompiled
def _flash(module: nn.Module, parts: list[torch.Tensor], layout: Layout, options: Arguments) -> torch.Tensor:
    """The model's own flash attention, told where the rows begin."""
    device, flash = parts[0].device, AttentionInterface()[upstream.attention_name(module.config)]
    rows: Arguments = {"cu_seq_lens_q": layout.cu_seqlens_q.to(device), "cu_seq_lens_k": layout.cu_seqlens_k.to(device)}
    rows |= {"max_length_q": layout.max_seqlen_q, "max_length_k": layout.max_seqlen_k}
    attended: torch.Tensor = flash(module, *(part.transpose(0, 1)[None] for part in parts), None, **options | rows)[0]
    return attended


AttentionInterface.register(_NAME, attend)
AttentionMaskInterface.register(_NAME, _make_mask)
