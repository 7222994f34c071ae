"""The line that says what unpadding has saved, as counted in the real passes."""

from collections import Counter
from collections.abc import Callable, Mapping

import torch
from transformers import TrainerCallback

from fastbatch.adapters.choice import Choice
from fastbatch.adapters.savings import Savings, in_words, savings_of
from fastbatch.adapters.trainer.merging import Merging
from fastbatch.adapters.trainer.profiles import own_sampler
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.common.log import log_line
from fastbatch.models.forward.backbone import UnpaddedBackbone
from fastbatch.models.forward.plan import Kept
from fastbatch.models.running.replay import Captured
from fastbatch.planning.cost import padding_of
from fastbatch.reporting import advice
from fastbatch.table.arrow import has_transform, is_dataset
from fastbatch.table.parts import sampled_rows
from fastbatch.table.sources import source_of
from fastbatch.training.tokens import input_masks

_FIRST_STEPS = 5
# The lengths of this many batches are kept, to tell what other batches would save.
_BATCHES_KEPT = 1000
_NO_BACKBONE = Kept(", because it has no transformers backbone that takes an attention_mask")


class _InSteps:
    """The counts of some backbones, without what they compute between training steps."""

    def __init__(self, backbones: list[UnpaddedBackbone]) -> None:
        self.backbones, self.counts = backbones, [Counter[object]() for _ in backbones]
        self.begin_step()

    def begin_step(self) -> None:
        self._before = [backbone.counts.copy() for backbone in self.backbones]

    def end_step(self) -> None:
        for counts, backbone, before in zip(self.counts, self.backbones, self._before, strict=True):
            counts.update(backbone.counts - before)


class SavingsLog(TrainerCallback):
    def __init__(
        self, trainer: Trainer, choice: Choice, backbones: Callable[[], list[list[UnpaddedBackbone]]], merging: Merging
    ) -> None:
        self._trainer, self._backbones, self._merging = trainer, backbones, merging
        self._is_planned = not choice.is_default and choice.strategy != "unpadded"
        self._is_grouped = self._is_planned and choice.strategy not in ("random", "split")
        self._start([], [])

    def _start(self, trained: list[UnpaddedBackbone], others: list[UnpaddedBackbone]) -> None:
        self._trained, self._others = _InSteps(trained), _InSteps(others)
        self._is_in_step, self._steps, self.micro_batches, self._padded = False, 0, 0, 0
        # For each batch: its lengths as (rows, parts), still on the device, and its padded size.
        self._batches: list[tuple[torch.Tensor, int]] = []
        self._has_masks = False

    @property
    def tokens(self) -> Savings:
        """Gives the savings of the trained model in the latest run."""
        if not self._trained.counts:
            return Savings(self._padded, self._padded, kept=_NO_BACKBONE)
        return savings_of(self._trained.counts)

    def on_train_begin(self, *_: object, **__: object) -> None:
        trained, *others = self._backbones()
        self._start(trained, [patch for model in others for patch in model])

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._is_in_step = True
        self._trained.begin_step()
        self._others.begin_step()

    def note_lengths(self, inputs: object) -> None:
        """Notes those of a batch that goes to the loss, for as long as next to no tokens have been saved."""
        if not self._is_in_step or any(advice.helps(own["padded"], own["computed"]) for own in self._trained.counts):
            return
        masks = input_masks(inputs)
        self._padded += (padded := sum(mask.numel() for mask in masks))
        self._has_masks = isinstance(inputs, Mapping) and any(str(name).endswith("attention_mask") for name in inputs)
        is_by_row = len({mask.shape[:-1] for mask in masks}) == 1 and masks[0].ndim == 2
        if is_by_row and len(self._batches) < _BATCHES_KEPT:
            self._batches.append((torch.stack([mask.sum(1) for mask in masks], 1), padded))

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        """Ends the count here, since at the step's end other callbacks evaluate and generate."""
        self._is_in_step, self._steps = False, self._steps + 1
        self._trained.end_step()
        self._others.end_step()

    def on_step_end(self, *_: object, **__: object) -> None:
        if self._steps == _FIRST_STEPS:
            self._log()

    def on_train_end(self, *_: object, **__: object) -> None:
        if self._steps not in (0, _FIRST_STEPS):
            self._log()
        self._trained.backbones, self._others.backbones, self._batches = [], [], []

    def _log(self) -> None:
        args, tokens, backbones = self._trainer.args, self.tokens, self._trained.backbones
        if args.process_index:
            return
        saves_tokens = any(advice.helps(own["padded"], own["computed"]) for own in self._trained.counts)
        step = "" if saves_tokens else self._advice()
        if self._is_planned and not backbones and step in ("", advice.NO_PADDING):  # The plan's line has said it all.
            return
        steps = f"in {advice.counted(self._steps, 'step')}{' on rank 0' * (args.world_size > 1)}"
        if not tokens.padded:
            log_line(f"fastbatch: nothing was saved {steps}, because no tokens went to a backbone that it can unpad")
            return
        parts, graphs = [f"fastbatch: {steps}, the model {in_words(tokens)}"], self._graphs()
        if tokens.computed < tokens.padded:
            used = (patch.support.method for patch in backbones if patch.support)
            methods = dict.fromkeys(f'"{method.name}"' for method in used if method)
            parts += [f"unpadded by {' and '.join(methods)}"] if methods else []
        if step == advice.NO_PADDING:
            has_gained = graphs or tokens.skipped_logits or tokens.passes_with_gradients < self.micro_batches
            step = "" if backbones and (has_gained or self._wanted_bound()) else step
        elif tokens.kept:
            parts.append(f"it kept its padding{tokens.kept}")
            step = "" if tokens.kept.remedy else step
        if (others := savings_of(self._others.counts)).padded:
            parts.append(f"the models beside it {in_words(others)}")
        log_line("; ".join(filter(None, [*parts, self._passes(tokens), graphs, step])))

    def _passes(self, tokens: Savings) -> str:
        """Says how many passes the micro-batches took, and what would make them fewer."""
        passes, merging = tokens.passes_with_gradients, self._merging
        if not passes or (self.micro_batches == self._steps == passes and not merging.step.was_found):
            return ""
        counted = f"{advice.counted(passes, 'pass')} for {advice.counted(self.micro_batches, 'micro-batch')}"
        if why := merging.why_apart or merging.step.why_apart:
            return f"{counted}: micro-batches stayed apart, because {why}"
        if bound := self._wanted_bound():
            return f"{counted}, and pass_tokens={bound} would make it one for each step"
        if not merging.step.was_found and not tokens.kept:
            return f"{counted}: micro-batches stayed apart, because the backbone does not get their ids as they are"
        return counted

    def _wanted_bound(self) -> int:
        """Gives the `pass_tokens` that would make one pass of each step. A decoder's calls cannot be known ahead."""
        return self._merging.step.wanted_bound if len(self._trained.counts) == 1 else 0

    def further_options(self) -> dict[str, dict[str, object]]:
        """Gives the options of `attach` that could have made the latest run faster, each under a short name."""
        counts = self._trained.counts
        further: dict[str, dict[str, object]] = {}
        if bound := self._wanted_bound():
            further["one pass"] = {"pass_tokens": bound}
        if self._would_replay():
            further["graphs"] = {"cuda_graphs": True}
        if counts and any(advice.FORCE in str(reason) for reason in (self._merging.why_apart, *counts[-1])):
            further["forced"] = {"force": True}
        return further

    def _would_replay(self) -> bool:
        pairs = zip(self._backbones()[0], self._trained.counts, strict=False)
        return any(patch.would_replay(counts["computed"] / max(counts["passes"], 1)) for patch, counts in pairs)

    def _graphs(self) -> str:
        if self._would_replay():
            return "cuda_graphs=True would replay its passes, which is faster and takes more memory"
        replayers = filter(None, (patch.replayer for patch in (*self._trained.backbones, *self._others.backbones)))
        graphs, seconds, held = map(sum, zip(Captured(), *(replayer.captured() for replayer in replayers), strict=True))
        counted = advice.counted(graphs, "graph")
        return f"{counted}, captured in {seconds:.1f} s, with {held / 1e9:.2f} GB held" if graphs else ""

    def _advice(self) -> str:
        """Says what would have saved padding on the rows seen so far."""
        trainer, size = self._trainer, self._trainer.args.train_batch_size
        sampler = own_sampler(trainer)
        obstacle = "" if self._is_grouped else sampler and f"another strategy would discard {sampler}"
        shapes = {tuple(lengths.shape) for lengths, _ in self._batches}
        # A row may take several lines.
        if len({parts for _, parts in shapes}) != 1 or (max(shapes)[0] > size and not self._is_grouped):
            return "fb.compare(trainer) shows what another strategy would save" if obstacle is None else obstacle
        widths = {padded // len(lengths) for lengths, padded in self._batches}
        if not self._has_masks and len(widths) > 1 and max(shapes)[0] > 1:  # One line has no padding.
            return advice.NO_MASKS if obstacle is None else obstacle
        batches = [(lengths.cpu().numpy(), padded) for lengths, padded in self._batches]
        return advice.for_padded_batches(
            batches, size, padding_of(trainer.data_collator), obstacle, _has_stored_padding(trainer)
        )


def _has_stored_padding(trainer: Trainer) -> bool:
    """Looks at a few rows, unless that would run code of the user's in the middle of training."""
    dataset = trainer.train_dataset
    if type(dataset) is not list and (not is_dataset(dataset) or has_transform(dataset)):
        return False
    rows = (row for _, row in sampled_rows(source_of(dataset)))
    return any(isinstance(row, Mapping) and 0 in row.get("attention_mask", ()) for row in rows)
