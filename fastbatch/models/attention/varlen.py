"""torch's variable-length attention kernels, each where it serves and has shown that it is right."""

import functools
from typing import Any, NamedTuple

import torch
from torch.backends.cuda import flash_sdp_enabled, mem_efficient_sdp_enabled
from torch.nn.functional import pad

from fastbatch.common.log import warn
from fastbatch.models.known import upstream
from fastbatch.models.known.outputs import agree
from fastbatch.models.layout.line import Layout
from fastbatch.models.layout.window import FULL, UNLIMITED, Window
from fastbatch.models.patching.compiling import constant
from fastbatch.models.patching.scratch import own_graph, random_state_kept

DEVICES = ("cuda",)
HALF = torch.float16, torch.bfloat16
FLASH, EFFICIENT = "flash", "memory-efficient"
# Both kernels want a head's size to be a multiple of this.
_ALIGNMENT = 8
_LARGEST_FLASH_HEAD, _AMPERE = 256, (8, 0)
# The efficient kernel's name for a causal mask whose last query sees the last key.
_CAUSAL_FROM_THE_END = 2
# A bound may be past the longest row, but the efficient kernel refuses one past the whole line.
_TRIAL_QUERIES, _TRIAL_KEYS, _TRIAL_BOUND = (0, 19, 26, 27), (0, 19, 29, 32), 24
_TRIAL_WINDOW, _TRIAL_DROPOUT = 3, 0.5


class Rows(NamedTuple):
    """Where each row's queries and keys begin, and bounds on how many a row has."""

    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class _Case(NamedTuple):
    """What a trial is true of."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    size: int
    value_size: int
    has_more_keys: bool
    has_dropout: bool
    left: int
    right: int


class Kernel(NamedTuple):
    """All of a call that is the same for like layers of one pass."""

    name: str
    dtype: torch.dtype
    rows: Rows
    window: Window
    # Of a head of the queries and of the values, and what both are padded to.
    size: int
    value_size: int
    aligned: int

    def attend(self, parts: list[torch.Tensor], scale: float | None, dropout: float) -> torch.Tensor:
        """Takes and gives (tokens, heads, size) tensors."""
        name, dtype, rows, window, size, value_size, aligned = self
        left, right = window.left, window.right  # torch 2.11 cannot compile the unpacking of a constant.
        # Under autocast, rotary embeddings leave queries and keys in float32.
        parts = [part if part.dtype == dtype else part.to(dtype) for part in parts]
        if not size == value_size == aligned:
            parts = [pad(part, (0, aligned - part.size(2))) for part in parts]
        scale, is_causal = size**-0.5 if scale is None else scale, right == 0 and left == UNLIMITED
        if name == FLASH:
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
    """For (1, heads, tokens, size) tensors. None if no kernel serves."""
    query, key, value = parts
    device, dtype = query.device, value.dtype
    if (kind := device.type) not in DEVICES or dtype == torch.float64:
        return None
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else dtype
    # Graphs keep the window, so that no size of line needs another trial.
    is_graph = layout.is_replayed or torch.compiler.is_compiling()
    if window.left != UNLIMITED and not is_graph and not window.limits(layout.max_seqlen_k):
        window = Window(UNLIMITED, 0) if window.causal else FULL
    heads, sizes = (int(query.size(1)), int(key.size(1))), (int(query.size(3)), int(value.size(3)))
    sides = min(window.left, _TRIAL_WINDOW), min(window.right, _TRIAL_WINDOW)
    case = device, dtype, *heads, *sizes, layout.key_index is not None, has_dropout, *sides
    if (name := _name_for(torch.compiler.is_compiling(), *case)) is None:
        return None
    offsets = layout.cu_seqlens_q.to(device), layout.cu_seqlens_k.to(device)  # A model may be spread over several.
    return _kernel(name, dtype, Rows(*offsets, layout.max_seqlen_q, layout.max_seqlen_k), window, *sizes)


def _kernel(name: str, dtype: torch.dtype, rows: Rows, window: Window, size: int, value_size: int) -> Kernel:
    return Kernel(name, dtype, rows, window, size, value_size, -(-max(size, value_size) // _ALIGNMENT) * _ALIGNMENT)


@constant
def _name_for(is_compiling: bool, *case: object) -> str | None:
    """A user turns kernels off, as for second derivatives, by `sdpa_kernel`.

    The efficient one's backward pass cannot be compiled: in torch 2.13 its meta function lacks an argument.
    """
    return trusted_kernel(case, flash_sdp_enabled(), mem_efficient_sdp_enabled() and not is_compiling)


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether flash attention is built for these. Its trial has the last word."""
    return dtype in HALF and (device.type != "cuda" or torch.cuda.get_device_capability(device) >= _AMPERE)


@functools.cache
def trusted_kernel(fields: tuple[Any, ...], allows_flash: bool, allows_efficient: bool) -> str | None:
    case = _Case(*fields)
    fits_flash = has_flash(case.device, case.dtype) and max(case.size, case.value_size) <= _LARGEST_FLASH_HEAD
    if allows_flash and fits_flash and _passes_trial(FLASH, case):
        return FLASH
    # Its backward pass forgets a window, and with offsets it draws another dropout mask than its forward pass.
    fits_efficient = not case.has_dropout and case.left == UNLIMITED and case.right in (0, UNLIMITED)
    return EFFICIENT if allows_efficient and fits_efficient and _passes_trial(EFFICIENT, case) else None


def _passes_trial(kernel: str, case: _Case) -> bool:
    """The model's own check has no dropout and no backward pass, and is too short to reach a window."""
    exactly = functools.partial(torch.autocast, enabled=False)
    with own_graph(), upstream.unwatched(), exactly(case.device.type), exactly("cpu"):
        try:
            if _Trial(kernel, case).is_passed():
                return True
        except (RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return False  # It is not built for this device, this head size or dropout.
    extras = ("a window", case.left != UNLIMITED), ("dropout", case.has_dropout)
    which = " and ".join(name for name, is_there in extras if is_there)
    warn(f"torch's {kernel} attention gives wrong results here{which and f' with {which}'}, so it is not used.")
    return False


class _Trial:
    """A kernel's outputs and gradients on a few rows, against plain attention's on the CPU."""

    def __init__(self, kernel: str, case: _Case) -> None:
        self._case, window = case, Window(case.left, case.right)
        self._dropout, self._scale = _TRIAL_DROPOUT * case.has_dropout, 1.5 / case.size**0.5
        offsets = [_TRIAL_QUERIES, _TRIAL_KEYS if case.has_more_keys else _TRIAL_QUERIES]
        of_queries, of_keys = (torch.tensor(starts, dtype=torch.int32, device=case.device) for starts in offsets)
        rows = Rows(of_queries, of_keys, _TRIAL_BOUND, _TRIAL_BOUND)
        self._kernel = _kernel(kernel, case.dtype, rows, window, case.size, case.value_size)
        (query_rows, query_columns), (key_rows, key_columns) = map(_counted_from_the_end, offsets)
        self._allowed = (key_rows == query_rows[:, None]) & window.allows(key_columns - query_columns[:, None])

    def is_passed(self) -> bool:
        case, (queries, keys), generator = self._case, self._allowed.shape, torch.Generator().manual_seed(0)
        shapes = [(queries, case.heads, case.size), (keys, case.key_heads, case.size)]
        shapes += [(keys, case.key_heads, case.value_size), (queries, case.heads, case.value_size)]
        *parts, pull = (
            torch.randn(shape, generator=generator, device="cpu").to(case.dtype).requires_grad_() for shape in shapes
        )
        attended = self._attend(parts)
        results = [attended, *torch.autograd.grad(attended, parts, pull)]

        kept = self._kept(parts) if self._dropout else self._allowed
        query, key, value = (x.double().repeat_interleave(case.heads // x.shape[1], 1).transpose(0, 1) for x in parts)
        weights = (query @ key.mT * self._scale).masked_fill(~self._allowed, -torch.inf).softmax(2)
        plain = (weights * kept / (1 - self._dropout) @ value).transpose(0, 1)
        expected = [plain, *torch.autograd.grad(plain, parts, pull.double())]
        tolerance = max(4 * torch.finfo(case.dtype).eps, 1e-4)
        drops_its_share = abs(1 - kept[..., self._allowed].double().mean() - self._dropout) < 0.25
        return bool(drops_its_share) and all(agree(a, b, tolerance) for a, b in zip(results, expected, strict=True))

    def _attend(self, parts: list[torch.Tensor]) -> torch.Tensor:
        """Each call draws the same dropout mask, and leaves the run's random state as it was."""
        with random_state_kept(device := self._case.device):
            on_device = [part.to(device) for part in parts]
            return self._kernel.attend(on_device, self._scale, self._dropout).cpu()

    def _kept(self, parts: list[torch.Tensor]) -> torch.Tensor:
        """The (heads, queries, keys) that dropout leaves. Values that are unit vectors show each key's weight."""
        query, key, value = (part.detach() for part in parts)
        keys, size = len(key), value.shape[2]
        units = torch.eye(keys, -(-keys // size) * size, dtype=value.dtype, device="cpu").split(size, 1)
        weights = [self._attend([0 * query, key, unit[:, None].expand_as(value).contiguous()]) for unit in units]
        return torch.cat(weights, 2)[..., :keys].transpose(0, 1) != 0


def _counted_from_the_end(offsets: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's row and column. A row's last query stands at its last key."""
    bounds, tokens = torch.tensor(offsets, device="cpu"), torch.arange(offsets[-1], device="cpu")
    rows = torch.bucketize(tokens, bounds, right=True)
    return rows, tokens - bounds[rows]
