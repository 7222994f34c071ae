"""The private names of Trainer and accelerate that we lean on. `tests/adapters/test_upstream.py` pins each."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.trainer_utils import EvalLoopOutput

from fastbatch.common.overriding import overridden

if TYPE_CHECKING:

    class Trainer(transformers.Trainer):
        model: torch.nn.Module  # Never None once it is set up.
else:
    Trainer = transformers.Trainer

MAKES_SAMPLER, COUNTS_ITEMS = "_get_train_sampler", "_get_num_items_in_batch"
MAKES_EVALUATION_SAMPLER = "_get_eval_sampler"
# `train` calls this with the checkpoint's path, before anything asks for the loader.
RUNS_TRAINING = "_inner_training_loop"
# Every rank calls this, before `trainer.state` is written.
SAVES_CHECKPOINT = "_save_checkpoint"
# Only transformers 5 has this.
CLIPS_GRADIENTS = "_clip_grad_norm"
REMOVE_COLUMNS, PREPARES_INPUTS = ("_remove_unused_columns", "_get_collator_with_removed_columns"), "_prepare_inputs"
# The methods of TRL's GRPO and RLOO that make micro-batches of generated answers, and their loss.
OF_ROLLOUTS = PREPARES_INPUTS, "training_step", "compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies"
# And those that call the user's reward functions, and the user's `rollout_func` and tools.
SCORES_ROLLOUTS, GENERATES = "_calculate_rewards", "_generate"


def trl_version() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["trl"].__version__.split(".")[:2]))


def batch_size(trainer: Trainer) -> int:
    """A search for the batch size changes this, and not the arguments."""
    return trainer._train_batch_size


def model_columns(trainer: Trainer) -> list[str]:
    trainer._set_signature_columns_if_needed()
    return list(trainer._signature_columns or ())


def taking_columns(trainer: Trainer, names: Iterable[str]) -> AbstractContextManager[None]:
    return overridden(trainer, _signature_columns=sorted(names))


def micro_batches_from(trainer: Any, batch: dict[str, Any]) -> list[dict[str, Any]]:
    """This one and those that TRL holds ready after it."""
    ready = getattr(trainer, "_buffered_inputs", None) or []
    return next((ready[i:] for i, held in enumerate(ready) if held is batch), [batch])


def set_syncing(trainer: Trainer, syncing: bool) -> None:
    trainer.accelerator.gradient_state._set_sync_gradients(syncing)


def fsdp_units_around(model: Any, backbones: list[torch.nn.Module]) -> list[tuple[Any, Any]] | None:
    """Finds FSDP 2's units that reach out of a backbone, and gives what gathers each for a forward and a backward pass.

    accelerate makes one unit of the last norm and the head. None if this torch cannot run only a part of such a unit.
    """
    inside = {part for backbone in backbones for child in backbone.children() for part in child.modules()}
    units = dict.fromkeys(part._get_fsdp_state() for part in model.modules() if hasattr(type(part), "_get_fsdp_state"))
    reaching = [unit for unit in units if not inside.issuperset(unit._modules)]
    around = [unit for unit in reaching if any(not inside.isdisjoint(part.modules()) for part in unit._modules)]
    if any(len(unit._modules) > 1 and not hasattr(unit, "_force_complete_incomplete_states") for unit in around):
        return None
    return [(unit._modules[0].unshard, unit._pre_backward) for unit in around]


def with_results(output: EvalLoopOutput, predictions: Any, label_ids: Any) -> EvalLoopOutput:
    """A subclass may return a named tuple with further fields."""
    return output._replace(predictions=predictions, label_ids=label_ids)
