"""Taking the padding out inside a model: for good, or for a trainer's passes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, TypeVar
from weakref import WeakSet

import torch
from torch import nn

from fastbatch.common.log import warn
from fastbatch.common.overriding import all_overridden
from fastbatch.models.forward.backbone import UnpaddedBackbone
from fastbatch.models.forward.head import StockHead
from fastbatch.models.forward.needs import Caller, Options
from fastbatch.models.forward.readers import CalledPatch, Readers, let_readers_speak
from fastbatch.models.known.call import call_of
from fastbatch.models.known.head_rules import rule_of
from fastbatch.models.known.kinds import backbones_of, parameters_of, token_embeddings, without_wrappers
from fastbatch.models.patching.patch import ForwardPatch, needs_patch, patch_of, patches_in
from fastbatch.reporting.advice import for_answers, wrong_object

Model = TypeVar("Model", bound=nn.Module)
MethodName = Literal["auto", "flat", "groups", "off"]
# Models whose unpadding was turned off since they were last attached.
_TURNED_OFF: WeakSet[nn.Module] = WeakSet()


def unpad(
    model: Model,
    *,
    method: MethodName = "auto",
    keep_logits: bool = True,
    share_prefixes: bool = True,
    force: bool = False,
    cuda_graphs: bool = False,
) -> Model:
    """Makes a model skip its padding, in place, and returns it. Inputs, outputs and gradients stay as they were.

    Where code that fastbatch does not know is inside the model, or gets an output for each place, the model keeps its
    padding and says so. `force=True` says that your own layers, hooks and losses ignore the padding.
    "flat" runs all real tokens as one line, and "groups" runs a few groups of like length. "auto" checks the model
    and takes the fastest that is right, or warns and leaves it as it is. "off" undoes the change.
    With `keep_logits=False`, a language model that trains with labels computes only their logits, and returns none.
    With `share_prefixes`, a causal model computes the tokens that rows begin with once, where that is exact.
    With `cuda_graphs=True`, short passes are replayed from CUDA graphs, which spares the host most of its work.
    """
    if not isinstance(model, nn.Module):
        raise wrong_object("unpad", "a torch.nn.Module", model)
    options = Options(method, keep_logits, share_prefixes, force, cuda_graphs)
    root = without_wrappers(model)
    if method == "off" or any(backbone.options.method != method for backbone in unpadded_backbones(root)):
        _remove(root)
    if method == "off":
        _TURNED_OFF.add(root)
        return model
    _TURNED_OFF.discard(root)
    for backbone in () if cuda_graphs else unpadded_backbones(root):
        backbone.free_graphs()
    try:
        for backbone in [patch for patch in _install(root, options) if isinstance(patch, UnpaddedBackbone)][:1]:
            _check_at_once(backbone)
    except BaseException:
        _remove(root)
        raise
    return model


def can_unpad(model: nn.Module) -> bool:
    """Whether it has a backbone that is told which places are padding."""
    return any("attention_mask" in parameters_of(backbone) for backbone in backbones_of(without_wrappers(model)))


def unpadded_backbones(model: nn.Module) -> list[UnpaddedBackbone]:
    return patches_in(model, UnpaddedBackbone)


class TrainerPatches:
    """The patches of one of a trainer's models. They are on it only in `applied`, unless `unpad` has put them there."""

    def __init__(self, model: nn.Module, explains: bool) -> None:
        self.model, self.readers, self._is_applied = without_wrappers(model), Readers(model), False
        self.patches: list[CalledPatch] | None = None
        self._explains = explains
        _TURNED_OFF.discard(self.model)

    @property
    def backbones(self) -> list[UnpaddedBackbone]:
        return [patch for patch in self.patches or () if isinstance(patch, UnpaddedBackbone)]

    @contextmanager
    def applied(self) -> Iterator[None]:
        if self._is_applied or self.model in _TURNED_OFF:
            yield
            return
        called = self.model.modules() if self.patches is None else (patch.module for patch in self.patches)
        by_user = next(filter(None, (patch_of(module, CalledPatch) for module in called)), None)
        if by_user is not None:
            if not self.patches or by_user not in self.patches or any(patch.is_bypassed() for patch in self.patches):
                self.patches = _install(self.model, by_user.options, explains=False)
        elif self.patches is None or not all([patch.put_on() for patch in self.patches]):
            self.patches = _install(self.model, Options(), explains=self._explains and self.patches is None)
        self._is_applied = True
        try:
            yield
        finally:
            self._is_applied = False
            for patch in self.patches if by_user is None else ():
                patch.remove()

    @contextmanager
    def called_by(self, caller: Caller) -> Iterator[None]:
        """Tells the patches who gets the model's outputs, or what unknown code stands in between."""
        if not caller.unknown and (between := self.readers.unknown()):
            caller = replace(caller, unknown=between, takes_loss_only=False)
        with all_overridden(self.patches or (), trainer=caller):
            yield


def _remove(root: nn.Module) -> None:
    for backbone in unpadded_backbones(root):
        backbone.free_graphs()
    for patch in patches_in(root, ForwardPatch):
        patch.remove()


def _install(root: nn.Module, options: Options, explains: bool = True) -> list[CalledPatch]:
    """Patches the backbones and their stock heads. Patches that are in working order stay, with their verdicts."""
    backbones = [backbone for backbone in backbones_of(root) if "attention_mask" in parameters_of(backbone)]
    if not backbones and explains:
        reason = "it has no transformers backbone that takes input_ids and an attention_mask"
        if backbones_of(root):
            reason = "it takes no attention_mask, so its outputs at real tokens depend on the padding"
        if options.method != "auto":
            raise ValueError(f'method="{options.method}" cannot serve {type(root).__name__}: {reason}.')
        warn(f"{type(root).__name__} keeps its padding, because {reason}.")
    for module in filter(needs_patch, root.modules()):
        if module in backbones:
            UnpaddedBackbone(module, options)
        elif (rule := rule_of(module)) and backbones_of(module)[-1] in backbones:
            StockHead(module, options)
            if rule == "answers" and explains:
                warn(for_answers(type(module).__name__, options.method))
    let_readers_speak()
    patches = patches_in(root, CalledPatch)
    for patch in patches:
        patch.options = options
    return patches


def _check_at_once(patch: UnpaddedBackbone) -> None:
    """Checks a plain call, so that a verdict comes early, if the model can run and is likely to stay where it is."""
    module, structure, weight = patch.module, patch.structure(), next(patch.module.parameters(), None)
    if structure.is_sharded or token_embeddings(module) is None or (structure.unknown() and not patch.options.force):
        return
    if weight is None or type(weight.data) is not torch.Tensor or weight.is_meta:
        return
    ones = torch.ones(1, 1, dtype=torch.long, device=weight.device)
    call = call_of({"input_ids": ones, "attention_mask": ones}, module.config)
    if call is None or (weight.is_cpu and torch.accelerator.is_available()):
        return
    # One that could not be checked needs other inputs, which its first call will bring.
    was_checked = structure.support(module, patch.stock, call, patch.options.method).was_checked
    if was_checked and (support := patch.check(module, structure, call)).method is None:
        patch.warn_once(f"{patch.name} keeps its padding, because {support.reason}.")
