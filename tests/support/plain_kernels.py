"""Plain-torch functions with the contracts of CUDA's variable-length kernels. They refuse what those would."""

import inspect
import warnings
from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch

from fastbatch.models.attention import varlen

HALF = torch.float16, torch.bfloat16


def rows_of(query, key, value, bounds, key_bounds, longest, scale, window, softcap=0.0):
    """Each row's slices of (tokens, heads, size) tensors, its parts, and its weights. -1 is no limit to the window."""
    assert query.dtype == key.dtype == value.dtype and query.shape[1] % key.shape[1] == 0
    assert query.ndim == 3 and all(part.stride(-1) == 1 for part in (query, key, value))
    for offsets, part, most in zip((bounds, key_bounds), (query, key), longest, strict=True):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous() and offsets.diff().min() > 0
        assert (offsets[0], offsets[-1]) == (0, len(part)) and most >= offsets.diff().max()
    left, right = (len(key) if side in (-1, None) else side for side in window)
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    for queries, keys in zip(pairwise(bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        q, k, v = (
            x[slice(*ends)].transpose(0, 1).float() for x, ends in ((query, queries), (key, keys), (value, keys))
        )
        scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        distance = torch.arange(k.shape[1]) - torch.arange(k.shape[1])[-q.shape[1] :, None]  # The ends are aligned.
        weights = scores.masked_fill((distance < -left) | (distance > right), -torch.inf).softmax(-1)
        yield slice(*queries), (q, k, v), weights


def dropout_masks(dropout, seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda weights: (torch.rand(weights.shape, generator=generator) >= dropout) / (1 - dropout)


def forward(query, *arguments, dropout=0.0, seed=0):
    kept = dropout_masks(dropout, seed)
    with torch.autocast("cpu", enabled=False):
        rows = [(weights * kept(weights) @ v).transpose(0, 1) for _, (_, _, v), weights in rows_of(query, *arguments)]
    return torch.cat(rows).to(query.dtype)


def backward(pull, query, key, value, bounds, key_bounds, longest, scale, window, dropout=0.0, seed=0):
    """By hand, since an operator's kernel runs below autograd."""
    kept, rows = dropout_masks(dropout, seed), []
    with torch.autocast("cpu", enabled=False):
        for queries, (q, k, v), weights in rows_of(query, key, value, bounds, key_bounds, longest, scale, window):
            own, mask = pull[queries].transpose(0, 1).float(), kept(weights)
            of_weights = own @ v.mT * mask
            of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scale
            rows.append((of_scores @ k, of_scores.mT @ q, (weights * mask).mT @ own))
    joined = (torch.cat(parts, 1).transpose(0, 1) for parts in zip(*rows, strict=True))
    return tuple(
        torch.empty_like(like).copy_(x.unflatten(1, (like.shape[1], -1)).sum(2))
        for x, like in zip(joined, (query, key, value), strict=True)
    )


def flash_forward(
    query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, return_debug_mask, *, scale=None,
    window_size_left=None, window_size_right=None,
):  # fmt: skip
    if query.dtype not in HALF or query.shape[2] % 8 or query.shape[2] > 256 or value.shape[2] != query.shape[2]:
        raise RuntimeError("FlashAttention does not support these inputs")
    seed, window = (
        int(torch.randint(2**31, ())) if dropout_p else 0,
        (window_size_left, 0 if is_causal else window_size_right),
    )
    rows = cum_seq_q, cum_seq_k, (max_q, max_k)
    attended = torch.empty_like(query).copy_(
        forward(query, key, value, *rows, scale, window, dropout=dropout_p, seed=seed)
    )
    state = torch.tensor([seed, 0], dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return attended, torch.zeros(query.shape[1], len(query)), *state, query.new_empty(0)


def flash_backward(
    grad_out, query, key, value, out, logsumexp, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, rng_state,
    unused, *, scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    rows, window = (cum_seq_q, cum_seq_k, (max_q, max_k)), (window_size_left, 0 if is_causal else window_size_right)
    return backward(grad_out, query, key, value, *rows, scale, window, dropout_p, rng_state.tolist()[0])


def efficient_forward(
    query, key, value, bias, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, custom_mask_type,
    compute_log_sumexp=False, *, scale=None,
):  # fmt: skip
    """Its dropout is not to be used with offsets, and its derivative has no window."""
    assert query.ndim == 4 and len(query) == 1 and query.shape[2] == key.shape[2] and query.shape[3] % 8 == 0
    assert bias is None and not dropout_p and custom_mask_type in (0, 2) and compute_log_sumexp
    rows, window = (cu_seqlens_q, cu_seqlens_k, (max_seqlen_q, max_seqlen_k)), (-1, 0 if custom_mask_type else -1)
    attended = forward(query[0], key[0], value[0], *rows, scale, window)[None]
    sums = torch.zeros(len(cu_seqlens_q) - 1, query.shape[2], -(-max_seqlen_q // 32) * 32)
    return attended, sums, torch.tensor(0), torch.tensor(0), max_seqlen_q, max_seqlen_k


def efficient_backward(
    grad_out_, query, key, value, bias, out, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, logsumexp,
    dropout_p, philox_seed, philox_offset, custom_mask_type, bias_requires_grad, *, scale=None,
):  # fmt: skip
    rows, window = (cu_seqlens_q, cu_seqlens_k, (max_seqlen_q, max_seqlen_k)), (-1, 0 if custom_mask_type else -1)
    if max_seqlen_q > query.shape[1] or max_seqlen_k > key.shape[1]:
        raise RuntimeError("Invalid max_seqlen")
    gradients = backward(grad_out_[0], query[0], key[0], value[0], *rows, scale, window)
    return *(gradient[None] for gradient in gradients), torch.empty(())


OPERATORS = {
    "flash_forward": "_flash_attention_forward",
    "flash_backward": "_flash_attention_backward",
    "efficient_forward": "_efficient_attention_forward",
    "efficient_backward": "_efficient_attention_backward",
}


@contextmanager
def registered(notes=True, **instead):
    """As the CPU's kernels of the real operators, whose schemas and derivatives then run.

    Gives a list that gets each call's name and arguments.
    """
    library, calls = torch.library.Library("aten", "IMPL"), []

    def noting(name, kernel):
        signature = inspect.signature(globals()[name])

        def noted(*args, **kwargs):
            calls.append((name, signature.bind(*args, **kwargs).arguments))
            return kernel(*args, **kwargs)

        return noted if notes else kernel

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, operator in OPERATORS.items():
            library.impl(operator, noting(name, instead.get(name, globals()[name])), "CPU")
    try:
        with mock.patch.object(varlen, "DEVICES", ("cpu",)):
            yield calls
    finally:
        library._destroy()


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
):
    assert not dropout_p and q.dtype in HALF
    window = window_size[0], 0 if causal else window_size[1]
    return forward(q, k, v, cu_seqlens_q, cu_seqlens_k, (max_seqlen_q, max_seqlen_k), softmax_scale, window, softcap)


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    rows, width = q.shape[:2]
    bounds, parts = torch.arange(rows + 1, dtype=torch.int32) * width, [part.flatten(0, 1) for part in (q, k, v)]
    options = dropout_p, softmax_scale, causal, window_size, softcap
    return flash_attn_varlen_func(*parts, bounds, bounds, width, width, *options).unflatten(0, (rows, width))
