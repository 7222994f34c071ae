"""Telling the models of a step's micro-batches ahead, where a rule allows one pass for several of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import TrainerCallback

from fastbatch.adapters.choice import Choice
from fastbatch.adapters.trainer.engines import merging_obstacle, updates_in_backward
from fastbatch.adapters.trainer.profiles import is_sentence_trainer, losses_of, unknown_methods
from fastbatch.adapters.trainer.upstream import Trainer, fsdp_units_around
from fastbatch.models.forward.step import Column, Step, Text
from fastbatch.models.known import table, upstream
from fastbatch.models.known.code import is_known_class, is_listed, name_of
from fastbatch.models.known.kinds import backbones_of, is_sharded

# Among the callbacks' states in trainer_state.json: each rank's largest micro-batch so far.
STATE_NAME = "fastbatch_largest_micro_batch"
_INPUTS = "input_ids", "attention_mask", "token_type_ids", "position_ids", "mm_token_type_ids"


class Merging(TrainerCallback):
    """`unknown_around` names unknown code between the trainer and its model's backbones."""

    def __init__(self, trainer: Trainer, choice: Choice, unknown_around: Callable[[], str]) -> None:
        self._trainer, self._choice, self._unknown_around = trainer, choice, unknown_around
        self.step, self._largest = Step(choice.force), 0
        # Why the latest micro-batches that could have met stayed apart.
        self.why_apart = ""
        self._is_sharded = self._joins_texts = False

    def on_train_begin(self, args: Any, state: Any, control: object, **_: object) -> None:
        saved = (state.stateful_callbacks or {}).get(STATE_NAME) or [0]
        self._largest = saved[args.process_index] if len(saved) == args.world_size else max(saved)
        self.step.expect([], 0)
        self.step.wanted_bound, self.step.was_found, self.step.why_apart, self.why_apart = 0, False, "", ""
        model = self._trainer.model
        backbones, self._is_sharded = backbones_of(model), is_sharded(model)
        self.step.units = fsdp_units_around(model, backbones)
        # sentence-transformers gives all texts to the model. Other trainers have some for other kinds of pass.
        self._joins_texts = len(backbones) == 1 and is_sentence_trainer(self._trainer)

    def get_batch_samples(self, fetch: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        batches, items = fetch(*args, **kwargs)
        # A longer list has an optimizer step inside it.
        self.expect(batches if len(batches) <= self._trainer.args.gradient_accumulation_steps else [])
        return batches, items

    def save_checkpoint(self, save: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if any(largest := gather_object([self._largest])):
            state: Any = self._trainer.state
            state.stateful_callbacks[STATE_NAME] = largest
        return save(*args, **kwargs)

    def expect(self, batches: Sequence[object]) -> None:
        """Takes the micro-batches that come next, in their order."""
        texts = list(map(_texts_in, batches))
        names = [name for name in texts[0] if all(name in batch for batch in texts)] if texts else []
        columns: list[Column] = [[[batch[name]] for batch in texts] for name in names]
        if self._joins_texts and texts and all(texts):  # Those from different datasets may have different names.
            columns = [[list(batch.values()) for batch in texts]]
        if columns and sum(map(len, columns[0])) > 1:
            sizes = (sum(text["input_ids"].numel() for text in batch) for column in columns for batch in column)
            self._largest, self.why_apart = max(self._largest, *sizes), self._obstacle()
        else:
            columns = []
        agreed = (
            self._least_of_ranks if self._is_sharded and (len(batches) > 1 or (batches and self._joins_texts)) else None
        )
        may_merge = bool(columns) and not self.why_apart
        may_merge = may_merge if agreed is None else bool(agreed(may_merge))
        self.step.expect(columns if may_merge else [], self._choice.pass_tokens or self._largest, agreed)

    def advance(self) -> None:
        """Ends a micro-batch."""
        trainer = self._trainer
        is_averaged = trainer.args.world_size > 1 and trainer.accelerator.sync_gradients and not self._is_sharded
        control: Any = trainer.control
        self.step.advance(may_send=not is_averaged, stops=control.should_epoch_stop or control.should_training_stop)

    def _least_of_ranks(self, number: int) -> int:
        numbers = torch.tensor([int(number)], device=self._trainer.args.device)
        torch.distributed.all_reduce(numbers, torch.distributed.ReduceOp.MIN)
        return int(numbers)

    def _obstacle(self) -> str:
        trainer = self._trainer
        if self._choice.pass_tokens == 0:
            return "pass_tokens is 0"
        if engine := merging_obstacle(trainer):
            return engine
        if self.step.units is None:
            return "this torch's FSDP 2 needs each to run all of a unit that holds the head. Upgrade torch"
        if loss := next((x for x in losses_of(trainer) if name_of(x).startswith(table.LOSSES_WITH_OWN_PASSES)), None):
            return f"{name_of(loss)} makes passes of its own"
        unknown = "" if self._choice.force else self._unknown_between()
        return unknown and f"{unknown} runs between them. If it needs no gradient of the model there, pass force=True"

    def _unknown_between(self) -> str:
        trainer = self._trainer
        found = [f"the trainer's own {name}" for name in unknown_methods(trainer) if name != "prediction_step"]
        found += [f"the loss {name_of(loss)}" for loss in losses_of(trainer) if not is_known_class(loss)]
        for callback in trainer.callback_handler.callbacks:
            if not is_listed(getattr(callback, "on_substep_end", TrainerCallback), table.LAYERS):
                found.append(f"{name_of(callback)}.on_substep_end")
        weights = (weight for group in getattr(trainer.optimizer, "param_groups", ()) for weight in group["params"])
        hooks = (hook for weight in weights for hook in upstream.hooks_of_weight(weight))
        if updates_in_backward(trainer) or not all(is_listed(hook, table.HOOKS) for hook in hooks):
            found.append("an optimizer or a hook that works on each backward pass's gradients")
        return next(iter(found), "") or self._unknown_around()


def _texts_in(batch: object) -> dict[str, Text]:
    """Finds the inputs of each text of a micro-batch, by the prefix of their names."""
    tensors = {str(k): x for k, x in batch.items() if isinstance(x, torch.Tensor)} if isinstance(batch, Mapping) else {}
    texts: dict[str, Text] = {}
    for prefix in [name.removesuffix("input_ids") for name in tensors if name.endswith("input_ids")]:
        ids = tensors[f"{prefix}input_ids"]
        text = {name: x for name in _INPUTS if (x := tensors.get(prefix + name)) is not None}
        # Without a mask, positions may tell packed documents apart.
        is_packed = "attention_mask" not in text and "position_ids" in text
        if ids.ndim == 2 and ids.numel() and not is_packed and all(x.shape == ids.shape for x in text.values()):
            texts[prefix] = text if "attention_mask" in text else text | {"attention_mask": torch.ones_like(ids)}
    return texts
