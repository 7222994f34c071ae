"""TRL's trainers: those of transformers, with reference and reward models beside the one that is trained."""

import torch

from fastbatch.adapters.trainer import attach as stock
from fastbatch.adapters.trainer.habits import Habits, OwnBatches
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.samplers.base import PlannedSampler
from fastbatch.table.lengths import Measure


class _Habits(Habits):
    def own_batches(self) -> OwnBatches | None:
        """These promises hold for streams too, whose samplers cannot be looked at."""
        own, trainer = super().own_batches(), self.trainer
        if own is not None and getattr(trainer, "num_generations", 1) > 1:
            return OwnBatches(own.maker, "repeats each prompt, to make groups")
        if own is not None and getattr(trainer, "calculate_KL", False):
            return OwnBatches(own.maker, "keeps together the rows whose completions were swapped for the KL term")
        return own

    def companions(self) -> list[torch.nn.Module]:
        named = (getattr(self.trainer, name, None) for name in ("ref_model", "teacher_model", "reward_model"))
        found = *named, *(getattr(self.trainer, "reward_funcs", None) or ())
        return [model for model in found if isinstance(model, torch.nn.Module)]


def attach(trainer: Trainer, sampler: PlannedSampler | None, column: Measure, options: dict[str, object]) -> None:
    stock.attach(trainer, sampler, column, options, _Habits(trainer))
