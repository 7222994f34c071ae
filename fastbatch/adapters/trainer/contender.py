"""One way of batching, on a twin of the user's trainer, and the steps that stand for its epoch."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from operator import length_hint
from statistics import fmean

import torch

from fastbatch.adapters.trainer.attach import attachment_of
from fastbatch.adapters.trainer.counting import Step, TokenCounter
from fastbatch.adapters.trainer.twins import ready_to_train
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.training.memory import bytes_held, peak_bytes_added
from fastbatch.training.placing import with_tensors
from fastbatch.training.timing import Timed, mean_of_epoch, seconds_at, time_of, typical

# Steps differ much in their cost, so more are loaded than are timed, within these limits.
_LOADED_FOR_EACH, _MOST_BYTES, _MOST_SECONDS = 20, 1 << 28, 5


class Contender:
    def __init__(self, twin: Trainer, optimizer: torch.optim.Optimizer, steps: int) -> None:
        self._twin, self._optimizer, self._model = twin, optimizer, ready_to_train(twin)
        twin.optimizer = optimizer
        if all(
            group["lr"] is not None for group in optimizer.param_groups
        ):  # A trainer's own step may ask for the rate.
            twin.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.0)
        training = attachment_of(twin).training
        loader = twin.get_train_dataloader() if training is None else training.loader
        self._epoch_steps = math.ceil(length_hint(loader) / twin.args.gradient_accumulation_steps)
        self._loaded, self._seconds_to_load = self._load(iter(loader), steps)
        self._usual = [self._loaded[number] for number in typical([step.cost for step in self._loaded], steps)]
        self._largest = max(self._loaded, key=lambda step: step.cost)
        self._timed: dict[int, Timed] = {}
        self.peak_bytes: int | None = None

    @property
    def padding(self) -> float:
        return 1 - self._mean(lambda step: step.real) / self._mean(lambda step: step.computed)

    @property
    def tokens_per_second(self) -> float:
        """Workers load beside the training. Without them, a step waits for its batches."""
        *usual, largest = (self._timed[number] for number in sorted(self._timed))
        both = seconds_at(self._mean(lambda step: step.cost), usual, largest), self._seconds_to_load
        seconds = max(both) if self._twin.args.dataloader_num_workers else sum(both)
        return self._mean(lambda step: step.real) / seconds

    def _mean(self, tokens: Callable[[Step], int]) -> float:
        return mean_of_epoch([*map(tokens, self._loaded)], self._epoch_steps)

    def warm_up(self) -> None:
        """A device is slow on each shape that is new to it, and the first strategy to meet one would pay for all.

        The largest step then shows its memory.
        """
        largest, device = self._largest, self._twin.args.device
        for step in self._usual:
            self._train_on(step)
        states = [own for state in self._optimizer.state.values() for own in state.values() if torch.is_tensor(own)]
        held = bytes_held(device, [*self._model.parameters(), *self._model.buffers(), *states])
        added = peak_bytes_added(lambda: self._train_on(largest), device)
        self.peak_bytes = None if added is None else held + added

    def time_next(self, start: float) -> None:
        """Goes round its steps once, from that share of the way on."""
        steps = [*self._usual, self._largest]
        if len(self._timed) < len(steps):
            number = (round(start * len(steps)) + len(self._timed)) % len(steps)
            self._timed[number] = steps[number].cost, time_of(partial(self._train_on, steps[number]))[1]

    def _train_on(self, step: Step) -> None:
        twin, args = self._twin, self._twin.args
        draws = (with_tensors(draw, torch.Tensor.detach) for draw in step.draws)  # A loss may take a batch apart.
        batches, items = twin.get_batch_samples(draws, len(step.draws), args.device)
        twin.current_gradient_accumulation_steps = len(batches)
        for batch in batches:
            twin.training_step(self._model, batch, items)
        # Under float16 the first steps overflow, and even a learning rate of zero would then spoil the weights.
        for weight in self._model.parameters() if twin.accelerator.scaler is not None else ():
            if weight.grad is not None:
                weight.grad.nan_to_num_(0, 0, 0)
        if args.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), args.max_grad_norm)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._model.zero_grad()
        if args.device.type != "cpu":
            torch.accelerator.synchronize(args.device)

    def _load(self, draws: Iterator[object], wanted: int) -> tuple[list[Step], float]:
        """The epoch's first steps, and the time that one takes to load. The first also pays for starting up."""
        accumulated = self._twin.args.gradient_accumulation_steps
        counter = TokenCounter(self._twin.model, self._twin.args.device)
        steps: list[Step] = []
        seconds: list[float] = []
        while len(steps) < wanted * _LOADED_FOR_EACH:
            drawn, taken = time_of(lambda: [with_tensors(own, torch.Tensor.cpu) for own in islice(draws, accumulated)])
            if not drawn:
                break
            seconds.append(taken)
            steps.append(counter.step_of(drawn))
            is_full = sum(step.nbytes for step in steps) > _MOST_BYTES or sum(seconds[1:]) > _MOST_SECONDS
            if is_full and len(steps) > wanted:
                break
        if not any(step.real for step in steps):
            raise ValueError(
                "compare counts tokens, and this trainer's batches have no input_ids or attention_mask with any. "
                "It cannot serve a trainer that makes its own inputs, such as GRPO's, or a model of images alone."
            )
        return steps, fmean(seconds[1:] or seconds)
