"""Trying a trainer's loss on real rows, to see what may be done to its batches without changing its gradient."""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from operator import and_
from typing import Any, Literal

import torch
from accelerate.utils import gather_object
from transformers import TrainerState

from fastbatch._core.overriding import overridden
from fastbatch.adapters.trainer.gains import Gains
from fastbatch.adapters.trainer.habits import Habits
from fastbatch.adapters.trainer.loaders import collating
from fastbatch.adapters.trainer.steps import items_argument, loss_items
from fastbatch.adapters.trainer.traceless import gradients_preserved, memory_preserved, preserved, traceless
from fastbatch.adapters.trainer.upstream import AUTOCAST_MARK, Trainer, as_inputs
from fastbatch.collators.kinds import parts_of
from fastbatch.models import upstream
from fastbatch.models.kinds import backbones_of, is_sharded, rounding_of, takes_any_backward_for_a_step
from fastbatch.models.outputs import agree
from fastbatch.table.row_source import Row
from fastbatch.training.calls import Calls
from fastbatch.training.loading import TrainingDraws, is_stream
from fastbatch.training.placing import with_tensors
from fastbatch.training.trial_rows import trial_rows

Loss = Callable[..., Any]
_ASSUMED_STEPS = 1000


@dataclass(frozen=True)
class Findings:
    """The defaults are what is safe when nothing is known."""

    is_mean: bool = False
    # Each row counts alike, however many labels it has.
    by_rows: bool = False
    # Whether the trial came to an end, and whether it showed that the loss is no mean.
    was_tried: bool = False
    is_no_mean: bool = False
    # It gathers a value for each row through torch.distributed, which needs equal shapes on all ranks.
    gathers_rows: bool = False

    def __and__(self, other: "Findings") -> "Findings":
        is_mean = self.is_mean and other.is_mean and self.by_rows == other.by_rows
        either = self.is_no_mean or other.is_no_mean, self.gathers_rows or other.gathers_rows
        return Findings(is_mean, self.by_rows and other.by_rows, self.was_tried and other.was_tried, *either)

    def require_even_ranks(self, draws: TrainingDraws | None) -> None:
        if self.gathers_rows and draws is not None and not draws.ranks_have_equal_rows():
            raise ValueError(
                "The loss gathers its rows from all ranks, which fails where they have unequally many. Use "
                'strategy="unpadded" or "uniform", without max_tokens, and set dataloader_drop_last=True.'
            )


def is_prepared_later(trainer: Trainer) -> bool:
    """A model that is yet to be sharded cannot run."""
    return trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or is_sharded(trainer.model)


def findings_of(habits: Habits, compute_loss: Loss) -> Findings:
    """What all ranks find, on each training set."""
    trainer = habits.trainer
    datasets = (habits.sources() or {"": trainer.train_dataset}).values()
    if takes_any_backward_for_a_step(trainer.model) or any(own is None or is_stream(own) for own in datasets):
        return Findings()
    found: list[Findings] = gather_object([_try_loss(habits, compute_loss, dataset) for dataset in datasets])
    return reduce(and_, found)


def _try_loss(habits: Habits, compute_loss: Loss, dataset: object) -> Findings:
    """Leaves no trace on the model, the trainer or its collator. A loss that fails here fails in training too."""
    trainer, model = habits.trainer, habits.trainer.model
    backbones = backbones_of(model)
    still = [part for backbone in backbones for part in backbone.modules()]
    still += [part for part in model.modules() if "Dropout" in type(part).__name__]
    # Full precision shows smaller differences, but flash attention has none.
    needs_autocast = any("flash" in upstream.attention_name(backbone.config) for backbone in backbones)
    with (
        traceless(model, trainer.args.device),
        memory_preserved(model),
        gradients_preserved(model),
        preserved(getattr(trainer, "loss", None)),
        preserved(trainer, [name for name in vars(trainer) if "dataset" in name]),
        preserved(trainer.data_collator),
        preserved(parts_of(trainer.data_collator).masker),
        overridden(trainer, current_gradient_accumulation_steps=1, log=lambda *_, **__: None),
        overridden(trainer.args, average_tokens_across_devices=False),
        overridden(trainer.accelerator, gather=partial(with_tensors, change=partial(_repeated, trainer))),
        trainer.accelerator.autocast() if needs_autocast else nullcontext(),
        torch.enable_grad(),
    ):
        model.train()
        for part in still:
            part.training = False
        try:
            rows, telling = trial_rows(dataset, trainer.args.train_batch_size)
            trial = _Trial(habits, compute_loss, rows)
            forms = {trial.form()}
            if trainer.args.world_size > 1 and own_code(trainer, compute_loss):
                with overridden(trainer, state=_near_the_end(trainer)):  # A term may warm up.
                    forms.add(trial.form())
            is_mean = telling and forms in ({"mean over labels"}, {"mean over rows"})
            by_rows, is_no_mean = forms in ({"mean over rows"}, {"sum"}), bool(forms & {"sum", "other"})
            return Findings(is_mean, by_rows, "random" not in forms, is_no_mean, trial.gathers_rows)
        except Exception:
            return Findings()


def _repeated(trainer: Trainer, mine: torch.Tensor) -> torch.Tensor:
    """What a gather gives, since all ranks try the same rows."""
    return torch.cat([torch.atleast_1d(mine)] * trainer.args.world_size)


def own_code(trainer: Trainer, compute_loss: Loss) -> list[Callable[..., object]]:
    """The parts of the loss that the user wrote."""
    inherited = (vars(kind).get("compute_loss") for kind in type(trainer).__mro__)
    parts = compute_loss, trainer.compute_loss_func, *inherited
    libraries = "transformers.", "trl."
    return [part for part in parts if part and not str(getattr(part, "__module__", "")).startswith(libraries)]


def _near_the_end(trainer: Trainer) -> TrainerState:
    state = copy.copy(trainer.state)
    state.max_steps = state.max_steps or _ASSUMED_STEPS
    state.global_step, state.epoch = state.max_steps - 1, float(trainer.args.num_train_epochs)
    return state


class _Trial:
    gathers_rows = False

    def __init__(self, habits: Habits, compute_loss: Loss, rows: list[Row]) -> None:
        self._trainer, self._compute_loss, self._rows = habits.trainer, compute_loss, rows
        self._collate, self._items = collating(habits), loss_items(habits.trainer)
        self._gains = Gains(habits.trainer.model)

    def _collated(self, rows: list[Row]) -> dict[str, object]:
        batch = self._collate([copy.copy(row) for row in rows])
        if not isinstance(batch, Mapping):  # Such a trainer makes its inputs itself, and may generate text for that.
            raise TypeError("the collator gives no inputs for a model")
        return as_inputs(self._trainer, batch)

    def _slopes(self, batch: dict[str, object]) -> dict[object, torch.Tensor]:
        """The loss, and its gradient by each gain."""
        count = items_argument(self._trainer, batch, self._items.count(batch))
        with self._gains.applied():
            loss = self._compute_loss(self._trainer.model, copy.copy(batch), num_items_in_batch=count)
        return {"loss": loss.detach().float(), **self._gains.slopes(loss)}

    def _agree(self, found: dict[object, torch.Tensor], expected: dict[object, torch.Tensor]) -> bool:
        model, device = self._trainer.model, self._trainer.args.device
        with self._trainer.accelerator.autocast() if hasattr(model, AUTOCAST_MARK) else nullcontext():
            tolerance = max(1e-4, 4 * rounding_of([*backbones_of(model), model][0], device))
        return found.keys() == expected.keys() and all(agree(found[k], v, tolerance) for k, v in expected.items())

    def form(self) -> Literal["mean over labels", "mean over rows", "sum", "other", "random"]:
        """By the weights with which uneven parts add up to the whole. `attach` weights batches by labels otherwise.
        Nothing can be said of a loss that is "random", as with random masks, or of too few rows.
        """
        rows, batch = self._rows, self._collated(self._rows)
        with Calls() as of_all:
            whole, total = self._slopes(batch), self._items.count(batch)
        if self._trainer.args.world_size > 1:
            with Calls() as of_one:
                self._slopes(self._collated(rows[:1]))
            self.gathers_rows = of_all.gather_rows_beside(of_one)
        if of_all.weigh_classes:
            return "other"
        if len(rows) < 3:
            return "random"
        parts = []
        for own in (rows[:1], rows[1::3], [row for i, row in enumerate(rows) if i and i % 3 != 1]):
            batch = self._collated(own)
            slopes = self._slopes(batch)  # Also without labels: another rank's random masks may have left it some.
            if count := self._items.count(batch):
                parts.append((slopes, count / total, len(own) / len(rows)))
        again = self._slopes(self._collated(rows))  # Whatever was found: ranks must make equally many passes.

        def add_up(weights: list[float]) -> bool:
            summed = {key: sum(p[0].get(key, 0) * w for p, w in zip(parts, weights, strict=True)) for key in whole}
            return self._agree({key: torch.as_tensor(value) for key, value in summed.items()}, whole)

        if add_up([1 if self._items.sums else by_labels for _, by_labels, _ in parts]):
            return "mean over labels"
        if add_up([by_rows for _, _, by_rows in parts]):
            return "mean over rows"
        if add_up([1] * len(parts)):
            return "sum"
        return "other" if self._agree(again, whole) else "random"
