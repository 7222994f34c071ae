"""Making a step's gradient that of the mean over all its rows or label tokens, however they are batched."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from fastbatch.collators.settings import IGNORED_LABEL
from fastbatch.table.columns import is_sequence
from fastbatch.training.ranks import Gather


class MicroBatches(list[Any]):
    """Several batches where a loop expects one."""


def rows_in(batch: Iterable[object]) -> int:
    if isinstance(batch, Mapping) and is_sequence(batch.get("input_ids")):
        return len(batch["input_ids"])  # Images may be joined.
    values = batch.values() if isinstance(batch, Mapping) else batch
    tensors = (value for value in values if isinstance(value, torch.Tensor) and value.ndim)
    lists = (value for value in values if isinstance(value, list) and isinstance(batch, Mapping))
    return next(chain(map(len, tensors), map(len, lists)), 1)


@dataclass(frozen=True)
class LossItems:
    """What a batch's loss is a mean, or else a sum, over: its label tokens, or its rows."""

    shifts: bool = False
    by_row: bool = False
    sums: bool = False

    def count(self, batch: Iterable[object]) -> int:
        labels = batch.get("shift_labels", batch.get("labels")) if isinstance(batch, Mapping) else None
        if self.by_row or not isinstance(labels, torch.Tensor):
            return rows_in(batch)
        if self.shifts and labels.ndim > 1 and "shift_labels" not in batch:
            labels = labels[..., 1:]
        return int(labels.ne(IGNORED_LABEL).sum())


@dataclass
class Share:
    """A batch, and what its own mean loss is to be multiplied by."""

    batch: Any
    items: int
    weight: float = 0.0


class StepWeights:
    """Without `gather`, there is one rank."""

    def __init__(self, gather: Gather | None = None) -> None:
        self._gather = gather
        self.last_batch: object = None

    def weigh(self, draws: Iterable[object], items: LossItems, device: torch.device) -> list[list[Share]]:
        """The shares of each of one step's draws. All ranks call this together, and get equally many draws."""
        batches = (draw if isinstance(draw, MicroBatches) else MicroBatches([draw]) for draw in draws)
        step = [[Share(batch, items.count(batch)) for batch in draw] for draw in batches]
        shares = [share for draw in step for share in draw]
        self.last_batch = shares[-1].batch if shares else self.last_batch
        figures = [[sum(share.items for share in shares), len(step), self.last_batch is None]]
        if self._gather is not None:
            figures = self._gather(torch.tensor(figures, device=device)).tolist()
        totals, lengths, starved = zip(*figures, strict=True)
        if max(lengths) and any(starved):
            raise ValueError(f"Rank {starved.index(1)} got no rows from the stream. Use fewer ranks, or more shards.")
        for share in shares:
            # Ranks' gradients are averaged, which their number undoes.
            share.weight = 1.0 if items.sums else share.items * len(totals) / max(sum(totals), 1)
        # A rank whose stream has ended keeps the others company at no weight, or they would wait for ever.
        return step + [[Share(self.last_batch, 0)] for _ in range(max(lengths) - len(step))]


@contextmanager
def gradients_for(share: Share, model: torch.nn.Module) -> Iterator[None]:
    """None for a share of no weight: a mean over no labels is NaN. Its pass must still run, for the other ranks."""
    # The tensors are held, so that no id is used again.
    silenced: dict[int, torch.Tensor] = {}

    def silence(module: torch.nn.Module, *_: object) -> None:
        for weight in module.parameters():
            if weight.requires_grad and id(weight) not in silenced:
                silenced[id(weight)] = weight
                hooks.enter_context(weight.register_hook(torch.zeros_like))

    with ExitStack() as hooks:
        if not share.weight:
            silence(model)
            # A sharded model computes with other tensors, which a module has only from the start of its pass.
            for module in model.modules():
                hooks.enter_context(module.register_forward_pre_hook(silence))
        yield
