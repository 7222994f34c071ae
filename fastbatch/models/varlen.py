"""torch's variable-length attention kernel, where it serves and has shown that it is right."""

import functools
import inspect
import warnings
from importlib import import_module
from importlib.util import find_spec

import torch
from torch.nn.functional import scaled_dot_product_attention

from fastbatch.models.call import Arguments
from fastbatch.models.compiling import constant
from fastbatch.models.outputs import agree
from fastbatch.models.scratch import own_graph
from fastbatch.models.window import UNLIMITED, Window

_MODULE = "torch.nn.attention.varlen"
DEVICES = ("cuda",) if find_spec(_MODULE) else ()
# torch 2.11's kernel takes grouped keys unasked, and has no such argument.
TAKES_ENABLE_GQA = bool(DEVICES) and "enable_gqa" in inspect.signature(import_module(_MODULE).varlen_attn).parameters
_DTYPES = (torch.float16, torch.bfloat16)
_TRIAL_OFFSETS = (0, 19, 26, 27)
_TRIAL_WINDOW = 3


def serves(parts: list[torch.Tensor], window: Window) -> bool:
    """For (tokens, heads, size) tensors."""
    query, key, value = parts
    device, dtype = query.device, _dtype_of(value)
    if device.type not in DEVICES or dtype not in _DTYPES or query.shape[-1] != value.shape[-1]:
        return False
    return _is_trusted(device, dtype, query.shape[1], key.shape[1], query.shape[2], window.left, window.right)


@constant
def _is_trusted(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int, *window: int) -> bool:
    return passes_trial(device, dtype, heads, key_heads, size, Window(*(min(side, _TRIAL_WINDOW) for side in window)))


def attend(
    parts: list[torch.Tensor],
    cu_seqlens: tuple[torch.Tensor, torch.Tensor],
    max_seqlens: tuple[int, int],
    scale: float | None,
    window: Window,
) -> torch.Tensor:
    """Each pair is of the queries and of the keys."""
    from torch.nn.attention.varlen import varlen_attn

    # Under autocast, rotary embeddings leave queries and keys in float32.
    query, key, value = (part.to(_dtype_of(parts[2])) for part in parts)
    cu_seqlens_q, cu_seqlens_k = (offsets.to(query.device) for offsets in cu_seqlens)
    grouped: Arguments = {"enable_gqa": query.shape[1] != key.shape[1]} if TAKES_ENABLE_GQA else {}
    attended = varlen_attn(
        query, key, value, cu_seqlens_q, cu_seqlens_k, *max_seqlens, scale=scale, window_size=(*window,), **grouped
    )
    assert isinstance(attended, torch.Tensor)
    return attended


def _dtype_of(value: torch.Tensor) -> torch.dtype:
    kind = value.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype


@functools.cache
def passes_trial(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int, window: Window
) -> bool:
    """Compares outputs and gradients with plain attention's. The model's own check is too short to reach a window."""
    generator, tokens = torch.Generator().manual_seed(0), _TRIAL_OFFSETS[-1]
    with own_graph(), torch.autocast(device.type, enabled=False):
        *parts, pull = (
            torch.randn(tokens, count, size, generator=generator).to(device, dtype).requires_grad_()
            for count in (heads, key_heads, key_heads, heads)
        )
        cu_seqlens, scale = torch.tensor(_TRIAL_OFFSETS, dtype=torch.int32, device=device), 1.5 / size**0.5
        columns = torch.arange(tokens, device=device)
        rows = torch.bucketize(columns, cu_seqlens, right=True)
        allowed = (rows == rows[:, None]) & window.allows(columns - columns[:, None])
        query, key, value = (part.float().transpose(0, 1) for part in parts)
        plain = scaled_dot_product_attention(query, key, value, allowed, scale=scale, enable_gqa=True).transpose(0, 1)
        expected = [plain, *torch.autograd.grad(plain, parts, pull.float())]
        try:
            attended = attend(parts, (cu_seqlens, cu_seqlens), (_TRIAL_OFFSETS[1], _TRIAL_OFFSETS[1]), scale, window)
            found = [attended, *torch.autograd.grad(attended, parts, pull)]
        except (RuntimeError, TypeError, ValueError):
            return False  # It is not built for this device or head size, or is of an older torch.
        tolerance = 4 * torch.finfo(dtype).eps
        if all(agree(a, b, tolerance) for a, b in zip(found, expected, strict=True)):
            return True
    which = "" if window.left == UNLIMITED else " with a window"
    warnings.warn(f"torch's varlen_attn gives wrong results here{which}, so fastbatch uses SDPA.", stacklevel=1)
    return False
