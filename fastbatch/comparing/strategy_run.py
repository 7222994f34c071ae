"""Timing one strategy on the few steps that stand for its epoch."""

import math
from collections.abc import Callable
from functools import partial
from statistics import fmean

import torch

from fastbatch.comparing.memory import bytes_held, peak_bytes_added
from fastbatch.comparing.new_shapes import FirstRun, Shape, seconds_for_new_shapes, shapes_expected
from fastbatch.comparing.step_tokens import Step, TokenCounter, bytes_of
from fastbatch.comparing.stepping import Stepper
from fastbatch.comparing.timing import mean_of_epoch, seconds_at, time_of, typical

# Steps differ much in their cost, so more are loaded than are timed, within these limits.
_LOADED_FOR_EACH, _MOST_BYTES, _MOST_SECONDS = 20, 1 << 28, 5
# A compiler settles on the shapes that come first, so a compiled model starts as its epoch would.
_OPENING_STEPS = 12


class StrategyRun:
    def __init__(self, stepper: Stepper, steps: int) -> None:
        self.stepper, trainer = stepper, stepper.trainer
        loaded, self._epoch_steps, self._seconds_to_load = _load(stepper, steps)
        counter = TokenCounter(trainer.model, stepper.backbones)
        if not any(counter.step_of(batches).real for batches in loaded):
            raise ValueError(
                "compare counts tokens, and this trainer's batches have no input_ids or attention_mask with any. "
                "It cannot serve a trainer that makes its own inputs, such as GRPO's, or a model of images alone."
            )
        # Any run pays to start. An unpadded model's first pass also runs the check.
        with torch.compiler.set_stance("force_eager"):
            stepper.train_on(loaded[0])
        # These two have seconds by a step's number, of its first run and of a later one.
        self._cold: dict[int, float] = {}
        self._warm: dict[int, float] = {}
        if stepper.is_compiled:
            torch.compiler.reset()  # Strategies would otherwise share their graphs, and the limit on their number.
            self._cold = dict(enumerate(map(self._time, loaded[:_OPENING_STEPS])))
        self._loaded = [*map(counter.step_of, loaded)]
        costs = [step.cost for step in self._loaded]
        self._usual, self._largest = typical(costs, steps), costs.index(max(costs))
        self._turns = 0
        self.peak_bytes: int | None = None

    @property
    def typical_step(self) -> list[object]:
        return self._loaded[self._usual[len(self._usual) // 2]].batches

    @property
    def padding(self) -> float:
        return 1 - self._mean(lambda step: step.real - step.shared) / self._mean(lambda step: step.computed)

    @property
    def shared(self) -> float:
        return self._mean(lambda step: step.shared) / self._mean(lambda step: step.real)

    def tokens_per_second(self, for_new_shapes: float) -> float:
        """Workers load beside the training. Without them, a step waits for its batches."""
        both = self._seconds_at(self._mean(lambda step: step.cost)), self._seconds_to_load
        seconds = max(both) if self.stepper.trainer.args.dataloader_num_workers else sum(both)
        return self._mean(lambda step: step.real) / (seconds + for_new_shapes / self._steps_of_run())

    def seconds_for_new_shapes(self, paid: dict[Shape, float]) -> float:
        """In the whole run. `paid` is shared by the strategies of a process."""
        runs = [
            FirstRun(step.shapes, cold, self._warm.get(number) or self._seconds_at(step.cost))
            for number, cold in self._cold.items()
            for step in [self._loaded[number]]
        ]
        expected = shapes_expected([step.shapes for step in self._loaded], self._steps_of_run())
        return seconds_for_new_shapes(runs, expected, {} if self.stepper.is_compiled else paid)

    def _steps_of_run(self) -> int:
        args, epoch = self.stepper.trainer.args, max(self._epoch_steps, len(self._loaded))
        return int(args.max_steps if args.max_steps > 0 else max(math.ceil(epoch * args.num_train_epochs), 1))

    def _seconds_at(self, cost: float) -> float:
        *usual, largest = ((self._loaded[number].cost, self._warm[number]) for number in (*self._usual, self._largest))
        return seconds_at(cost, usual, largest)

    def _mean(self, tokens: Callable[[Step], int]) -> float:
        return mean_of_epoch([*map(tokens, self._loaded)], self._epoch_steps)

    def warm_up(self) -> None:
        """The first run of each step shows what its shapes cost. The largest step then shows its memory."""
        stepper, device = self.stepper, self.stepper.trainer.args.device
        for number in (*self._usual, self._largest):
            self._cold.setdefault(number, self._time(self._loaded[number].batches))
        states = [value for state in stepper.optimizer.state.values() for value in state.values()]
        tensors = [*stepper.model.parameters(), *stepper.model.buffers(), *filter(torch.is_tensor, states)]
        held = bytes_held(device, tensors)
        added = peak_bytes_added(partial(stepper.train_on, self._loaded[self._largest].batches), device)
        self.peak_bytes = None if added is None else held + added

    def time_next(self, start: float) -> None:
        """Goes round its steps once, from that share of the way on."""
        numbers = [*self._usual, self._largest]
        if self._turns < len(numbers):
            number = numbers[(round(start * len(numbers)) + self._turns) % len(numbers)]
            self._warm[number] = self._time(self._loaded[number].batches)
            self._turns += 1

    def _time(self, batches: list[object]) -> float:
        return time_of(partial(self.stepper.train_on, batches))[1]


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
