"""Making training steps on a copy of a trainer, as its loop would."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from itertools import islice
from operator import length_hint
from types import MethodType
from typing import Any

import torch
from accelerate.utils import DynamoBackend, compile_regions, convert_to_fp32
from torch import nn

from fastbatch.adapters.planned.loaders import TrainLoaders
from fastbatch.adapters.planned.resume import Resuming
from fastbatch.adapters.trainer.restoring import train_without_dropout
from fastbatch.adapters.trainer.unpad import unpadding_of
from fastbatch.adapters.trainer.upstream import AUTOCAST_MARK, Trainer, apply_liger_as_train_does
from fastbatch.common.nested import mapped
from fastbatch.common.overriding import all_overridden, overridden
from fastbatch.comparing.distance import Gradient
from fastbatch.models.forward.backbone import UnpaddedBackbone
from fastbatch.models.known.kinds import has_compiled_parts, without_wrappers
from fastbatch.models.patching.scratch import random_state_kept
from fastbatch.models.patching.view import rebound

Autocast = Callable[[], AbstractContextManager[object]]


class Stepper:
    """It changes `trainer`, which must be a copy."""

    def __init__(self, trainer: Trainer, optimizer: torch.optim.Optimizer) -> None:
        self.trainer, self.optimizer, args = trainer, optimizer, trainer.args
        trainer.optimizer = optimizer
        # A trainer's own step may ask for the rate.
        if all(group["lr"] is not None for group in optimizer.param_groups):
            trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.0)
        apply_liger_as_train_does(trainer)
        _enable_checkpointing(trainer)
        self.model: nn.Module = nn.DataParallel(trainer.model) if args.n_gpu > 1 else trainer.model
        # Trainer leaves compiling and mixed precision to accelerate, which prepares no model under nn.DataParallel.
        self._as_trained = _compiled_if_asked(trainer) if args.n_gpu <= 1 else self.model
        self.is_compiled = has_compiled_parts(self._as_trained)
        self._is_mixed = trainer.accelerator.native_amp and args.n_gpu <= 1
        self._has_own_autocast = bool(getattr(trainer, "use_cpu_amp", False))  # transformers 4 on a CPU

    @property
    def loaders(self) -> TrainLoaders | None:
        """None where the trainer has its own."""
        callbacks = self.trainer.callback_handler.callbacks
        return next((callback.loaders for callback in callbacks if isinstance(callback, Resuming)), None)

    @property
    def backbones(self) -> list[UnpaddedBackbone]:
        """The trained model's patches, if it is unpadded."""
        return unpadding.backbones()[0] if (unpadding := unpadding_of(self.trainer)) else []

    @property
    def is_half(self) -> bool:
        return self._is_mixed or self._has_own_autocast or self._half_dtype() is not None

    def epoch(self) -> tuple[Iterator[list[object]], int]:
        """Each step's batches, on the host, and the number of steps if that is known."""
        loader = self.trainer.get_train_dataloader() if self.loaders is None else self.loaders.loader
        batches, accumulated = iter(loader), self.trainer.args.gradient_accumulation_steps
        steps = iter(lambda: [mapped(batch, torch.Tensor.cpu) for batch in islice(batches, accumulated)], [])
        return steps, math.ceil(length_hint(loader) / accumulated)

    def start_compiler(self) -> None:
        """Its first use in a process takes seconds, whatever it compiles."""
        plugin = self.trainer.accelerator.state.dynamo_plugin
        if plugin.backend != DynamoBackend.NO:
            values = torch.ones(2, device=self.trainer.args.device, requires_grad=True)
            torch.compile(lambda x: x.sin().sum(), **plugin.to_kwargs())(values).backward()

    def train_on(self, batches: list[object]) -> None:
        trainer, args = self.trainer, self.trainer.args
        self._backward(self._as_trained, batches, self._usual_precision())
        # Under float16 the first steps overflow, and even a learning rate of zero would then spoil the weights.
        for weight in self.model.parameters() if trainer.accelerator.scaler is not None else ():
            if weight.grad is not None:
                weight.grad.nan_to_num_(0, 0, 0)
        if args.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), args.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.model.zero_grad()
        if args.device.type != "cpu":
            torch.accelerator.synchronize(args.device)

    def gradient_of(self, batches: list[object], in_other_precision: bool = False) -> Gradient:
        """Uncompiled, without dropout, and from one seed. The other precision is bfloat16 for a run in float32."""
        trainer, modules = self.trainer, list(self.model.modules())
        modes = [module.training for module in modules]
        train_without_dropout(trainer.model)
        try:
            with (
                all_overridden([self.model, trainer.model], train=lambda *_: None),
                overridden(trainer.accelerator, scaler=None),
                overridden(trainer, use_cpu_amp=self._has_own_autocast and not in_other_precision),
                random_state_kept(trainer.args.device),
                torch.compiler.set_stance("force_eager"),
            ):
                torch.manual_seed(0)
                precision = self._other_precision() if in_other_precision else self._usual_precision()
                self._backward(self.model, batches, precision)
            weights = (weight for weight in self.model.parameters() if weight.requires_grad)
            return [None if weight.grad is None else weight.grad.to_dense().cpu() for weight in weights]
        finally:
            self.model.zero_grad()
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode

    def _backward(self, model: nn.Module, batches: list[object], autocast: Autocast | None) -> None:
        trainer, called = self.trainer, model.module if isinstance(model, nn.DataParallel) else model
        given = (mapped(batch, torch.Tensor.detach) for batch in batches)  # A loss may take a batch apart.
        samples, items = trainer.get_batch_samples(given, len(batches), trainer.args.device)
        trainer.current_gradient_accumulation_steps = len(samples)
        with nullcontext() if autocast is None else overridden(called, forward=_under(autocast, called)):
            for batch in samples:
                trainer.training_step(model, batch, items)

    def _half_dtype(self) -> torch.dtype | None:
        dtypes = (weight.dtype for weight in self.model.parameters())
        return next((dtype for dtype in dtypes if dtype in (torch.bfloat16, torch.float16)), None)

    def _usual_precision(self) -> Autocast | None:
        is_prepared = hasattr(without_wrappers(self.trainer.model), AUTOCAST_MARK)
        return self.trainer.accelerator.autocast if self._is_mixed and not is_prepared else None

    def _other_precision(self) -> Autocast | None:
        """Weights that are stored in half precision have no more digits to give, so they take the other half type."""
        if (self._is_mixed or self._has_own_autocast) and self._half_dtype() is None:
            return None
        dtype = torch.float16 if self._half_dtype() == torch.bfloat16 else torch.bfloat16
        return partial(torch.autocast, self.trainer.args.device.type, dtype)


def _compiled_if_asked(trainer: Trainer) -> nn.Module:
    """As accelerate's `prepare` does it."""
    model: Any = trainer.model
    plugin = trainer.accelerator.state.dynamo_plugin
    if plugin.backend != DynamoBackend.NO and without_wrappers(model) is model:
        model = (compile_regions if plugin.use_regional_compilation else torch.compile)(model, **plugin.to_kwargs())
    compiled: nn.Module = model
    return compiled


def _under(autocast: Autocast, model: nn.Module) -> MethodType:
    """The model's `forward` as accelerate wraps it, in a form that a replica can bind to itself."""
    earlier = model.forward

    @wraps(getattr(earlier, "__func__", earlier))
    def forward(module: nn.Module, /, *args: object, **kwargs: object) -> object:
        with autocast():
            return convert_to_fp32(rebound(earlier, model, module)(*args, **kwargs))

    return MethodType(forward, model)


def _enable_checkpointing(trainer: Trainer) -> None:
    args, model = trainer.args, without_wrappers(trainer.model).train()
    # transformers 5.27 renames gradient checkpointing.
    name = "activation_checkpointing" if hasattr(args, "activation_checkpointing") else "gradient_checkpointing"
    if getattr(args, name):
        options = dict(getattr(args, f"{name}_kwargs") or {})
        of_layers = {option: options.pop(option) for option in ("every_n_layers", "offload") if option in options}
        enable = getattr(model, f"{name}_enable", None) or model.gradient_checkpointing_enable
        enable(options or None, **of_layers)
