"""Timing one strategy on the few steps that stand for its epoch."""

from collections.abc import Callable
from functools import partial
from statistics import fmean

import torch

from fastbatch.comparing.memory import bytes_held, peak_bytes_added
from fastbatch.comparing.step_tokens import Step, TokenCounter, bytes_of
from fastbatch.comparing.stepping import Stepper
from fastbatch.comparing.timing import Timed, mean_of_epoch, seconds_at, time_of, typical

# Steps differ much in their cost, so more are loaded than are timed, within these limits.
_LOADED_FOR_EACH, _MOST_BYTES, _MOST_SECONDS = 20, 1 << 28, 5


class StrategyRun:
    def __init__(self, stepper: Stepper, steps: int) -> None:
        self.stepper, trainer = stepper, stepper.trainer
        loaded, self._epoch_steps, self._seconds_to_load = _load(stepper, steps)
        counter = TokenCounter(trainer.model)
        if not any(counter.step_of(batches).real for batches in loaded):
            raise ValueError(
                "compare counts tokens, and this trainer's batches have no input_ids or attention_mask with any. "
                "It cannot serve a trainer that makes its own inputs, such as GRPO's, or a model of images alone."
            )
        for _ in range(2 if counter.is_unpadded else 0):  # Its first passes show whether it may stay so.
            stepper.train_on(loaded[0])
        self._loaded = [*map(counter.step_of, loaded)]
        self._usual = [self._loaded[number] for number in typical([step.cost for step in self._loaded], steps)]
        self._largest = max(self._loaded, key=lambda step: step.cost)
        self._timed: dict[int, Timed] = {}
        self.peak_bytes: int | None = None

    @property
    def typical_step(self) -> list[object]:
        return self._usual[len(self._usual) // 2].batches

    @property
    def padding(self) -> float:
        return 1 - self._mean(lambda step: step.real) / self._mean(lambda step: step.computed)

    @property
    def tokens_per_second(self) -> float:
        """Workers load beside the training. Without them, a step waits for its batches."""
        *usual, largest = (self._timed[number] for number in sorted(self._timed))
        both = seconds_at(self._mean(lambda step: step.cost), usual, largest), self._seconds_to_load
        seconds = max(both) if self.stepper.trainer.args.dataloader_num_workers else sum(both)
        return self._mean(lambda step: step.real) / seconds

    def _mean(self, tokens: Callable[[Step], int]) -> float:
        return mean_of_epoch([*map(tokens, self._loaded)], self._epoch_steps)

    def warm_up(self) -> None:
        """A device is slow on each shape that is new to it, and the first strategy to meet one would pay for all.

        The largest step then shows its memory.
        """
        stepper, device = self.stepper, self.stepper.trainer.args.device
        for step in self._usual:
            stepper.train_on(step.batches)
        states = [value for state in stepper.optimizer.state.values() for value in state.values()]
        tensors = [*stepper.model.parameters(), *stepper.model.buffers(), *filter(torch.is_tensor, states)]
        held = bytes_held(device, tensors)
        added = peak_bytes_added(partial(stepper.train_on, self._largest.batches), device)
        self.peak_bytes = None if added is None else held + added

    def time_next(self, start: float) -> None:
        """Goes round its steps once, from that share of the way on."""
        steps = [*self._usual, self._largest]
        if len(self._timed) < len(steps):
            number = (round(start * len(steps)) + len(self._timed)) % len(steps)
            self._timed[number] = steps[number].cost, time_of(partial(self.stepper.train_on, steps[number].batches))[1]


def _load(stepper: Stepper, wanted: int) -> tuple[list[list[object]], int, float]:
    """The epoch's first steps, its number of steps, and the time to load one. The first also pays for starting up."""
    coming, epoch_steps = stepper.epoch()
    loaded: list[list[object]] = []
    seconds, size = list[float](), 0
    while len(loaded) < wanted * _LOADED_FOR_EACH:
        batches, taken = time_of(lambda: next(coming, []))
        if not batches:
            break
        loaded.append(batches)
        seconds.append(taken)
        size += bytes_of(batches)
        if (size > _MOST_BYTES or sum(seconds[1:]) > _MOST_SECONDS) and len(loaded) > wanted:
            break
    return loaded, epoch_steps, fmean(seconds[1:] or seconds or [0])
