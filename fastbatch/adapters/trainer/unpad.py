"""Unpadding a trainer's models for its own passes, and telling them who gets their outputs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from torch import nn
from transformers import Trainer as StockTrainer
from transformers import TrainerCallback

from fastbatch.adapters.choice import Choice
from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.host import Walks, quick_tensors
from fastbatch.adapters.trainer.merging import Merging
from fastbatch.adapters.trainer.profiles import is_sentence_trainer, other_models, unknown_loss, unknown_methods
from fastbatch.adapters.trainer.savings_log import SavingsLog
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.common.overriding import overridden
from fastbatch.models.forward.backbone import UnpaddedBackbone
from fastbatch.models.forward.needs import Caller
from fastbatch.models.forward.readers import CalledPatch
from fastbatch.models.known.kinds import without_wrappers
from fastbatch.models.known.upstream import COMPILED
from fastbatch.models.patching.patch import PATCH, patch_of
from fastbatch.models.patching.view import rebound
from fastbatch.models.unpad import TrainerPatches, can_unpad

Method = Callable[..., Any]
_STEPS = "training_step", "prediction_step"
# How the names of methods begin that run in a step, but do not get the outputs of its loss.
_AROUND_LOSS = *_STEPS, upstream.PREPARES_INPUTS.removesuffix("s"), upstream.GENERATES, upstream.SCORES_ROLLOUTS


class Unpadding(TrainerCallback):
    """Outside the methods that it stands in for, the models are the stock ones."""

    def __init__(self, trainer: Trainer, choice: Choice) -> None:
        self._trainer, self.merging = trainer, Merging(trainer, choice, self._unknown_around)
        self.log = SavingsLog(trainer, choice, self.backbones, self.merging)
        self._trainer_itself = Caller("", is_trainer=True, force=choice.force, cuda_graphs=choice.cuda_graphs)
        # The trained model first. `model_init` makes one for each run.
        self._trained, self._models = trainer.model, list[TrainerPatches]()
        # Those of the step that is under way.
        self._caller: Caller | None = None
        self._unknown_loss, self._is_running, self._walks = "", False, dict[nn.Module, Walks]()
        # A user who has chosen other batches needs no word about a model that cannot be unpadded.
        self._explains = choice.is_default or choice.strategy == "unpadded"
        self._find_models()

    def start(self) -> dict[str, Method]:
        """Adds the callbacks, and returns the stand-ins, which go around the trainer's own methods."""
        trainer = self._trainer
        around: dict[str, Method] = {
            "training_step": self._training_step,
            "prediction_step": self._prediction_step,
            "compute_loss": self._compute_loss,
            "floating_point_ops": self._without_walks,
            "get_batch_samples": self.merging.get_batch_samples,
            upstream.SAVES_CHECKPOINT: self.merging.save_checkpoint,
            **dict.fromkeys((upstream.RUNS_TRAINING, "evaluate", "predict"), self._run),
        }
        if hasattr(trainer, upstream.CLIPS_GRADIENTS):
            around[upstream.CLIPS_GRADIENTS] = self._without_walks
        if getattr(trainer, "evaluator", None) is not None:  # sentence-transformers' own, which calls `encode`.
            around["evaluation_loop"] = partial(self._called_by, replace(self._trainer_itself, unknown="the evaluator"))
        if hasattr(trainer, upstream.SCORES_ROLLOUTS):
            by_user = replace(self._trainer_itself, unknown="the code that makes or scores answers")
            names = [name for name in (upstream.SCORES_ROLLOUTS, upstream.GENERATES) if hasattr(trainer, name)]
            around |= dict.fromkeys(names, partial(self._called_by, by_user))
        trainer.callback_handler.callbacks += [self, self.merging, self.log]
        return {name: _around(method, getattr(trainer, name)) for name, method in around.items()}

    def backbones(self) -> list[list[UnpaddedBackbone]]:
        """Gives the patches of each model, the trained one first."""
        with self._applied():
            return [model.backbones for model in self._models]

    def _unknown_around(self) -> str:
        with self._applied():
            return self._models[0].readers.unknown()

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._find_models()

    def _find_models(self) -> None:
        known, self._trained = {model.model: model for model in self._models}, self._trainer.model
        models = self._trained, *filter(can_unpad, other_models(self._trainer))
        self._models = [known.get(without_wrappers(model)) or TrainerPatches(model, self._explains) for model in models]

    @contextmanager
    def _applied(self) -> Iterator[None]:
        if self._trained is not self._trainer.model:
            self._find_models()
        with ExitStack() as stack:
            for model in self._models:
                stack.enter_context(model.applied())
            yield

    def _called_by(self, caller: Caller, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            stack.enter_context(self._applied())
            for model in self._models:
                stack.enter_context(model.called_by(caller))
            stack.enter_context(overridden(self, _caller=caller))
            return method(*args, **kwargs)

    def _step_caller(self, step: str) -> Caller:
        """Says who gets the outputs in a training or a prediction step."""
        names = unknown_methods(self._trainer)
        own = {name: f"the trainer's own {name}" for name in names if name == step or name not in _STEPS}
        of_loss = (text for name, text in own.items() if not name.startswith(_AROUND_LOSS))
        self._unknown_loss = next(of_loss, "") or unknown_loss(self._trainer)
        unknown = self._unknown_loss or next(iter(own.values()), "")
        return replace(self._trainer_itself, unknown=unknown)

    def _training_step(self, step: Method, /, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        caller = replace(self._step_caller("training_step"), step=self.merging.step)
        spared = ["train"] if caller.unknown else ["train", "named_modules", "get_model_status"]
        with self._applied(), self._also_on_copy(model), self._sparing(model, *spared):
            try:
                return self._called_by(caller, step, model, *args, **kwargs)
            finally:
                self.log.micro_batches += 1
                self.merging.advance()

    @contextmanager
    def _also_on_copy(self, model: nn.Module) -> Iterator[None]:
        """Lends the patches to the copy that accelerate trains when it compiles the layers one by one."""
        with ExitStack() as stack:
            for path, module in vars(model)[COMPILED].named_modules() if COMPILED in vars(model) else ():
                if (patch := patch_of(module, CalledPatch)) and type(twin := model.get_submodule(path)) is type(module):
                    forward = rebound(vars(module)["forward"], module, twin)
                    stack.enter_context(overridden(twin, forward=forward, **{PATCH: patch}))
            yield

    def _without_walks(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        with self._sparing(self._trainer.model, "num_parameters", "named_modules"):
            return method(*args, **kwargs)

    def _sparing(self, model: nn.Module, *methods: str) -> AbstractContextManager[None]:
        if self._trainer.args.n_gpu > 1:  # A replica would run the methods on the original.
            return nullcontext()
        if model not in self._walks or self._walks[model].has_changed():
            self._walks[model] = Walks(model)
        return self._walks[model].spared(*methods)

    def _run(self, run: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Runs `train`, `evaluate` or `predict`. Graphs live until the outermost of those ends."""
        try:
            with overridden(self, _is_running=True), quick_tensors():
                return run(*args, **kwargs)
        finally:
            if not self._is_running:
                self.merging.step.expect([], 0)
                self._walks.clear()
                for backbone in (backbone for model in self._models for backbone in model.backbones):
                    backbone.free_graphs()

    def _prediction_step(
        self, step: Method, /, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        caller = self._step_caller("prediction_step")
        if not prediction_loss_only:  # Whoever asks for predictions gets those of the padded places too.
            caller = replace(caller, unknown="the code that gets the predictions", is_worth_a_warning=False)
        return self._called_by(caller, step, model, inputs, prediction_loss_only, *args, **kwargs)

    def _compute_loss(self, compute_loss: Method, /, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, caller = self._trainer, self._caller
        self.log.note_lengths(inputs)
        # A cached loss of sentence-transformers runs its passes again in the backward pass, and they must be the same.
        if caller is None or is_sentence_trainer(trainer):
            return compute_loss(model, inputs, *args, **kwargs)
        if not (args[0] if args else kwargs.get("return_outputs")):
            caller = replace(caller, unknown=self._unknown_loss)
        if trainer.label_smoother is not None and isinstance(inputs, Mapping):
            caller = replace(caller, labels=inputs.get("labels"))
        elif not caller.unknown and type(trainer).compute_loss is StockTrainer.compute_loss:
            caller = replace(caller, takes_loss_only=True)
        return self._called_by(caller, compute_loss, model, inputs, *args, **kwargs)


def unpadding_of(trainer: Trainer) -> Unpadding | None:
    return next((callback for callback in trainer.callback_handler.callbacks if isinstance(callback, Unpadding)), None)


def _around(outer: Method, inner: Method) -> Method:
    @wraps(inner)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return outer(inner, *args, **kwargs)

    return stand_in
