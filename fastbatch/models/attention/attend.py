"""Attention over a line of rows, in which no row sees another."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from fastbatch.models.attention import dense, varlen
from fastbatch.models.attention.cudnn import without_cudnn
from fastbatch.models.attention.line_mask import NAME, LineMask
from fastbatch.models.known import upstream
from fastbatch.models.known.call import Arguments, Forward, Unsupported
from fastbatch.models.layout.line import Layout, select
from fastbatch.models.patching.patch import PATCH, ForwardPatch, needs_patch
from fastbatch.models.patching.view import View

_KNOWN_TENSORS = ("position_ids", "cache_position", "s_aux")
NOT_CAUSAL = "its tokens see later ones"


class PatchedAttention(ForwardPatch):
    """An attention module takes `attend` for a call that has a `LineMask`, and is the stock module for any other."""

    role = "attention"

    def forget(self) -> None:
        super().forget()
        # For "groups". It holds for every call, so that a layer that checkpointing runs again takes the same kernel.
        self.avoids_cudnn = False

    def make_forward(self, stock: Forward) -> Forward:
        inherits = "forward" not in vars(self.module)

        def forward(module: Any, /, *args: object, **kwargs: object) -> Any:
            function = module.__class__.forward if inherits else stock  # torch.compile can trace this.
            for value in (*args, *kwargs.values()):
                if type(value) is LineMask:
                    config = View(module.config, **{upstream.ATTENTION: NAME})
                    children = upstream.children_of(module)  # A view is slow to find what it does not hold.
                    return function(View(module, config=config, **children), *args, **kwargs)
            if getattr(getattr(module, PATCH, None), "avoids_cudnn", False):
                with without_cudnn():
                    return function(module, *args, **kwargs)
            return function(module, *args, **kwargs)

        return forward


def patch_attention(backbone: nn.Module) -> None:
    uses_sdpa = upstream.attention_name(backbone.config) == "sdpa"
    for module in backbone.modules():
        is_ours = upstream.may_look_up_attention(module) or (uses_sdpa and upstream.is_innermost_attention(module))
        if is_ours and needs_patch(module):
            PatchedAttention(module)


def attend(
    view: View, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Takes (1, heads, tokens, size) tensors and gives (1, tokens, heads, size), as transformers' own do.

    torch.compile can trace this without a break.
    """
    module, mask, parts = view.viewed, attention_mask, [query, key, value]
    if not isinstance(mask, LineMask) or not query.shape[2] == key.shape[2] == mask.layout.gather_index.shape[0]:
        raise Unsupported("its attention is neither full nor a sliding window over its own tokens")
    for name, option in options.items():
        if isinstance(option, torch.Tensor) and name not in _KNOWN_TENSORS and name not in mask.passed:
            raise Unsupported(f"its attention takes {name}")
    layout, stock = mask.layout, mask.stock
    if layout.key_index is not None and not mask.window.causal:
        raise Unsupported(NOT_CAUSAL)
    beyond_sdpa = options.get("softcap") is not None or options.get("s_aux") is not None
    if beyond_sdpa and "flex" in stock:  # Eager attention would take far more memory.
        raise Unsupported("its flex attention has a soft cap or sinks")
    eager = stock == "eager" or (beyond_sdpa and stock != "sdpa")
    if mask.use_kernel and "flash" in stock and (beyond_sdpa or not torch.compiler.is_compiling()):
        return _flash(module, _with_own_keys(parts, layout), layout, options), None
    dropout = options.get("dropout") or 0.0
    if mask.use_kernel and not eager and (kernel := _kernel_of(parts, mask, dropout > 0)) is not None:
        # A saved call would not draw its dropout again, so the layer's later draws would differ.
        with nullcontext() if dropout else upstream.saved_like_sdpa():
            return kernel.attend(_with_own_keys(parts, layout), options.get("scaling"), dropout).unsqueeze(0), None

    if layout.is_replayed:
        raise Unsupported("no variable-length kernel serves its attention")
    function = partial(dense.eager, module, options) if eager else partial(dense.sdpa, options)
    attended = dense.over_rows(function, parts, mask)
    if "flash" in stock and layout.has_gaps:  # It leaves masked queries out, as well as masked keys.
        attended = attended * layout.gather(mask.padded_mask).ne(0).to(attended)[:, None, None]
    return attended, None


def _kernel_of(parts: list[torch.Tensor], mask: LineMask, has_dropout: bool) -> varlen.Kernel | None:
    """Chooses a kernel once for the like layers of a pass. That takes the host about as long as the call."""
    if torch.compiler.is_compiling():
        return varlen.kernel_for(parts, mask.layout, mask.window, has_dropout)
    query, _, value = parts
    kind = query.shape, value.shape, value.dtype, value.device, torch.is_autocast_enabled(), has_dropout
    if kind not in mask.kernels:
        mask.kernels[kind] = varlen.kernel_for(parts, mask.layout, mask.window, has_dropout)
    return mask.kernels[kind]


def _with_own_keys(parts: list[torch.Tensor], layout: Layout) -> list[torch.Tensor]:
    """Orders the parts by token, with keys and values in the order that `cu_seqlens_k` counts them."""
    parts, index = dense.by_tokens(parts), layout.key_index
    return parts if index is None else [parts[0], select(parts[1], index), select(parts[2], index)]


def _flash(module: nn.Module, parts: list[torch.Tensor], layout: Layout, options: Arguments) -> torch.Tensor:
    """Calls the model's own flash attention, told where the rows begin."""
    device, flash = parts[0].device, AttentionInterface()[upstream.attention_name(module.config)]
    rows: Arguments = {"cu_seq_lens_q": layout.cu_seqlens_q.to(device), "cu_seq_lens_k": layout.cu_seqlens_k.to(device)}
    rows |= {"max_length_q": layout.max_seqlen_q, "max_length_k": layout.max_seqlen_k}
    attended: torch.Tensor = flash(module, *(part.transpose(0, 1)[None] for part in parts), None, **options | rows)[0]
    return attended


AttentionInterface.register(NAME, attend)
