"""Holds a variable-length kernel's outputs and gradients against plain attention's, under the dropout that it drew."""

import torch
from families import relative

from fastbatch.models.attention import varlen
from fastbatch.models.layout.line import Layout
from fastbatch.models.layout.window import UNLIMITED, Window

# A bound may be past the longest row, but the efficient kernel refuses one past the whole line.
QUERIES, MORE_KEYS, BOUND = (0, 19, 26, 27), (0, 19, 29, 32), 24


def counted_from_the_end(offsets):
    """Each token's row and column. A row's last query stands at its last key."""
    bounds, tokens = torch.tensor(offsets), torch.arange(offsets[-1])
    rows = torch.bucketize(tokens, bounds, right=True)
    return rows, tokens - bounds[rows]


def check_kernel(device, dtype, sizes, sides, has_dropout, has_more_keys):
    (heads, key_heads, size, value_size), window = sizes, Window(*sides)
    offsets, dropout, scale = (QUERIES, MORE_KEYS if has_more_keys else QUERIES), 0.5 * has_dropout, 1.5 / size**0.5
    (query_rows, query_columns), (key_rows, key_columns) = map(counted_from_the_end, offsets)
    allowed = (key_rows == query_rows[:, None]) & window.allows(key_columns - query_columns[:, None])
    (queries, keys), generator = allowed.shape, torch.Generator().manual_seed(0)
    shapes = (queries, heads, size), (keys, key_heads, size), (keys, key_heads, value_size)
    parts = [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]
    pull = torch.randn(queries, heads, value_size, generator=generator).to(dtype)

    starts, places = [torch.tensor(x, dtype=torch.int32) for x in offsets], torch.arange(queries)
    layout = Layout(places, places[None], *starts, BOUND, BOUND, None, None)
    kernel = varlen.kernel_for([x.transpose(0, 1)[None].to(device) for x in parts], layout, window, has_dropout)
    if dtype == torch.float32 and (has_dropout or window.left != UNLIMITED):
        assert kernel is None
        return
    assert kernel.is_flash == (dtype != torch.float32)

    def attend(*parts):
        torch.manual_seed(0)
        return kernel.attend([part.to(device) for part in parts], scale, dropout).cpu()

    attended, kept = attend(*parts), allowed
    found = [attended, *torch.autograd.grad(attended, parts, pull)]
    if dropout:  # Values that are unit vectors show each key's weight.
        query, key, value = (part.detach() for part in parts)
        units = torch.eye(keys, -(-keys // value_size) * value_size, dtype=dtype).split(value_size, 1)
        shown = [attend(0 * query, key, unit[:, None].expand_as(value).contiguous()) for unit in units]
        kept = torch.cat(shown, 2)[..., :keys].transpose(0, 1) != 0
        assert abs(kept[:, allowed].double().mean() - 0.5) < 0.25, "the share that is dropped differs"

    query, key, value = (x.double().repeat_interleave(heads // x.shape[1], 1).transpose(0, 1) for x in parts)
    weights = (query @ key.mT * scale).masked_fill(~allowed, -torch.inf).softmax(2)
    plain = (weights * kept / (1 - dropout) @ value).transpose(0, 1)
    expected = [plain, *torch.autograd.grad(plain, parts, pull.double())]
    for name, ours, exact in zip(("output", "query", "key", "value"), found, expected, strict=True):
        assert relative(ours.double(), exact.double()) < max(4 * torch.finfo(dtype).eps, 1e-4), f"the {name} differs"
