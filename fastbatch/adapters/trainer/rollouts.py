"""The micro-batches of TRL's GRPO and RLOO: finding them ahead, and putting a prompt's answers back together."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import TrainerCallback

from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.stand_ins import set_by_user
from fastbatch.adapters.trainer.unpad import Unpadding

Batch = dict[str, Any]
_TRAINERS = "trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer"
# Only in these do we know which losses weight each row alike.
_VERSIONS_READ = (1, 20), (1, 21)
# Each row has the same weight in these, whichever micro-batch it is in. RLOO has only one loss, which is such.
_LOSSES_BY_ROW = "grpo", "sapo", "dr_grpo", "dapo", "cispo", "vespo", "luspo"
# What a micro-batch may hold: for all its rows, for each row, and for each token of an answer, with its padding.
_COMMON, _BY_ROW = ("num_items_in_batch",), ("prompt_ids", "prompt_mask", "advantages", "old_logps")
_BY_TOKEN = {"completion_mask": 0, "tool_mask": 0, "sampling_mask": -1}
_BY_TOKEN |= dict.fromkeys(("old_per_token_logps", "sampling_per_token_logps", "ref_per_token_logps"), 0)


def makes_rollouts(trainer: Any) -> bool:
    """Whether TRL's own code makes the micro-batches."""
    return _is_trls(trainer, upstream.PREPARES_INPUTS)


def _is_trls(trainer: Any, name: str) -> bool:
    method = getattr(type(trainer), name, None)
    return not set_by_user(trainer, name) and getattr(method, "__module__", None) in _TRAINERS


def _can_regroup(trainer: Any) -> bool:
    """Whether TRL's own code makes the loss too, and no term of that is a mean over one micro-batch."""
    if not all(_is_trls(trainer, name) for name in upstream.OF_ROLLOUTS):
        return False
    args, version = trainer.args, upstream.trl_version()
    # Truncated answers would fill whole micro-batches, whose logged means are then 0.
    if version not in _VERSIONS_READ or getattr(args, "mask_truncated_completions", False):
        return False
    has_bonus = getattr(args, "entropy_coef", 0) or getattr(args, "use_adaptive_entropy", False)
    couples_rows = has_bonus or getattr(args, "top_entropy_quantile", 1) < 1 or getattr(trainer, "aux_loss_enabled", 0)
    return not couples_rows and getattr(trainer, "loss_type", "grpo") in _LOSSES_BY_ROW


class Rollouts(TrainerCallback):
    """Rows move only among micro-batches that are about to make one update. TRL's own buffer stays as it is."""

    def __init__(self, trainer: Any, unpadding: Unpadding) -> None:
        self._trainer, self._unpadding, self._left, self._coming = trainer, unpadding, 0, deque[Batch]()

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._left = getattr(self._trainer, "current_gradient_accumulation_steps", 0)
        self._coming.clear()

    def stand_in(self, prepare: Callable[[Any], Batch]) -> Callable[[Any], Batch]:
        def prepared(generation_batch: Any) -> Batch:
            batch, trainer = prepare(generation_batch), self._trainer
            if not trainer.model.training or not self._left:
                return batch
            if not self._coming:
                batches = upstream.micro_batches_from(trainer, batch)[: self._left]
                self._coming.extend(self._regrouped(batches) if self._gains(batches) else batches)
                self._unpadding.merging.expect([_as_the_model_gets(batch) for batch in self._coming])
            self._left -= 1
            return self._coming.popleft()

        return prepared

    def _gains(self, batches: list[Batch]) -> bool:
        backbones = self._unpadding.backbones()[0]
        is_known = batches[0].keys() <= {*_COMMON, *_BY_ROW, *_BY_TOKEN, "completion_ids"}
        may_move = len(batches) > 1 and is_known and _can_regroup(self._trainer)
        return may_move and any(backbone.may_share() for backbone in backbones)

    def _regrouped(self, batches: list[Batch]) -> list[Batch]:
        trainer, first = self._trainer, batches[0]
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        fillers = _BY_TOKEN | {"completion_ids": tokenizer.pad_token_id}
        width = max(batch["completion_ids"].shape[1] for batch in batches)
        whole = {
            name: torch.cat([_padded(x[name], width, fillers[name]) if name in fillers else x[name] for x in batches])
            for name in first
            if name not in _COMMON
        }
        order = whole["prompt_ids"].unique(dim=0, return_inverse=True)[1].argsort(stable=True)
        ends = (whole["completion_mask"].ne(0) * torch.arange(1, width + 1, device=order.device)).amax(1)
        regrouped, multiple = [], getattr(trainer, "pad_to_multiple_of", None) or 1
        for rows in order.split([len(batch["prompt_ids"]) for batch in batches]):
            end = -(-max(int(ends[rows].max()), 1) // multiple) * multiple
            regrouped.append(first | {name: x[rows, :end] if name in fillers else x[rows] for name, x in whole.items()})
        return regrouped


def _as_the_model_gets(batch: Batch) -> Batch:
    names = {"input_ids": "ids", "attention_mask": "mask"}
    return {name: torch.cat([batch[f"prompt_{x}"], batch[f"completion_{x}"]], 1) for name, x in names.items()}


def _padded(values: torch.Tensor, width: int, filler: int) -> torch.Tensor:
    return pad(values, (0, 0) * (values.ndim - 2) + (0, width - values.shape[1]), value=filler)
