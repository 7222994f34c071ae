"""Plain-torch functions with the contracts of CUDA's variable-length kernels. They refuse what those would."""

from itertools import pairwise

import torch


def attend_by_row(query, key, value, bounds, key_bounds, longest, scale, window, softcap=0.0):
    """(tokens, heads, size) tensors. A side of the window is -1 where it has no limit."""
    assert query.dtype == key.dtype == value.dtype and query.dtype in (torch.float16, torch.bfloat16)
    assert query.ndim == 3 and all(part.stride(-1) == 1 for part in (query, key, value))
    for offsets, part, most in zip((bounds, key_bounds), (query, key), longest, strict=True):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous()
        assert (offsets[0], offsets[-1]) == (0, len(part)) and most >= offsets.diff().max()
    left, right = (len(key) if side == -1 else side for side in window)
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    rows = []
    for queries, keys in zip(pairwise(bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        q, k, v = (
            x[slice(*ends)].transpose(0, 1).float() for x, ends in ((query, queries), (key, keys), (value, keys))
        )
        scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        distance = torch.arange(k.shape[1]) - torch.arange(k.shape[1])[-q.shape[1] :, None]  # The ends are aligned.
        weights = scores.masked_fill((distance < -left) | (distance > right), -torch.inf).softmax(-1)
        rows.append((weights @ v.to(weights.dtype)).transpose(0, 1))
    return torch.cat(rows).to(query.dtype)


def varlen_attn(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size, enable_gqa):
    assert enable_gqa or query.shape[1] == key.shape[1]
    return attend_by_row(query, key, value, cu_seq_q, cu_seq_k, (max_q, max_k), scale, window_size)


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
    assert not dropout_p
    window = window_size[0], 0 if causal else window_size[1]
    return attend_by_row(
        q, k, v, cu_seqlens_q, cu_seqlens_k, (max_seqlen_q, max_seqlen_k), softmax_scale, window, softcap
    )


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    rows, width = q.shape[:2]
    bounds, parts = torch.arange(rows + 1, dtype=torch.int32) * width, [part.flatten(0, 1) for part in (q, k, v)]
    options = dropout_p, softmax_scale, causal, window_size, softcap
    return flash_attn_varlen_func(*parts, bounds, bounds, width, width, *options).unflatten(0, (rows, width))
