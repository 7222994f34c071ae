"""Where a batch's real tokens are, and moving tensors between the padded batch and the line.

A *place* is row x width + column in the padded batch. The *line* has each row from its first real token to its last,
end to end. The *slots* are the same rows in groups of like length, each padded on the right to its own longest.
A prefix *tree* is a line that has each token once for all the rows that are equal up to it. A row that has tokens of
its own is a *branch*. Those are its queries, and the whole row is its keys.
"""

from collections.abc import Iterable
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastbatch._core import layout as kernel
from fastbatch._core.arguments import Array, Int64s

HostMask = NDArray[np.bool_]


class Costs(NamedTuple):
    """A group costs `group`, and each of its slots `slot` + `pair` x the group's width."""

    group: float
    slot: float
    pair: float


ONE_GROUP = Costs(1e18, 1, 0)


class Margin(NamedTuple):
    """What is kept of a row's padding: on the left by one of the core's KEEP constants, and the pad after the row."""

    lead: int
    keeps_next: bool = False


class Group(NamedTuple):
    """`tokens` of its rows x width slots are in the line, and the mask has `real` of those."""

    rows: int
    width: int
    tokens: int
    real: int


class Grouping(NamedTuple):
    """A batch's groups, the widest first, and the arrays of `fb_indices` in csrc/fastbatch.h, end to end."""

    shapes: tuple[Group, ...]
    block: NDArray[np.int64]
    sizes: list[int]

    @property
    def tokens(self) -> int:
        return sum(group.tokens for group in self.shapes)

    @property
    def has_gaps(self) -> bool:
        return any(group.real != group.tokens for group in self.shapes)


class Groups(NamedTuple):
    """A `Grouping`'s arrays on the device."""

    shapes: tuple[Group, ...]
    order: torch.Tensor
    order_on_host: NDArray[np.int64]
    token_slots: torch.Tensor
    slot_tokens: torch.Tensor
    slot_places: torch.Tensor

    def split(self, by_slot: torch.Tensor) -> list[torch.Tensor]:
        """A (rows, width, ...) tensor for each group."""
        parts = by_slot.split([group.rows * group.width for group in self.shapes])
        return [part.unflatten(0, group[:2]) for part, group in zip(parts, self.shapes, strict=True)]


class Layout(NamedTuple):
    # The place of each token of the line.
    gather_index: torch.Tensor
    # (rows, width): the token of each place, which many may share. Padding has the nearest token of its own row.
    # Zeros there would give NaN in a head that divides by a norm before it masks.
    scatter_index: torch.Tensor
    # Where each row's queries, and its keys, begin, and a bound on how many a row has. The offsets are int32.
    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    # The token of each key, or None where the keys are the line itself. Only such a layout can have groups.
    key_index: torch.Tensor | None
    groups: Groups | None
    # Whether the line has places that the mask leaves out.
    has_gaps: bool = False
    # The queries and keys of each row that owns tokens, where attention is to take those rows one by one.
    branches: tuple[tuple[int, int], ...] = ()
    # For layers that need whole rows: groups of them, or None for the padded batch.
    whole_rows: "Layout | None" = None
    # Whether a graph runs the line. It sees new offsets and keys in each replay, but no other tensor of the layout.
    is_replayed: bool = False

    @property
    def key(self) -> tuple[int, ...]:
        """Is the same for two lines whose attention has the same shapes."""
        keys = 0 if self.key_index is None else len(self.key_index)
        return len(self.gather_index), keys, len(self.cu_seqlens_q), self.max_seqlen_q, self.max_seqlen_k

    def gather(self, padded: torch.Tensor) -> torch.Tensor:
        """From (rows, width, ...) to (tokens, ...)."""
        if padded.ndim == 2 and not padded.requires_grad and padded.device == self.gather_index.device:
            return padded.take(self.gather_index)  # Ids and positions, in one call.
        return select(padded.flatten(0, 1), self.gather_index)

    def scatter(self, line: torch.Tensor) -> torch.Tensor:
        """From (tokens, ...) to (rows, width, ...)."""
        return select(line, self.scatter_index)


class Tree(NamedTuple):
    """The arrays of `fb_tree` in csrc/fastbatch.h, end to end."""

    block: Int64s
    sizes: list[int]

    @property
    def tokens(self) -> int:
        return self.sizes[2]

    @property
    def arrays(self) -> list[Int64s]:
        return np.split(self.block, list(accumulate(self.sizes[:-1])))

    @property
    def branches(self) -> tuple[tuple[int, int], ...]:
        """How many queries and keys each has."""
        queries, keys = np.diff(self.block[: 2 * self.sizes[0]].reshape(2, -1)).tolist()
        return tuple(zip(queries, keys, strict=True))

    def lay_out(self, rows: int, device: torch.device, by_branch: bool) -> Layout:
        of_queries, of_keys, gather, scatter, keys = to_device(self.block, device).split_with_sizes(self.sizes)
        branches = self.branches
        most_queries, most_keys = map(max, zip(*branches, strict=True))
        line = gather, scatter.view(rows, -1), of_queries.int(), of_keys.int(), most_queries, most_keys
        return Layout(*line, key_index=keys, groups=None, branches=branches if by_branch else ())


def group_rows(mask: HostMask, margin: Margin, costs: Costs, with_slots: bool = True) -> Grouping | None:
    """None if a row has no token, and so no outputs of its own. Only a grouping `with_slots` can give `Groups`."""
    if (laid_out := kernel.lay_out(mask, *margin, costs, with_slots)) is None:
        return None
    shapes, block, sizes = laid_out
    return Grouping(tuple(starmap(Group, shapes)), block, sizes)


def lay_out(grouping: Grouping, device: torch.device, with_groups: bool) -> Layout:
    shapes, block, sizes = grouping
    rows, sizes, longest = sizes[0], sizes if with_groups else sizes[:4], shapes[0].width
    order, offsets, gather, scatter, *by_slot = to_device(block[: sum(sizes)], device).split_with_sizes(sizes)
    groups, cu_seqlens = Groups(shapes, order, block[:rows], *by_slot) if with_groups else None, offsets.int()
    line = gather, scatter.view(rows, -1), cu_seqlens, cu_seqlens, longest, longest
    return Layout(*line, key_index=None, groups=groups, has_gaps=grouping.has_gaps)


def tree_of(mask: HostMask, *inputs: Array) -> Tree | None:
    """Tokens are equal if all their (rows, width, ...) inputs are. None if a row is empty or has a gap."""
    values = np.concatenate([x.reshape(*mask.shape, -1) for x in inputs], 2, dtype=np.int64)
    tree = kernel.prefix_tree(mask, values)
    return tree and Tree(*tree)


def slots_and_pairs(shapes: Iterable[Group]) -> tuple[int, int]:
    """The tokens, and the pairs of a query and a key, that these groups compute."""
    sizes = [(group.rows * group.width, group.width) for group in shapes]
    return sum(slots for slots, _ in sizes), sum(slots * width for slots, width in sizes)


def select(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """`values[index]`, with a faster backward pass. A model may be spread over several devices."""
    index = index if index.device == values.device else index.to(values.device)
    if index.ndim == 1:
        return values.index_select(0, index)
    return values.index_select(0, index.flatten()).view(index.shape + values.shape[1:])


def to_host(*tensors: torch.Tensor) -> list[Array]:
    """Whole numbers as they are, and of floats whether they are not zero. This is a batch's one wait for the device."""
    first, *others = parts = [x.ne(0) if x.is_floating_point() else x for x in tensors]
    if all(x.shape == first.shape and x.device == first.device for x in others):
        return list(torch.stack(parts).cpu().numpy()) if others else [first.cpu().numpy()]
    joined = torch.cat([x.flatten().to(first.device) for x in parts]).cpu().numpy()
    starts = accumulate((x.numel() for x in parts), initial=0)
    return [joined[start:end].reshape(x.shape) for (start, end), x in zip(pairwise(starts), parts, strict=True)]


def to_device(array: NDArray[np.generic], device: torch.device) -> torch.Tensor:
    """Without a wait on CUDA, which has read the array by the time it returns. Other devices may read it later."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")
