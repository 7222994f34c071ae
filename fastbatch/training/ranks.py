"""This process's place among the ranks, where no trainer says it."""

import os
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import distributed

from fastbatch.common.peers import is_in_group

Item = TypeVar("Item")
# Every rank's tensor of one shape, joined along the first axis.
Gather = Callable[[torch.Tensor], torch.Tensor]


def rank_and_world_size() -> tuple[int, int]:
    """Its rank and the number of ranks. Launchers say both before the process group is made."""
    if is_in_group():
        return distributed.get_rank(), distributed.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def require_group(what: str, world_size: int) -> None:
    if world_size > 1 and not is_in_group():
        raise RuntimeError(
            f"{what} needs all {world_size} ranks, but they have no process group yet. "
            "Make your Accelerator, or call torch.distributed.init_process_group, first."
        )


def gathered(mine: torch.Tensor) -> torch.Tensor:
    """Every rank's tensor of one shape, joined along the first axis."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and distributed.Backend.GLOO not in distributed.get_backend():
        mine = mine.to(accelerator)
    parts = [torch.empty_like(mine) for _ in range(distributed.get_world_size())]
    distributed.all_gather(parts, mine)
    return torch.cat(parts)


def uneven_parts(mine: torch.Tensor, gather: Gather) -> list[torch.Tensor]:
    """Every rank's tensor, whatever the length of its first axis."""
    sizes = gather(torch.tensor([len(mine)], device=mine.device)).tolist()
    padded = torch.cat([mine, mine.new_zeros(max(sizes) - len(mine), *mine.shape[1:])])
    return [part[:size] for part, size in zip(gather(padded).tensor_split(len(sizes)), sizes, strict=True)]


def from_every_rank(mine: Item) -> list[Item]:
    if not is_in_group():
        return [mine]
    of_ranks = [None] * distributed.get_world_size()
    distributed.all_gather_object(of_ranks, mine)
    return cast(list[Item], of_ranks)
