"""The line that says what unpadding has saved, as counted in the real passes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from transformers import TrainerCallback

from fastbatch.adapters.choice import Choice
from fastbatch.adapters.trainer.engines import why_not_split
from fastbatch.adapters.trainer.merging import Merging
from fastbatch.adapters.trainer.profiles import datasets_of, own_sampler, own_steps
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.common.log import log_line
from fastbatch.models.forward.backbone import PassTokens, UnpaddedBackbone
from fastbatch.models.running.replay import Captured
from fastbatch.planning.batches import USUAL_PIECES, BatchSpec
from fastbatch.planning.cost import Padded
from fastbatch.training.collation import is_stream
from fastbatch.training.tokens import input_masks

_FIRST_STEPS = 5
# A smaller share of the tokens counts as nothing.
_LEAST_SAVING = 0.01
# The lengths of this many batches are kept, to tell what other batches would save.
_BATCHES_KEPT = 1000
_NO_PADDING = "by their attention masks, these batches have no padding for any strategy to save"


@dataclass
class Tokens:
    """Of some backbones' passes in training steps. `kept` has those that kept their padding, by the reason."""

    backbones: list[UnpaddedBackbone] = field(default_factory=list)
    padded: int = 0
    computed: int = 0
    shared: int = 0
    kept: Counter[str] = field(default_factory=Counter)
    # Those with gradients. An encoder's and its decoder's count as one.
    passes: int = 0

    def begin_step(self) -> None:
        for backbone in self.backbones:
            backbone.passes = []

    def end_step(self) -> None:
        counts = [0]
        for backbone in self.backbones:
            passes, backbone.passes = backbone.passes or [], None
            counts.append(sum(counted.has_gradients and counted.computed > 0 for counted in passes))
            for counted in passes:
                self.add(counted)
        self.passes += max(counts)

    def add(self, counted: PassTokens) -> None:
        self.padded, self.computed = self.padded + counted.padded, self.computed + counted.computed
        self.shared += counted.shared
        if counted.why:
            self.kept[counted.why] += counted.padded

    @property
    def saving(self) -> float:
        return 1 - self.computed / self.padded if self.padded else 0

    def __str__(self) -> str:
        shared = f" ({self.shared:,} were repeats of a prefix)" if self.shared else ""
        change = f"{self.saving:.1%} fewer" if self.saving >= 0 else f"{-self.saving:.1%} more, with a graph's filler"
        return f"computed {self.computed:,} tokens for {self.padded:,} padded ones, {change}{shared}"


class SavingsLog(TrainerCallback):
    def __init__(
        self, trainer: Trainer, choice: Choice, backbones: Callable[[], list[list[UnpaddedBackbone]]], merging: Merging
    ) -> None:
        self._trainer, self._backbones, self._merging = trainer, backbones, merging
        self._is_in_step, self.micro_batches = False, 0
        self._is_planned = not choice.is_default and choice.strategy != "unpadded"
        self.tokens, self._of_others, self._steps = Tokens(), Tokens(), 0
        # For each batch: its lengths as (rows, parts), still on the device, and its padded size.
        self._batches: list[tuple[torch.Tensor, int]] = []

    def on_train_begin(self, *_: object, **__: object) -> None:
        trained, *others = self._backbones()
        self.tokens, self._of_others = Tokens(trained), Tokens([patch for model in others for patch in model])
        self._steps, self.micro_batches, self._batches = 0, 0, []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._is_in_step = True
        self.tokens.begin_step()
        self._of_others.begin_step()

    def note_lengths(self, inputs: object) -> None:
        """Of a batch that goes to the loss, for as long as nothing has been saved."""
        if not self._is_in_step or self.tokens.saving >= _LEAST_SAVING:
            return
        masks = input_masks(inputs)
        padded = sum(mask.numel() for mask in masks)
        if not self.tokens.backbones:
            why = ", because it has no transformers backbone that takes an attention_mask"
            self.tokens.add(PassTokens(padded, padded, why))
        is_by_row = len({mask.shape[:-1] for mask in masks}) == 1 and masks[0].ndim == 2
        if is_by_row and len(self._batches) < _BATCHES_KEPT:
            self._batches.append((torch.stack([mask.sum(1) for mask in masks], 1), padded))

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        """Not at the step's end, where other callbacks evaluate and generate."""
        self._is_in_step, self._steps = False, self._steps + 1
        self.tokens.end_step()
        self._of_others.end_step()

    def on_step_end(self, *_: object, **__: object) -> None:
        if self._steps == _FIRST_STEPS:
            self._log()

    def on_train_end(self, *_: object, **__: object) -> None:
        if self._steps not in (0, _FIRST_STEPS):
            self._log()
        self.tokens.backbones, self._of_others.backbones, self._batches = [], [], []

    def _log(self) -> None:
        args, tokens = self._trainer.args, self.tokens
        if args.process_index or (self._is_planned and not tokens.backbones):
            return
        steps = f"in {self._steps:,} step{'s' * (self._steps > 1)}{' on rank 0' * (args.world_size > 1)}"
        if not tokens.padded:
            log_line(f"fastbatch: nothing was saved {steps}, because no tokens went to a backbone that it can unpad")
            return
        parts = [f"fastbatch: {steps}, the model {tokens}"]
        if tokens.saving > 0:
            used = (patch.support.method for patch in tokens.backbones if patch.support)
            methods = dict.fromkeys(f'"{method.name}"' for method in used if method)
            parts += [f"unpadded by {' and '.join(methods)}"] if methods else []
        graphs = self._graphs()
        has_gained = tokens.saving >= _LEAST_SAVING or graphs or 0 < tokens.passes < self.micro_batches
        advice = None if has_gained or self._is_planned else self._advice()
        if 2 * tokens.kept.total() > tokens.padded and advice != _NO_PADDING:
            parts.append(f"it kept its padding{tokens.kept.most_common(1)[0][0]}")
        if self._of_others.padded:
            parts.append(f"the models beside it {self._of_others}")
        log_line("; ".join(filter(None, [*parts, self._passes(), graphs, advice])))

    def _passes(self) -> str:
        """Says how many passes the micro-batches took, and what would make them fewer."""
        passes, merging = self.tokens.passes, self._merging
        if not passes or (self.micro_batches == self._steps == passes and not merging.step.was_found):
            return ""
        counted = _passes_for(passes, self.micro_batches)
        if merging.why_apart:
            return f"{counted}: micro-batches stayed apart, because {merging.why_apart}"
        if merging.step.wanted_bound and len(self.tokens.backbones) == 1:  # A decoder's calls cannot be known ahead.
            return f"{counted}, and pass_tokens={merging.step.wanted_bound} would make it one for each step"
        if not merging.step.was_found and 2 * self.tokens.kept.total() <= self.tokens.padded:
            return f"{counted}: micro-batches stayed apart, because the backbone does not get their ids as they are"
        return counted

    def _graphs(self) -> str:
        replayers = filter(None, (patch.replayer for patch in (*self.tokens.backbones, *self._of_others.backbones)))
        graphs, seconds, held = map(sum, zip(Captured(), *(replayer.captured() for replayer in replayers), strict=True))
        counted = "1 graph" if graphs == 1 else f"{graphs} graphs"
        return f"{counted}, captured in {seconds:.1f} s, with {held / 1e9:.2f} GB held" if graphs else ""

    def _advice(self) -> str:
        """What other batches of the rows seen so far would have saved."""
        trainer, size = self._trainer, self._trainer.args.train_batch_size
        if (sampler := own_sampler(trainer)) is not None:
            return f"another strategy would discard {sampler}"
        shapes = {tuple(lengths.shape) for lengths, _ in self._batches}
        if len({parts for _, parts in shapes}) != 1 or max(shapes)[0] > size:  # A row may take several lines.
            return "fb.compare(trainer) shows what another strategy would save"
        batches = [lengths.cpu().numpy() for lengths, _ in self._batches]
        padded, sizes = sum(padded for _, padded in self._batches), np.concatenate(batches)
        if sizes.sum() > (1 - _LEAST_SAVING) * padded:
            return _NO_PADDING
        if (trimmed := 1 - sum(len(batch) * batch.max(0).sum() for batch in batches) / padded) > 0.25:
            return f"padding each batch only as far as its longest row would save {trimmed:.0%}"
        specs = {'strategy="uniform"': BatchSpec(size)}
        if trainer.args.gradient_accumulation_steps == 1 and size >= 2 * USUAL_PIECES and _can_split(trainer):
            split = f'strategy="split" with micro_batches={USUAL_PIECES}'
            specs[split] = BatchSpec(size, strategy="split", pieces=USUAL_PIECES)
        savings = []
        for name, spec in specs.items():
            plan = spec.planner(sizes).plan(0)
            saving = 1 - Padded().of_batches(sizes[plan.indices], plan.offsets).sum() / padded
            savings.append(f"{name} would save {max(saving, 0):.0%}")
        return f"on these {len(sizes):,} rows, {', and '.join(savings)}"


def _passes_for(passes: int, micro_batches: int) -> str:
    counted = "1 pass" if passes == 1 else f"{passes:,} passes"
    return f"{counted} for {micro_batches:,} micro-batch{'' if micro_batches == 1 else 'es'}"


def _can_split(trainer: Trainer) -> bool:
    has_one_dataset = not is_stream(trainer.train_dataset) and not datasets_of(trainer)
    return has_one_dataset and not own_steps(trainer) and why_not_split(trainer) is None
