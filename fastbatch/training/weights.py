"""Making a step's gradient that of the mean over all its rows or label tokens, however they are batched."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from fastbatch.collators.settings import IGNORED_LABEL
from fastbatch.training.ranks import Gather
from fastbatch.training.tokens import sequences_in


class MicroBatches(list[Any]):
    """Several batches where a loop expects one."""


def micro_batches_of(batch: object) -> list[Any]:
    return batch if isinstance(batch, MicroBatches) else [batch]


@dataclass(frozen=True)
class LossItems:
    """What a batch's loss is a mean, or else a sum, over: its label tokens, or its rows."""

    shifts: bool = False
    by_row: bool = False
    sums: bool = False

    def count(self, batch: Iterable[object]) -> int:
        return sequences_in(batch) if self.by_row else self.count_labels(batch)

    def count_labels(self, batch: Any) -> int:
        """Counts a batch's labels, or its rows if it has none."""
        labels = batch.get("shift_labels", batch.get("labels")) if isinstance(batch, Mapping) else None
        if not isinstance(labels, torch.Tensor):
            return sequences_in(batch)
        if self.shifts and labels.ndim > 1 and "shift_labels" not in batch:
            labels = labels[..., 1:]
        return int(labels.ne(IGNORED_LABEL).sum())


@dataclass
class WeightedBatch:
    """A batch, and what its own mean loss is to be multiplied by."""

    batch: Any
    items: int
    weight: float = 0.0


class StepWeights:
    """Without `gather`, there is one rank."""

    def __init__(self, gather: Gather | None = None) -> None:
        self._gather = gather
        self.last_batch: object = None

    def weigh(
        self, step: list[list[WeightedBatch]], device: torch.device | None = None, sums: bool = False
    ) -> list[list[WeightedBatch]]:
        """Gives the micro-batches of a step's batches their weights. All ranks call this, and get as many batches."""
        micro_batches = list(chain(*step))
        self.last_batch = micro_batches[-1].batch if micro_batches else self.last_batch
        figures = [[sum(weighted.items for weighted in micro_batches), len(step), self.last_batch is None]]
        if self._gather is not None:
            figures = self._gather(torch.tensor(figures, device=device)).tolist()
        totals, lengths, starved = zip(*figures, strict=True)
        if max(lengths) and any(starved):
            raise ValueError(f"Rank {starved.index(1)} got no rows from the stream. Use fewer ranks, or more shards.")
        for weighted in micro_batches:
            # Ranks' gradients are averaged, which their number undoes.
            weighted.weight = 1.0 if sums else weighted.items * len(totals) / max(sum(totals), 1)
        # A rank whose stream has ended keeps the others company at no weight, or they would wait for ever.
        return step + [[WeightedBatch(self.last_batch, 0)] for _ in range(max(lengths) - len(step))]


@contextmanager
def zero_gradients_if_unweighted(weighted: WeightedBatch, model: torch.nn.Module) -> Iterator[None]:
    """A mean over no labels is NaN, which no weight of 0 undoes. Its pass must still run, for the other ranks."""
    # The tensors are held, so that no id is used again.
    silenced: dict[int, torch.Tensor] = {}

    def silence(module: torch.nn.Module, *_: object) -> None:
        for weight in module.parameters():
            if weight.requires_grad and id(weight) not in silenced:
                silenced[id(weight)] = weight
                hooks.enter_context(weight.register_hook(torch.zeros_like))

    with ExitStack() as hooks:
        if not weighted.weight:
            silence(model)
            # A sharded model computes with other tensors, which a module has only from the start of its pass.
            for module in model.modules():
                hooks.enter_context(module.register_forward_pre_hook(silence))
        yield
