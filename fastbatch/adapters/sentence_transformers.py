"""The trainers of sentence-transformers: raw text in several columns, from one dataset or a dict of them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.trainer import BaseTrainer

from fastbatch.adapters.trainer import attach as stock
from fastbatch.adapters.trainer.habits import Habits, OwnBatches
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.samplers.base import PlannedSampler
from fastbatch.table.lengths import Measure
from fastbatch.table.row_source import Row
from fastbatch.training.measuring import USUAL_COLUMN

# By the value of `args.batch_sampler`.
_PROMISES = {
    "no_duplicates": "keeps duplicates out of a batch",
    "no_duplicates_hashed": "keeps duplicates out of a batch",
    "group_by_label": "gives each row of a batch another of its label",
}
_MAKERS = "get_train_dataloader", "get_batch_sampler", "get_multi_dataset_batch_sampler"


class _Habits(Habits):
    removes_columns = False

    def own_batches(self) -> OwnBatches | None:
        args: Any = self.trainer.args
        within, between = (getattr(own, "value", own) for own in (args.batch_sampler, args.multi_dataset_batch_sampler))
        if within != "batch_sampler":
            name = f'"{within}"' if isinstance(within, str) else "own"
            return OwnBatches(f"The trainer's {name} batch sampler", _PROMISES.get(name.strip('"')))
        if self.sources() and between != "proportional":
            promise = "takes equally many batches from each dataset" if between == "round_robin" else None
            return OwnBatches("The trainer's multi_dataset_batch_sampler", promise)
        name = self.overridden(*_MAKERS, base=BaseTrainer) or ""
        return OwnBatches(f"{type(self.trainer).__name__}'s own {name}") if name else None

    def may_plan_unpadded(self) -> bool:
        return False

    def companions(self) -> list[torch.nn.Module]:
        """A guide, a teacher or a second encoder, which a loss holds."""
        loss = getattr(self.trainer, "loss", {})
        parts = (part for own in (loss.values() if isinstance(loss, dict) else [loss]) for part in own.modules())
        return [part for part in dict.fromkeys(parts) if isinstance(part, BaseModel) and part is not self.trainer.model]

    def sources(self) -> dict[str, Any] | None:
        dataset: object = self.trainer.train_dataset
        return dict(dataset) if isinstance(dataset, Mapping) else None

    def measure(self, column: Measure) -> Measure:
        joins_columns = isinstance(self.trainer.model, CrossEncoder) and column == USUAL_COLUMN
        return partial(_tokens_of_pairs, self.trainer) if joins_columns else column


def _tokens_of_pairs(trainer: Any, row: Row) -> int:
    """A cross-encoder reads a row's first text with each of its others, in one line for each."""
    batch = trainer.data_collator([row])
    first, *others = (batch[name][0] for name in row if name in batch and name not in ("label", "dataset_name"))
    pairs = [(first, text) for other in others for text in (other if isinstance(other, list) else [other])]
    tokens: int = trainer.model.preprocess(pairs, prompt=batch.get("prompt"))["input_ids"].numel()
    return tokens


def attach(trainer: Trainer, sampler: PlannedSampler | None, column: Measure, options: dict[str, object]) -> None:
    stock.attach(trainer, sampler, column, options, _Habits(trainer))
