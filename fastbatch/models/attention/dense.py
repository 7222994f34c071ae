"""Attention over a line without a variable-length kernel: over groups, branches or padded rows."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from fastbatch.models.attention.line_mask import LineMask
from fastbatch.models.known import upstream
from fastbatch.models.known.call import Arguments
from fastbatch.models.layout.line import Group, Groups, select
from fastbatch.models.layout.window import FULL, UNLIMITED

# Takes (rows, heads, width, size) tensors, a mask of bools or of scores to add, and without one whether it is causal.
Attend = Callable[[list[torch.Tensor], torch.Tensor | None, bool], torch.Tensor]
# The least queries of a block. The CPU's attention is fastest from the first number on.
_BLOCKS = 768, 192


def over_rows(dense: Attend, parts: list[torch.Tensor], mask: LineMask) -> torch.Tensor:
    """Takes (1, heads, tokens, size) tensors and gives (1, tokens, heads, size)."""
    by_token, groups = by_tokens(parts), mask.layout.groups
    if mask.layout.branches:
        return _over_branches(dense, by_token, mask)
    if groups is None:
        return _over_padded_rows(dense, by_token, mask)[None]
    return _over_groups(dense, by_token, mask, groups)[None]


def by_tokens(parts: list[torch.Tensor]) -> list[torch.Tensor]:
    """From (1, heads, tokens, size) to (tokens, heads, size)."""
    return [part.squeeze(0).transpose(0, 1) for part in parts]


def _over_groups(dense: Attend, parts: list[torch.Tensor], mask: LineMask, groups: Groups) -> torch.Tensor:
    attended, has_filler = [], len(groups.slot_tokens) != len(groups.token_slots)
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


def _over_branches(dense: Attend, parts: list[torch.Tensor], mask: LineMask) -> torch.Tensor:
    """A branch's queries are its row's last. A mask skips no work, so a long one goes in blocks, each with its keys."""
    layout, attended = mask.layout, []
    assert layout.key_index is not None
    of_queries, of_keys = zip(*layout.branches, strict=True)
    queries = parts[0].transpose(0, 1)[None].split_with_sizes(of_queries, 2)
    keys, values = (select(x, layout.key_index).transpose(0, 1)[None].split_with_sizes(of_keys, 2) for x in parts[1:])
    for query, key, value in zip(queries, keys, values, strict=True):
        end = key.shape[2] - query.shape[2]
        if not end and not mask.window.limits(key.shape[2]):
            attended.append(dense([query, key, value], None, True))
            continue
        count = next(filter(None, (query.shape[2] // least for least in _BLOCKS)), 1)
        for block in query.chunk(count, 2) if count > 1 else [query]:
            start = 0 if mask.window.left == UNLIMITED else max(end - mask.window.left, 0)
            end += block.shape[2]
            seen = [x if end - start == x.shape[2] else x[:, :, start:end] for x in (key, value)]
            attended.append(dense([block.flip(2), *seen], _block_mask(block, end - start, mask), False).flip(1))
    return torch.cat(attended, 1)


def _block_mask(block: torch.Tensor, keys: int, mask: LineMask) -> torch.Tensor:
    """Gives the scores to add for a block whose queries are reversed. Each row of those is a view of one vector."""
    queries = block.shape[2]
    if (kind := (queries, keys, block.dtype)) not in mask.group_masks:
        seen = mask.window.allows(torch.arange(1 - keys, queries, device=block.device))
        scores = block.new_zeros(()).where(seen, torch.finfo(block.dtype).min)
        mask.group_masks[kind] = scores.as_strided((1, 1, queries, keys), (0, 0, 1, 1))
    return mask.group_masks[kind]


def _over_padded_rows(dense: Attend, parts: list[torch.Tensor], mask: LineMask) -> torch.Tensor:
    """Right for any layout, in one call of the stock shape. Groups would make new shapes, plans and graphs."""
    layout, allowed = mask.layout, mask.padded_mask.ne(0)[:, None, None]
    if mask.ready is not None:
        allowed = mask.ready
    elif mask.window != FULL:
        columns = torch.arange(allowed.shape[-1], device=allowed.device)
        allowed = allowed & mask.window.allows(columns - columns[:, None])
    return layout.gather(dense([layout.scatter(part).transpose(1, 2) for part in parts], allowed, False))


def sdpa(options: Arguments, parts: list[torch.Tensor], allowed: torch.Tensor | None, causal: bool) -> torch.Tensor:
    query, key, value = parts
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1 and not query.is_cpu:  # Only flash attention takes grouped keys there, and it takes no mask.
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    mask, dropout = None if allowed is None else allowed.to(query.device), options.get("dropout") or 0.0
    named: Arguments = {"scale": options.get("scaling"), "enable_gqa": query.shape[1] != key.shape[1]}
    attended = scaled_dot_product_attention(query, key, value, mask, dropout, mask is None and causal, **named)
    return attended.transpose(1, 2)


def eager(
    module: nn.Module, options: Arguments, parts: list[torch.Tensor], allowed: torch.Tensor | None, causal: bool
) -> torch.Tensor:
    query, scores = parts[0], allowed
    if allowed is None and causal:
        allowed = query.new_ones(1, 1, query.shape[2], query.shape[2], dtype=torch.bool).tril()
    if allowed is not None and not allowed.is_floating_point():
        scores = torch.where(allowed.to(query.device), query.new_zeros(()), torch.finfo(query.dtype).min)
    attended: torch.Tensor = upstream.eager_attention_of(type(module))(module, *parts, scores, **options)[0]
    return attended
