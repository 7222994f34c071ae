"""The callback that measures a few real training steps: their time, memory and tokens, and the first gradient."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from time import perf_counter
from typing import Any, NamedTuple

import torch
from transformers import TrainerCallback

from fastbatch.adapters.trainer.stand_ins import put_on
from fastbatch.adapters.trainer.unpad import unpadding_of
from fastbatch.collators.settings import IGNORED_LABEL
from fastbatch.common.nested import tensors_in
from fastbatch.common.overriding import overridden
from fastbatch.comparing.restoring import tensors_restored
from fastbatch.models.checking.structure import is_rate
from fastbatch.table.contents import Contents, contents_of
from fastbatch.training.tokens import input_masks
from fastbatch.training.weights import micro_batches_of


class Step(NamedTuple):
    seconds: float
    # Input tokens: the real ones, those that the model computed, and the real ones that repeated a prefix.
    real: int
    computed: float
    shared: float
    size: int  # What its time grows with, a decoder's tokens included.


class Meter(TrainerCallback):
    """Trains a copy of a trainer. The first step gives `gradient`. It is eager, unclipped and without dropout."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self._whole_run, self._first_step = trainer, ExitStack(), ExitStack()
        self.backbones = unpadding.backbones()[0] if (unpadding := unpadding_of(trainer)) else []
        self._steps: list[Step] = []
        self.gradient: list[torch.Tensor] = []
        self.first_batches: list[Contents] = []
        self._peak: Any = None
        self._begin_step()

    def run(self) -> "Meter":
        trainer, fetch = self.trainer, self.trainer.get_batch_samples
        put_on(trainer, {"get_batch_samples": lambda batches, *more: fetch(map(self._note, batches), *more)})
        trainer.callback_handler.callbacks.append(self)
        with self._whole_run, self._first_step:
            type(trainer).train(trainer)
        return self

    def _note(self, batch: object) -> object:
        for piece in micro_batches_of(batch):
            self._masks += _masks_in(piece)
            self.first_batches += [] if self.gradient else [contents_of([piece])]
            self._size += sum(tensor.numel() for _, tensor in tensors_in(piece))
        if not self._masks:
            raise ValueError("compare counts input_ids or an attention_mask, which these batches lack. Time two runs.")
        return batch

    def _begin_step(self) -> None:
        self._counts = [backbone.counts.copy() for backbone in self.backbones]
        self._masks, self._size, self._start = list[torch.Tensor](), 0, perf_counter()

    def on_train_begin(self, args: Any, *_: object, optimizer: Any = None, **__: object) -> None:
        # Weights outside the model, such as a learnt temperature, show only now.
        trained = {weight for group in optimizer.param_groups for weight in group["params"]}
        self._whole_run.enter_context(tensors_restored(trained.difference(self.trainer.model.parameters())))
        # Dropout is turned off by its rates, since a model checkpoints its activations only in training mode.
        for owner, name in _rates_of(self.trainer.model):
            self._first_step.enter_context(overridden(owner, **{name: 0.0}))
        self._first_step.enter_context(overridden(args, max_grad_norm=math.inf))
        self._first_step.enter_context(torch.compiler.set_stance("force_eager"))
        self._first_step.enter_context(counting_peak(args.device, partial(setattr, self, "_peak")))

    def on_pre_optimizer_step(self, args: object, state: Any, *_: object, **__: object) -> None:
        if not state.global_step:
            self._first_step.close()
            found = (weight.grad for weight in self.trainer.model.parameters() if weight.requires_grad)
            self.gradient = [torch.zeros(()) if x is None else x.to_dense().to("cpu", copy=True) for x in found]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
        if args.device.type != "cpu":
            torch.accelerator.synchronize(args.device)
        if state.global_step > 1:
            self._steps.append(self._step(perf_counter() - self._start))
        control.should_training_stop = state.global_step >= state.max_steps
        self._begin_step()

    def on_train_end(self, args: Any, *_: object, **__: object) -> None:
        if args.device.type == "cpu":  # Only the first step was counted, without what is always held.
            model, states = self.trainer.model, tensors_in(list(self.trainer.optimizer.state.values()))
            self._peak += sum(x.nbytes for x in (*model.parameters(), *model.buffers(), *(x for _, x in states)))
        elif self._peak is not None:
            graphs = sum(x.replayer.captured().bytes_held for x in self.backbones if x.replayer)
            self._peak = torch.get_device_module(args.device).max_memory_allocated(args.device) + graphs

    def _step(self, seconds: float) -> Step:
        real, padded = sum(int(mask.sum()) for mask in self._masks), sum(mask.numel() for mask in self._masks)
        counts = [backbone.counts - before for backbone, before in zip(self.backbones, self._counts, strict=True)]
        if not counts or not counts[0]["padded"]:
            return Step(seconds, real, padded, 0, self._size)
        # The first backbone may see a batch more than once, as for DPO's reference.
        scale, size = padded / counts[0]["padded"], sum(own["computed"] for own in counts)
        return Step(seconds, real, counts[0]["computed"] * scale, counts[0]["shared"] * scale, size)

    def figures(self, steps: int) -> dict[str, Any]:
        """Sums up the last steps, without those that took over three times what another's size explains."""
        warm, excess = [], 0.0
        for step in self._steps:
            scaled = [(other.seconds, max(step.size / max(other.size, 1), 1)) for other in self._steps]
            if step.seconds > 3 * min(seconds * ratio**2 for seconds, ratio in scaled):  # Attention is quadratic.
                excess += step.seconds - min(seconds * ratio for seconds, ratio in scaled)
            else:
                warm.append(step)
        seconds, real, computed, shared, _ = map(sum, zip(*warm[-steps:], strict=True))
        shares = {"padding": 1 - (real - shared) / computed, "shared": shared / real}
        return {"tokens_per_second": real / seconds, **shares, "peak_bytes": self._peak, "new_shapes_seconds": excess}


@contextmanager
def counting_peak(device: torch.device, note: Callable[[int], object]) -> Iterator[None]:
    """Notes the most that torch holds at once, beyond what it held before, if the device counts that."""
    allocator: Any = torch.get_device_module(device)
    if device.type == "cpu":
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler prints two lines each time.
        profile: Any = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
        with profile:
            yield
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        note(max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0)))
    elif hasattr(allocator, "max_memory_allocated"):
        allocator.reset_peak_memory_stats(device)
        before = allocator.memory_allocated(device)
        yield
        note(allocator.max_memory_allocated(device) - before)
    else:
        yield


def _rates_of(model: torch.nn.Module) -> list[tuple[object, str]]:
    """Finds the rates of dropout and noise in its modules and their configs."""
    modules = [part for part in model.modules() if not isinstance(part, torch.nn.RReLU)]
    owners = *modules, *(part.config for part in modules if hasattr(part, "config"))
    held = ((owner, name, value) for owner in owners for name, value in getattr(owner, "__dict__", {}).items())
    return [(x, name) for x, name, value in held if (type(value) is float or "neftune" in name) and is_rate(x, name)]


def _masks_in(batch: Any) -> list[torch.Tensor]:
    """Finds the real places of the inputs. Speech that a decoder writes down is counted by its labels."""
    if (lengths := getattr(batch, "row_lengths", None)) is not None:
        return [torch.arange(batch["input_ids"].numel()) < int(lengths.sum())]
    labels = batch.get("labels") if isinstance(batch, Mapping) and "input_features" in batch else None
    return [labels != IGNORED_LABEL] if isinstance(labels, torch.Tensor) and labels.ndim == 2 else input_masks(batch)
