"""Losses that gather a value for each row from all ranks, which on planned batches may have unequally many."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import distributed

from fastbatch.adapters.choice import KEEP_BATCHES
from fastbatch.adapters.planned.losses import Loss
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.common.nested import mapped
from fastbatch.common.overriding import overridden
from fastbatch.training.ranks import uneven_parts

UNEQUAL_ROWS = (
    "The loss gathers its rows from all ranks, which fails where they have unequally many. Use "
    f'strategy="uniform" without max_tokens, and set dataloader_drop_last=True. {KEEP_BATCHES}'
)


@contextmanager
def gathering_any_rows(trainer: Trainer, loss: Loss) -> Iterator[None]:
    """Lets accelerate gather unequal rows, as TRL does for its logs, and has torch raise where it would hang."""
    stock = trainer.accelerator.gather

    def gathered(mine: torch.Tensor) -> Any:
        return torch.cat(uneven_parts(mine, stock)) if mine.ndim else stock(mine)

    if trainer.args.world_size == 1:
        yield
        return
    gathers_weights = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    names = ["all_gather"] if gathers_weights else ["all_gather", "all_gather_into_tensor"]
    checked = {name: partial(_checked, getattr(distributed, name)) for name in names if loss.has_own_code}
    with overridden(trainer.accelerator, gather=partial(mapped, change=gathered)), overridden(distributed, **checked):
        yield


def _checked(gather: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    arguments = inspect.signature(gather).bind(*args, **kwargs).arguments
    (output, mine, *_), group = arguments.values(), arguments.get("group")
    shapes = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(shapes, mine.shape, group)
    if len(set(shapes)) > 1 and [part.shape for part in output] != shapes:
        raise ValueError(UNEQUAL_ROWS)
    return gather(*args, **kwargs)
