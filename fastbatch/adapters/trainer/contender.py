"""One way of batching, on a twin of the user's trainer, and the steps that stand for its epoch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from statistics import fmean

import torch

from fastbatch.adapters.trainer.attach import attachment_of
from fastbatch.adapters.trainer.twins import ready_to_train
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.models.backbone import BackbonePatch
from fastbatch.models.patch import patches_in
from fastbatch.training.memory import bytes_held, peak_bytes_added
from fastbatch.training.placing import with_tensors
from fastbatch.training.steps import MicroBatches
from fastbatch.training.timing import mean_seconds, time_of, typical

# Steps differ much in their cost, so more are loaded than are timed, within these limits.
_LOADED_FOR_EACH, _MOST_BYTES, _MOST_SECONDS = 20, 1 << 28, 5


@dataclass
class Step:
    draws: list[object] = field(default_factory=list)
    # Input tokens: the real ones, and all that the model computes on.
    real: int = 0
    computed: int = 0
    # Those that a separate decoder computes on.
    decoded: int = 0
    nbytes: int = 0

    @property
    def cost(self) -> int:
        return self.computed + self.decoded


class Contender:
    def __init__(self, twin: Trainer, optimizer: torch.optim.Optimizer, steps: int) -> None:
        self._twin, self._optimizer, self._model = twin, optimizer, ready_to_train(twin)
        twin.optimizer = optimizer
        if all(
            group["lr"] is not None for group in optimizer.param_groups
        ):  # A trainer's own step may ask for the rate.
            twin.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.0)
        self._unpadded = next(iter(patches_in(twin.model, BackbonePatch)), None)
        self._has_decoder = getattr(getattr(twin.model, "config", None), "is_encoder_decoder", False)
        self._loaded, self._seconds_to_load = self._load(steps)
        self._costs = [step.cost for step in self._loaded]
        self.steps = [self._loaded[number] for number in typical(self._costs, steps)]
        self._timed: list[tuple[int, float]] = []
        self.peak_bytes: int | None = None

    @property
    def padding(self) -> float:
        return 1 - sum(step.real for step in self._loaded) / sum(step.computed for step in self._loaded)

    @property
    def tokens_per_second(self) -> float:
        """Workers load beside the training. Without them, a step waits for its batches."""
        both = mean_seconds(self._costs, self._timed), self._seconds_to_load
        seconds = max(both) if self._twin.args.dataloader_num_workers else sum(both)
        return fmean(step.real for step in self._loaded) / seconds

    def warm_up(self) -> None:
        """On its largest step, which also shows its memory. An accelerator is slow on each shape that is new to it."""
        largest, device = max(self._loaded, key=lambda step: step.cost), self._twin.args.device
        for step in (self.steps[0], *(self.steps[1:] if device.type != "cpu" else ())):
            self._train_on(step)
        states = [own for state in self._optimizer.state.values() for own in state.values() if torch.is_tensor(own)]
        held = bytes_held(device, [*self._model.parameters(), *self._model.buffers(), *states])
        added = peak_bytes_added(lambda: self._train_on(largest), device)
        self.peak_bytes = None if added is None else held + added

    def time_step(self, number: int) -> None:
        for step in self.steps[number : number + 1]:
            self._timed.append((step.cost, time_of(partial(self._train_on, step))[1]))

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

    def _draws(self) -> Iterator[object]:
        training = attachment_of(self._twin).training
        return iter(self._twin.get_train_dataloader() if training is None else training.loader)

    def _load(self, wanted: int) -> tuple[list[Step], float]:
        """The epoch's first steps, and the time that one takes to load. The first also pays for starting up."""
        draws, accumulated = self._draws(), self._twin.args.gradient_accumulation_steps
        steps: list[Step] = []
        seconds: list[float] = []
        while len(steps) < wanted * _LOADED_FOR_EACH:
            drawn, taken = time_of(lambda: [with_tensors(own, torch.Tensor.cpu) for own in islice(draws, accumulated)])
            if not drawn:
                break
            seconds.append(taken)
            steps.append(self._counted(drawn))
            is_full = sum(step.nbytes for step in steps) > _MOST_BYTES or sum(seconds[1:]) > _MOST_SECONDS
            if is_full and len(steps) >= wanted:
                break
        if not any(step.real for step in steps):
            raise ValueError(
                "compare counts tokens, and this trainer's batches have no input_ids or attention_mask with any. "
                "It cannot serve a trainer that makes its own inputs, such as GRPO's, or a model of images alone."
            )
        return steps, fmean(seconds[1:] or seconds)

    def _counted(self, draws: list[object]) -> Step:
        step = Step(draws)
        for batch in (own for draw in draws for own in (draw if isinstance(draw, MicroBatches) else [draw])):
            items = batch.items() if isinstance(batch, Mapping) else ()
            tensors = {str(name): own for name, own in items if isinstance(own, torch.Tensor)}
            step.nbytes += sum(own.nbytes for own in tensors.values())
            if self._has_decoder and (targets := tensors.get("decoder_input_ids", tensors.get("labels"))) is not None:
                step.decoded += targets.numel()
            if (packed := getattr(batch, "row_lengths", None)) is not None:
                step.real += int(packed.sum())
                step.computed += tensors["input_ids"].numel()
                continue
            for mask in _masks_in(tensors):
                step.real += int(mask.sum())
                lines, device = mask.reshape(-1, mask.shape[-1]).numpy(), self._twin.args.device
                step.computed += self._unpadded.tokens_computed(lines, device) if self._unpadded else lines.size
        return step


def _masks_in(tensors: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    """Of the inputs' real tokens, or of the frames of speech."""
    prefixes = [name.removesuffix("input_ids") for name in tensors if name.endswith("input_ids")]
    masks = []
    for prefix in [own for own in prefixes if own != "decoder_"] or [""]:
        ids, mask = tensors.get(f"{prefix}input_ids"), tensors.get(f"{prefix}attention_mask")
        if ids is not None and (mask is None or mask.shape != ids.shape):
            mask = torch.ones_like(ids)
        masks += [] if mask is None else [mask != 0]
    return masks
