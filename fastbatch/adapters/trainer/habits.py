"""What a trainer does in its own way, and which strategies that leaves room for."""

import inspect
from collections.abc import Iterable
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

import torch
from transformers import Trainer as StockTrainer

from fastbatch._core.telling import warn
from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.table.lengths import Measure
from fastbatch.training.measuring import own_random_state

# Where a trainer keeps what the stand-ins replaced.
REPLACED = "fastbatch_replaced"
_REMEDY = 'fb.attach(trainer, strategy="unpadded"), with no sampler or other option, keeps its batches.'
_WATCHED_ROWS = 256
_LIBRARIES = "transformers.", "trl.", "sentence_transformers."


class OwnBatches(NamedTuple):
    """`promise` says what training relies on in them, if that is known."""

    maker: str
    promise: str | None = None

    def object_to_others(self) -> None:
        if self.promise:
            raise ValueError(f"{self.maker} {self.promise}, and other batches would break that. {_REMEDY}")
        warn(f"{self.maker} is replaced, so training sees other batches. {_REMEDY}")


class Habits:
    """Those of transformers' Trainer and of any subclass, told by what it overrides. An adapter may know more."""

    # Whether its loaders leave out the columns that the model does not take.
    removes_columns = True

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def own_batches(self) -> OwnBatches | None:
        """None if they are shuffled rows."""
        args = self.trainer.args
        if name := self.overridden(upstream.MAKES_SAMPLER, "get_train_dataloader"):
            return self._made_by(name)
        order = "group_by_length" if getattr(args, "group_by_length", False) else None
        order = order or getattr(args, "train_sampling_strategy", "random")
        return None if order == "random" else OwnBatches(f'The trainer\'s "{order}" sampler')

    def own_steps(self) -> str | None:
        """The method by which the user's trainer makes or weights a step, if any. One that hands on does not count."""
        for name in filter(self.overridden, ("training_step", "get_batch_samples", upstream.COUNTS_ITEMS)):
            set_on_it = (vars(self.trainer) | vars(self.trainer).get(REPLACED, {})).get(name)
            for method in filter(None, [set_on_it, *(vars(kind).get(name) for kind in type(self.trainer).__mro__)]):
                is_users = not str(getattr(method, "__module__", "")).startswith(_LIBRARIES)
                names = getattr(getattr(inspect.unwrap(method), "__code__", None), "co_names", ())
                if is_users and (name != "training_step" or (method is not set_on_it and name not in names)):
                    return name
        return None

    def may_plan_unpadded(self) -> bool:
        """Whether "unpadded" may deal a step's rows among the ranks itself."""
        return self.own_batches() is None and self.own_steps() is None

    def companions(self) -> list[torch.nn.Module]:
        """The other models that a step runs."""
        return []

    def sources(self) -> dict[str, Any] | None:
        """The training sets, if there are several and a batch must come from one."""
        return None

    def measure(self, column: Measure) -> Measure:
        return column

    def overridden(self, *names: str, base: type = StockTrainer) -> str | None:
        """The first of these methods that the trainer's class, or the trainer itself, has its own of."""
        own, kind = vars(self.trainer) | vars(self.trainer).get(REPLACED, {}), type(self.trainer)
        return next((n for n in names if own.get(n) or getattr(kind, n, None) is not getattr(base, n, None)), None)

    def _made_by(self, method: str) -> OwnBatches:
        maker = f"{type(self.trainer).__name__}'s own {method}"
        return OwnBatches(maker, "repeats each row, to make groups" if self._repeats_rows(method) else None)

    def _repeats_rows(self, method: str) -> bool:
        """As GRPO does with each prompt. Sampling with replacement repeats rows too, but not all alike."""
        make = vars(self.trainer).get(REPLACED, vars(self.trainer)).get(method)
        try:
            with own_random_state():
                made = make() if make else getattr(type(self.trainer), method)(self.trainer)
                drawn = list(islice(_flat(getattr(made, "batch_sampler", made)), _WATCHED_ROWS))
        except Exception:  # It may need arguments, or a dataset that can be indexed.
            return False
        runs = [len(list(run)) for _, run in groupby(drawn)][:-1]
        return bool(runs) and min(runs) > 1 and all(run % min(runs) == 0 for run in runs)


def _flat(draws: Iterable[Any]) -> Iterable[int]:
    return chain.from_iterable(draw if isinstance(draw, (list, tuple)) else [draw] for draw in draws)
