"""Trying a trainer's loss on a few real rows, to weight its batches rightly and to warn where they would change it."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from operator import and_
from typing import Any, Literal

import torch
from accelerate.utils import gather_object
from torch.nn.functional import cross_entropy, nll_loss
from torch.overrides import TorchFunctionMode
from transformers import TrainerState

from fastbatch.adapters.planned.gradient_probe import GradientProbe
from fastbatch.adapters.planned.loaders import collation_of
from fastbatch.adapters.planned.steps import items_argument, loss_items
from fastbatch.adapters.planned.trial_rows import FEWEST_ROWS, trial_rows
from fastbatch.adapters.trainer.profiles import datasets_of, has_users_loss_code
from fastbatch.adapters.trainer.restoring import attributes_restored, train_without_dropout, trainer_restored
from fastbatch.adapters.trainer.upstream import AUTOCAST_MARK, Trainer, as_inputs
from fastbatch.common.nested import mapped
from fastbatch.common.overriding import overridden
from fastbatch.models.known import upstream
from fastbatch.models.known.kinds import backbones_of, backward_has_side_effects, rounding_of
from fastbatch.models.known.outputs import agree
from fastbatch.planning.interleaved import InterleavedPlanner
from fastbatch.planning.planner import Planner
from fastbatch.table.row_source import Row
from fastbatch.training.batches import PlannedBatches

# The length of a run that has not begun, for a loss that changes as training goes on.
_ASSUMED_STEPS = 1000


@dataclass(frozen=True)
class LossKind:
    """The defaults are what is safe when nothing is known."""

    is_mean: bool = False
    # Each row counts alike, however many labels it has.
    by_rows: bool = False
    # Whether the trial came to an end, and whether it showed that the loss is no mean.
    was_tried: bool = False
    is_no_mean: bool = False
    # It gathers a value for each row through torch.distributed, which needs equal shapes on all ranks.
    gathers_rows: bool = False

    def __and__(self, other: "LossKind") -> "LossKind":
        is_mean = self.is_mean and other.is_mean and self.by_rows == other.by_rows
        either = self.is_no_mean or other.is_no_mean, self.gathers_rows or other.gathers_rows
        return LossKind(is_mean, self.by_rows and other.by_rows, self.was_tried and other.was_tried, *either)


def try_loss(trainer: Trainer, batches: PlannedBatches | None) -> LossKind:
    """What all ranks find, on each training set. There are no `batches` of a stream."""
    if batches is None or backward_has_side_effects(trainer.model):
        return LossKind()
    datasets = (datasets_of(trainer) or {"": trainer.train_dataset}).values()
    planners = batches.planner.planners if isinstance(batches.planner, InterleavedPlanner) else [batches.planner]
    kinds: list[LossKind] = gather_object([_try_on(trainer, *pair) for pair in zip(datasets, planners, strict=True)])
    return reduce(and_, kinds)


def _try_on(trainer: Trainer, dataset: object, planner: Planner) -> LossKind:
    """Leaves no trace on the model, the trainer or its collator. A loss that fails here fails in training too."""
    model = trainer.model
    # Full precision shows smaller differences, but flash attention has none.
    needs_autocast = any("flash" in upstream.attention_name(backbone.config) for backbone in backbones_of(model))
    with (
        trainer_restored(trainer, model),
        torch.compiler.set_stance("force_eager"),  # A trial's shapes would use up a layer's recompilations.
        attributes_restored(getattr(trainer, "loss", None)),
        overridden(trainer, current_gradient_accumulation_steps=1, log=lambda *_, **__: None),
        overridden(trainer.args, average_tokens_across_devices=False),
        overridden(trainer.accelerator, gather=partial(mapped, change=partial(_repeated, trainer))),
        trainer.accelerator.autocast() if needs_autocast else nullcontext(),
    ):
        train_without_dropout(model)
        try:
            rows, has_several_labels = trial_rows(dataset, planner)
            trial = _Trial(trainer, rows)
            forms = {trial.form()}
            if trainer.args.world_size > 1 and has_users_loss_code(trainer):
                with overridden(trainer, state=_near_the_end(trainer)):  # A term may warm up.
                    forms.add(trial.form())
            is_mean = has_several_labels and forms in ({"mean over labels"}, {"mean over rows"})
            by_rows, is_no_mean = forms in ({"mean over rows"}, {"sum"}), bool(forms & {"sum", "other"})
            return LossKind(is_mean, by_rows, "random" not in forms, is_no_mean, trial.gathers_rows)
        except Exception:
            return LossKind()


def _repeated(trainer: Trainer, mine: torch.Tensor) -> torch.Tensor:
    """What a gather gives, since all ranks try the same rows."""
    return torch.cat([torch.atleast_1d(mine)] * trainer.args.world_size)


def _near_the_end(trainer: Trainer) -> TrainerState:
    state = copy.copy(trainer.state)
    state.max_steps = state.max_steps or _ASSUMED_STEPS
    state.global_step, state.epoch = state.max_steps - 1, float(trainer.args.num_train_epochs)
    return state


class _Trial:
    gathers_rows = False

    def __init__(self, trainer: Trainer, rows: list[Row]) -> None:
        self._trainer, self._rows, self._probe = trainer, rows, GradientProbe(trainer.model)
        self._collate, self._items = collation_of(trainer), loss_items(trainer)

    def _collated(self, rows: list[Row]) -> dict[str, object]:
        batch = self._collate([copy.copy(row) for row in rows])
        if not isinstance(batch, Mapping):  # Such a trainer makes its inputs itself, and may generate text for that.
            raise TypeError("the collator gives no inputs for a model")
        return as_inputs(self._trainer, batch)

    def _gradients(self, batch: dict[str, object]) -> dict[object, torch.Tensor]:
        """The loss, and its gradient by each weight of the probe."""
        count = items_argument(self._trainer, batch, self._items.count(batch), is_replicated=False)
        with self._probe.applied():
            loss: Any = self._trainer.compute_loss(self._trainer.model, copy.copy(batch), num_items_in_batch=count)
        return {"loss": loss.detach().float(), **self._probe.gradients(loss)}

    def _agree(self, actual: dict[object, torch.Tensor], expected: dict[object, torch.Tensor]) -> bool:
        model, device = self._trainer.model, self._trainer.args.device
        with self._trainer.accelerator.autocast() if hasattr(model, AUTOCAST_MARK) else nullcontext():
            tolerance = max(1e-4, 4 * rounding_of([*backbones_of(model), model][0], device))
        return actual.keys() == expected.keys() and all(agree(actual[k], v, tolerance) for k, v in expected.items())

    def form(self) -> Literal["mean over labels", "mean over rows", "sum", "other", "random"]:
        """By the weights with which uneven parts add up to the whole. `attach` weights batches by labels otherwise.
        Nothing can be said of a loss that is "random", as with random masks, or of too few rows.
        """
        rows, batch = self._rows, self._collated(self._rows)
        with _TorchCalls() as of_all:
            whole, total = self._gradients(batch), self._items.count(batch)
        if self._trainer.args.world_size > 1:
            with _TorchCalls() as of_one:
                self._gradients(self._collated(rows[:1]))
            self.gathers_rows = of_all.gather_rows_beside(of_one)
        if of_all.weigh_classes:
            return "other"
        if len(rows) < FEWEST_ROWS:
            return "random"
        parts = []
        for part in (rows[:1], rows[1::3], [row for i, row in enumerate(rows) if i and i % 3 != 1]):
            batch = self._collated(part)
            # Also without labels: another rank's random masks may have left it some.
            gradients = self._gradients(batch)
            if count := self._items.count(batch):
                parts.append((gradients, count / total, len(part) / len(rows)))
        again = self._gradients(self._collated(rows))  # Whatever was found: ranks must make equally many passes.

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


class _TorchCalls(TorchFunctionMode):
    """What a loss asks of torch, for what its values on a few rows cannot show."""

    # Whether they have torch's own class-weighted mean, whichever classes the rows happen to have.
    weigh_classes = False

    def __init__(self) -> None:
        super().__init__()
        self._gathered: set[torch.Size] = set()
        self._gather_sizes = False

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if func in (cross_entropy, nll_loss) and kwargs.get("weight") is not None:
            self.weigh_classes |= kwargs.get("reduction") == "mean"
        if getattr(func, "__name__", "").startswith("all_gather") and isinstance([*args, 0, 0][1], torch.Tensor):
            self._gathered.add(args[1].shape)
            self._gather_sizes |= args[1].numel() == 1 and not args[1].is_floating_point()
        return func(*args, **kwargs)

    def gather_rows_beside(self, fewer_rows: "_TorchCalls") -> bool:
        """Code that gathers sizes first pads by itself. A sharded model's first pass may gather more weights."""
        ours, theirs = self._gathered, fewer_rows._gathered
        return bool(ours - theirs and theirs - ours) and not self._gather_sizes
