"""Losses that gather a value for each row from all ranks, which on planned batches may have unequally many."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import distributed

from fastbatch.adapters.choice import KEEP_BATCHES
from fastbatch.adapters.planned.losses import Loss
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.common.nested import mapped, tensors_in
from fastbatch.common.overriding import overridden
from fastbatch.common.upstream import GATHERS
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
    # FSDP and ZeRO gather their weights into one tensor, and must not wait for a check each time.
    gathers = GATHERS[:1] if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled else GATHERS
    with ExitStack() as stack:
        stack.enter_context(overridden(trainer.accelerator, gather=partial(mapped, change=gathered)))
        for name in gathers if loss.has_own_code else ():
            if (method := vars(distributed.ProcessGroup).get(name)) is not None:
                stack.enter_context(patch.object(distributed.ProcessGroup, name, _checked(method)))
        yield


def _checked(gather: Callable[..., object]) -> Callable[..., object]:
    """Wraps a process group's gather, so that all ranks raise unless they expect equally many values."""

    def checked(group: Any, outputs: object, *args: object, **kwargs: object) -> object:
        tensors = [tensor for _, tensor in tensors_in(outputs)]
        expected = sum(map(torch.numel, tensors))
        bounds = torch.tensor([expected, -expected], device=tensors[0].device)
        distributed.all_reduce(bounds, distributed.ReduceOp.MAX, group)
        if bounds[0] != -bounds[1]:
            raise ValueError(UNEQUAL_ROWS)
        return gather(group, outputs, *args, **kwargs)

    return checked
