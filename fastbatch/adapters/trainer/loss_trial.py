"""Trying a trainer's loss on real rows, to see what may be done to its batches without changing its gradient."""

import copy
import inspect
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.nn.functional import cross_entropy, nll_loss
from torch.overrides import TorchFunctionMode
from transformers import TrainerState

from fastbatch._core.overriding import overridden
from fastbatch.adapters.trainer.loaders import collating
from fastbatch.adapters.trainer.steps import items_argument, loss_items
from fastbatch.adapters.trainer.upstream import AUTOCAST_MARK, Trainer, on_device
from fastbatch.collators.kinds import parts_of
from fastbatch.models import upstream
from fastbatch.models.directions import Directions, directed
from fastbatch.models.kinds import backbones_of, rounding_of
from fastbatch.models.layout import Layout
from fastbatch.models.outputs import agree, mapped
from fastbatch.models.state import State
from fastbatch.models.traceless import memory_preserved, preserved, traceless
from fastbatch.models.unpad import language_heads, without_logits
from fastbatch.table.row_source import Row
from fastbatch.training.trial_rows import length_of, trial_rows

Loss = Callable[..., Any]
_ASSUMED_STEPS = 1000


@dataclass(frozen=True)
class Findings:
    """The defaults are what is safe when nothing is known."""

    is_mean: bool = False
    skips_logits: bool = False
    # Each row counts alike, however many labels it has.
    by_rows: bool = False

    def __and__(self, other: "Findings") -> "Findings":
        is_mean = self.is_mean and other.is_mean and self.by_rows == other.by_rows
        return Findings(is_mean, self.skips_logits and other.skips_logits, self.by_rows and other.by_rows)


def try_loss(trainer: Trainer, compute_loss: Loss) -> Findings:
    """Leaves no trace on the model, the trainer or its collator. A loss that fails here fails in training too."""
    model, found = trainer.model, Findings()
    backbones = backbones_of(model)
    still = [part for backbone in backbones for part in backbone.modules()]
    still += [part for part in model.modules() if "Dropout" in type(part).__name__]
    # Full precision shows smaller differences, but flash attention has none.
    needs_autocast = any("flash" in upstream.attention_name(backbone.config) for backbone in backbones)
    with (
        traceless(model, trainer.args.device),
        memory_preserved(model),
        preserved(trainer, [name for name in vars(trainer) if "dataset" in name]),
        preserved(trainer.data_collator),
        preserved(parts_of(trainer.data_collator).masker),
        overridden(trainer, current_gradient_accumulation_steps=1, log=lambda *_, **__: None),
        overridden(trainer.args, average_tokens_across_devices=False),
        trainer.accelerator.autocast() if needs_autocast else nullcontext(),
        torch.enable_grad(),
    ):
        model.train()
        for part in still:
            part.training = False
        try:
            rows, telling = trial_rows(trainer.train_dataset, trainer.args.train_batch_size)
            trial = _Trial(trainer, compute_loss, rows)
            found = Findings(skips_logits=not _names_logits(trainer, compute_loss) and trial.skips_logits())
            with without_logits(language_heads(model) if found.skips_logits else []):
                forms = {trial.form()}
                if trainer.args.world_size > 1 and _own_code(trainer, compute_loss):
                    with overridden(trainer, state=_near_the_end(trainer)):  # A term may warm up.
                        forms.add(trial.form())
            is_mean = telling and forms in ({"mean over labels"}, {"mean over rows"})
            return Findings(is_mean, found.skips_logits, forms in ({"mean over rows"}, {"sum"}))
        except Exception:
            return found


def _own_code(trainer: Trainer, compute_loss: Loss) -> list[Callable[..., object]]:
    """The parts of the loss that the user wrote."""
    inherited = (vars(kind).get("compute_loss") for kind in type(trainer).__mro__)
    parts = compute_loss, trainer.compute_loss_func, *inherited
    libraries = "transformers.", "trl."
    return [part for part in parts if part and not str(getattr(part, "__module__", "")).startswith(libraries)]


def _names_logits(trainer: Trainer, compute_loss: Loss) -> bool:
    """A loss that reads them only in some steps, or only if there are any, would pass the trial."""

    def names(code: object) -> bool:
        constants = getattr(code, "co_consts", ())
        return "logits" in getattr(code, "co_names", ()) + constants or any(map(names, constants))

    return any(names(getattr(inspect.unwrap(part), "__code__", None)) for part in _own_code(trainer, compute_loss))


def _near_the_end(trainer: Trainer) -> TrainerState:
    state = copy.copy(trainer.state)
    state.max_steps = state.max_steps or _ASSUMED_STEPS
    state.global_step, state.epoch = state.max_steps - 1, float(trainer.args.num_train_epochs)
    return state


class _Trial:
    def __init__(self, trainer: Trainer, compute_loss: Loss, rows: list[Row]) -> None:
        self._trainer, self._compute_loss, self._rows = trainer, compute_loss, rows
        self._collate, self._items, self._gains = collating(trainer), loss_items(trainer), _Gains()

    def _collated(self, rows: list[Row]) -> dict[str, object]:
        return on_device(self._trainer, self._collate([copy.copy(row) for row in rows]))

    def _slopes(self, batch: dict[str, object]) -> dict[object, torch.Tensor]:
        """The loss, and its gradient by each gain."""
        count = items_argument(self._trainer, batch, self._items.count(batch))
        with directed(Directions(changes=(self._gains.applied,), frozen=True)):
            loss = self._compute_loss(self._trainer.model, copy.copy(batch), num_items_in_batch=count)
        return {"loss": loss.detach().float(), **self._gains.slopes(loss)}

    def _agree(self, found: dict[object, torch.Tensor], expected: dict[object, torch.Tensor]) -> bool:
        model, device = self._trainer.model, self._trainer.args.device
        with self._trainer.accelerator.autocast() if hasattr(model, AUTOCAST_MARK) else nullcontext():
            tolerance = max(1e-4, 4 * rounding_of(backbones_of(model)[0], device))
        return found.keys() == expected.keys() and all(agree(found[k], v, tolerance) for k, v in expected.items())

    def skips_logits(self) -> bool:
        """On the shortest rows: all logits of a whole batch may take more memory than training ever will."""
        if not (heads := language_heads(self._trainer.model)):
            return False
        try:
            batch = self._collated(sorted(self._rows, key=length_of)[:2])
            batch = batch if self._items.count(batch) else self._collated(self._rows)
            expected, before = self._slopes(batch), [head.passes_without_logits for head in heads]
            with warnings.catch_warnings(), without_logits(heads):
                warnings.simplefilter("ignore")
                found = self._slopes(batch)
            return self._agree(found, expected) and before != [head.passes_without_logits for head in heads]
        except Exception:
            return False

    def form(self) -> Literal["mean over labels", "mean over rows", "sum", "other"]:
        """By the weights with which uneven parts add up to the whole. `attach` weights batches by labels otherwise.

        A backbone whose padded places the loss turns out to read keeps its padding from here on.
        """
        rows, batch = self._rows, self._collated(self._rows)
        with _ClassWeights() as class_weights:
            whole, total = self._slopes(batch), self._items.count(batch)
        self._gains.give_up_where_padding_is_read()
        if class_weights.seen or len(rows) < 3:
            return "other"
        parts = []
        for own in (rows[:1], rows[1::3], [row for i, row in enumerate(rows) if i and i % 3 != 1]):
            batch = self._collated(own)
            slopes = self._slopes(batch)  # Also without labels: another rank's random masks may have left it some.
            if count := self._items.count(batch):
                parts.append((slopes, count / total, len(own) / len(rows)))

        def add_up(weights: list[float]) -> bool:
            summed = {key: sum(p[0].get(key, 0) * w for p, w in zip(parts, weights, strict=True)) for key in whole}
            return self._agree({key: torch.as_tensor(value) for key, value in summed.items()}, whole)

        if add_up([1 if self._items.sums else by_labels for _, by_labels, _ in parts]):
            return "mean over labels"
        if add_up([by_rows for _, _, by_rows in parts]):
            return "mean over rows"
        return "sum" if add_up([1] * len(parts)) else "other"


class _Gains:
    """Made-up weights on the backbones' outputs. Their gradient stands for the model's, at the cost of a head's.

    The loss alone would not do: a fresh model has about the same on every row.
    """

    def __init__(self) -> None:
        self._weights: dict[tuple[State, str, int], torch.Tensor] = {}
        self._at_padding: dict[State, torch.Tensor] = {}
        self._read: list[State] = []

    def applied(self, backbone: State, output: object, layout: Layout | None) -> object:
        def scaled(name: str, values: torch.Tensor) -> torch.Tensor:
            if not values.is_floating_point() or "attentions" in name:
                return values
            ones = torch.ones(values.shape[-1], device=values.device, requires_grad=True)
            values = values * self._weights.setdefault((backbone, name, len(ones)), ones).to(values.dtype)
            if layout is None or values.ndim != 3:
                return values
            # Not zeros, where a square that reads them has no slope.
            one = self._at_padding.setdefault(backbone, torch.ones((), device=values.device, requires_grad=True))
            direction = torch.randn(values.shape[1:], generator=torch.Generator().manual_seed(0)).to(values)
            return values.where(~layout.left_out.to(values.device)[..., None], one * direction)

        return mapped(output, scaled)

    def slopes(self, loss: torch.Tensor) -> dict[object, torch.Tensor]:
        weights = self._weights | self._at_padding
        found = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
        slopes: dict[object, torch.Tensor] = {k: s for k, s in zip(weights, found, strict=True) if s is not None}
        self._read += [backbone for backbone in self._at_padding if slopes.pop(backbone, 0) != 0]
        return slopes

    def give_up_where_padding_is_read(self) -> None:
        for backbone in self._read:
            backbone.given_up = "the loss reads its outputs at padded places"
            backbone.tell(f"{backbone.name} keeps its padding, because {backbone.given_up}. Mask them to unpad it.")


class _ClassWeights(TorchFunctionMode):
    """Sees torch's own class-weighted mean, whichever classes the trial's rows happen to have."""

    seen = False

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if func in (cross_entropy, nll_loss) and kwargs.get("weight") is not None:
            self.seen |= kwargs.get("reduction") == "mean"
        return func(*args, **kwargs)
