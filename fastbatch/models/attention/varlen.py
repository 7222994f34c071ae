"""torch's variable-length attention kernels, and which of them serves a call."""

from typing import NamedTuple

import torch
from torch.backends.cuda import flash_sdp_enabled, is_flash_attention_available, mem_efficient_sdp_enabled
from torch.nn.functional import pad

from fastbatch.models.known import upstream
from fastbatch.models.layout.line import Layout
from fastbatch.models.layout.window import FULL, UNLIMITED, Window
from fastbatch.models.patching.compiling import constant

# ROCm has other kernels behind the same operators, and we have not read those.
DEVICES = () if torch.version.hip else ("cuda",)
HALF = torch.float16, torch.bfloat16
# Both kernels want a head's size to be a multiple of this.
_ALIGNMENT = 8
_AMPERE = 8, 0
# On these, flash attention has no backward pass for heads of 193 to 224, nor with dropout for larger ones.
_LITTLE_SHARED_MEMORY = (8, 6), (8, 7), (8, 9), (12, 0), (12, 1)
# The efficient kernel's name for a causal mask whose last query sees the last key.
_CAUSAL_FROM_THE_END = 2


class Kernel(NamedTuple):
    """Flash attention or the memory-efficient kernel, with all of a call that is the same for like layers."""

    is_flash: bool
    dtype: torch.dtype
    # Where each row's queries and keys begin, and bounds on how many a row has.
    rows: tuple[torch.Tensor, torch.Tensor, int, int]
    window: Window
    # Of a head of the queries and of the values, and what both are padded to.
    size: int
    value_size: int
    aligned: int

    def attend(self, parts: list[torch.Tensor], scale: float | None, dropout: float) -> torch.Tensor:
        """Takes and gives (tokens, heads, size) tensors."""
        is_flash, dtype, rows, window, size, value_size, aligned = self
        left, right = window.left, window.right  # torch 2.11 cannot compile the unpacking of a constant.
        # Under autocast, rotary embeddings leave queries and keys in float32.
        parts = [part if part.dtype == dtype else part.to(dtype) for part in parts]
        if not size == value_size == aligned:
            parts = [pad(part, (0, aligned - part.size(2))) for part in parts]
        scale, is_causal = size**-0.5 if scale is None else scale, right == 0 and left == UNLIMITED
        if is_flash:
            attended: torch.Tensor = upstream.flash_attention(
                *parts, *rows, dropout, is_causal, False, scale=scale, window_size_left=left, window_size_right=right
            )[0]
        else:
            query, key, value = parts
            if (repeats := query.shape[1] // key.shape[1]) > 1:
                key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
            line, mask = (query[None], key[None], value[None]), _CAUSAL_FROM_THE_END if is_causal else 0
            attended = upstream.efficient_attention(*line, None, *rows, 0.0, mask, True, scale=scale)[0].squeeze(0)
        return attended if value_size == aligned else attended.narrow(2, 0, value_size)


def kernel_for(parts: list[torch.Tensor], layout: Layout, window: Window, has_dropout: bool) -> Kernel | None:
    """Chooses the kernel for these (1, heads, tokens, size) tensors. None if neither serves."""
    query, _, value = parts
    device, dtype = query.device, value.dtype
    if (kind := device.type) not in DEVICES or dtype == torch.float64:
        return None
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else dtype
    # Graphs keep the window, so that every size of line runs the kernel that the first one was checked with.
    is_graph = layout.is_replayed or torch.compiler.is_compiling()
    if window.left != UNLIMITED and not is_graph and not window.limits(layout.max_seqlen_k):
        window = Window(UNLIMITED, 0) if window.causal else FULL
    size, value_size = int(query.size(3)), int(value.size(3))
    aligned = -(-max(size, value_size) // _ALIGNMENT) * _ALIGNMENT
    is_flash = has_flash(device, dtype, aligned, has_dropout)
    # The efficient kernel's backward pass forgets a window, and draws another dropout mask than its forward pass.
    # It cannot be compiled either: in torch 2.13 its meta function lacks an argument.
    is_plain = not has_dropout and window.left == UNLIMITED and window.right in (0, UNLIMITED)
    if not is_flash and not (is_plain and not torch.compiler.is_compiling() and _has_efficient(device, dtype)):
        return None
    offsets = layout.cu_seqlens_q.to(device), layout.cu_seqlens_k.to(device)  # A model may be spread over several.
    rows = *offsets, layout.max_seqlen_q, layout.max_seqlen_k
    return Kernel(is_flash, dtype, rows, window, size, value_size, aligned)


@constant
def has_flash(device: torch.device, dtype: torch.dtype, head_size: int = 64, has_dropout: bool = False) -> bool:
    """Whether flash attention is built for these. A user turns it off, as for second derivatives, by `sdpa_kernel`."""
    capability = _capability(device)
    if capability in _LITTLE_SHARED_MEMORY and head_size > 192 and (head_size <= 224 or has_dropout):
        return False
    fits = dtype in HALF and capability >= _AMPERE and head_size <= 256
    return fits and flash_sdp_enabled() and (device.type != "cuda" or is_flash_attention_available())


def _has_efficient(device: torch.device, dtype: torch.dtype) -> bool:
    return mem_efficient_sdp_enabled() and (dtype != torch.bfloat16 or _capability(device) >= _AMPERE)


def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else _AMPERE
