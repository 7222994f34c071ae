"""Attention over a line of rows, in which no row sees another."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from fastbatch.models import upstream, varlen
from fastbatch.models.call import Arguments, Forward
from fastbatch.models.compiling import uncompiled
from fastbatch.models.layout import chosen, spread
from fastbatch.models.masks import UNLIMITED, RowMask, Unsupported, row_mask
from fastbatch.models.patch import Patch

NAME = "fastbatch_rows"
_KNOWN_TENSORS = ("position_ids", "cache_position", "s_aux")
# Takes (rows, heads, width, size) tensors, the keys that each query sees, and without those whether it is causal.
Attend = Callable[[list[torch.Tensor], torch.Tensor | None, bool], torch.Tensor]


def attend_rows(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Takes (1, heads, tokens, size) tensors and gives (1, tokens, heads, size), as transformers' own do.

    torch.compile can trace this without a break, and meets no number of the layout but as a tensor's size.
    """
    mask, compiling = attention_mask, torch.compiler.is_compiling()
    if not isinstance(mask, RowMask) or not query.shape[2] == key.shape[2] == mask.places.shape[0]:
        raise Unsupported("its attention is neither full nor a sliding window over its own tokens")
    line = mask.line
    for name, option in options.items():
        if isinstance(option, torch.Tensor) and name not in _KNOWN_TENSORS and name not in line.passed:
            raise Unsupported(f"its attention takes {name}")
    use_kernel, is_flash = line.use_kernel and line.layout.solid, "flash" in line.stock_attention
    if use_kernel and is_flash and not compiling:
        return _flash(module, query, key, value, mask, options), None

    parts = [part.squeeze(0).transpose(0, 1) for part in (query, key, value)]
    beyond_sdpa = options.get("softcap") is not None or options.get("s_aux") is not None
    eager = line.stock_attention == "eager" or (beyond_sdpa and line.stock_attention != "sdpa")
    if use_kernel and not eager and not options.get("dropout") and varlen.serves(parts, mask.reach):
        longest = line.mask.shape[1] if compiling else line.layout.groups[0].width
        return varlen.attend(parts, mask.bounds, longest, options.get("scaling"), mask.reach)[None], None

    attend = partial(_eager, module, options) if eager else partial(_sdpa, options)
    by_token = _over_padded_rows(attend, parts, mask) if compiling else _over_groups(attend, parts, mask)
    if is_flash and not line.layout.solid:  # It leaves masked queries out, as well as masked keys.
        by_token = by_token * chosen(line.mask.flatten().ne(0), mask.places).to(by_token)[:, None, None]
    return by_token[None], None


@uncompiled
def _over_groups(attend: Attend, parts: list[torch.Tensor], mask: RowMask) -> torch.Tensor:
    layout, attended = mask.line.layout, []
    if layout.slots != layout.tokens:
        parts = [chosen(part, layout.indices.tokens) for part in parts]
    for group, *own in zip(layout.groups, *map(layout.grouped, parts), strict=True):
        allowed = None if mask.is_plain(group) else mask.allowed(group)
        attended.append(attend([part.transpose(1, 2) for part in own], allowed, mask.reach.causal).flatten(0, 1))
    return layout.ungrouped(attended)


def _over_padded_rows(attend: Attend, parts: list[torch.Tensor], mask: RowMask) -> torch.Tensor:
    """Groups differ in number from batch to batch, and each number would be compiled anew."""
    real = mask.line.mask.ne(0)
    allowed = real[:, None, None]
    if mask.reach != (UNLIMITED, UNLIMITED):
        columns = torch.arange(real.shape[1], device=real.device)
        allowed = allowed & mask.reach.allows(columns - columns[:, None])
    padded = [spread(part, mask.places, real.shape).transpose(1, 2) for part in parts]
    return chosen(attend(padded, allowed, False).flatten(0, 1), mask.places)


def _sdpa(options: Arguments, parts: list[torch.Tensor], allowed: torch.Tensor | None, causal: bool) -> torch.Tensor:
    query, key, value = parts
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1 and not query.is_cpu:  # Only flash attention takes grouped keys there, and it takes no mask.
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    mask, dropout = None if allowed is None else allowed.to(query.device), options.get("dropout") or 0.0
    own: Arguments = {"scale": options.get("scaling"), "enable_gqa": query.shape[1] != key.shape[1]}
    return scaled_dot_product_attention(query, key, value, mask, dropout, mask is None and causal, **own).transpose(
        1, 2
    )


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
def _flash(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: RowMask,
    options: Arguments,
) -> torch.Tensor:
    name, longest, bounds = mask.line.stock_attention, mask.line.layout.groups[0].width, mask.bounds.to(query.device)
    lengths = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
    flash: Forward = AttentionInterface()[name]
    with upstream.attention_named(name, [module.config]):  # It finds its kernel by that name.
        attended: torch.Tensor = flash(module, query, key, value, None, **options | lengths)[0]
    return attended


class AttentionPatch(Patch):
    """Gradient checkpointing runs a layer again after the backbone has returned, and its config is as it was."""

    def as_forward(self) -> object:
        """torch.compile knows a method by its code but an object by its identity, and would compile each layer."""
        return self.__call__

    def __call__(self, *args: object, **kwargs: object) -> Any:
        config = self.module.config
        if upstream.attention_name(config) != NAME and any(isinstance(v, RowMask) for v in (*args, *kwargs.values())):
            with upstream.attention_named(NAME, [config]):
                return self.stock(*args, **kwargs)
        return self.stock(*args, **kwargs)


AttentionInterface.register(NAME, attend_rows)
AttentionMaskInterface.register(NAME, row_mask)
