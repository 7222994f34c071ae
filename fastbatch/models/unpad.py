"""Taking the padding out inside a model."""

from types import MethodType
from typing import Any, Literal, TypeVar, cast

from torch import nn

from fastbatch._core.arguments import one_of
from fastbatch.common.log import warn
from fastbatch.models.attention import PatchedAttention
from fastbatch.models.backbone import UnpaddedBackbone
from fastbatch.models.head import StockHead
from fastbatch.models.head_rules import rule_of
from fastbatch.models.kinds import backbones_of, parameters_of, without_wrappers
from fastbatch.models.mixers import PatchedMixer
from fastbatch.models.patch import ForwardPatch, needs_patch, patch_of, patches_in
from fastbatch.models.restore import PATCH
from fastbatch.models.upstream import REPLICATE

Model = TypeVar("Model", bound=nn.Module)
MethodName = Literal["auto", "flat", "groups", "off"]


def unpad(model: Model, *, method: MethodName = "auto", keep_logits: bool = True, share_prefixes: bool = True) -> Model:
    """Makes a model skip its padding, in place, and returns it. Inputs, outputs and gradients stay as they were.
    Code that reads the outputs at padded places is noticed, and gets the stock model's.

    "flat" runs all real tokens as one line, and "groups" runs a few groups of like length. "auto" checks the model
    and takes the fastest that is right, or warns and leaves it as it is. "off" undoes the change.
    With `keep_logits=False`, a language model that trains with labels computes only their logits, and returns none.
    With `share_prefixes`, a causal model computes the tokens that rows begin with once, where that is exact.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"unpad takes a torch.nn.Module, not {type(model).__name__}. For a Trainer, see fb.attach.")
    one_of("method", method, "auto", "flat", "groups", "off")
    one_of("keep_logits", keep_logits, True, False)
    one_of("share_prefixes", share_prefixes, True, False)
    root = without_wrappers(model)
    if any(backbone.wanted != method for backbone in unpadded_backbones(root)) or method == "off":
        _remove(root)
    if method != "off":
        try:
            _install(root, method, keep_logits, share_prefixes)
        except BaseException:
            _remove(root)
            raise
    return model


def can_unpad(model: nn.Module) -> bool:
    """Whether it has a backbone that is told which places are padding."""
    return any("attention_mask" in parameters_of(backbone) for backbone in backbones_of(without_wrappers(model)))


def method_of(model: nn.Module) -> MethodName:
    """The method that `unpad` was last asked for."""
    return cast(MethodName, next((backbone.wanted for backbone in unpadded_backbones(model)), "off"))


def unpadded_backbones(model: nn.Module) -> list[UnpaddedBackbone]:
    return patches_in(model, UnpaddedBackbone)


def language_heads(model: nn.Module) -> list[StockHead]:
    return [head for head in patches_in(model, StockHead) if head.has_vocabulary]


def patch_loaded(module: nn.Module, role: str, options: dict[str, Any]) -> None:
    """For a module that pickle has just filled."""
    attributes = vars(module)
    del attributes[PATCH], attributes[REPLICATE]
    if attributes.get("forward") == MethodType(type(module).forward, module):
        del attributes["forward"]
    for kind in (UnpaddedBackbone, StockHead, PatchedAttention, PatchedMixer):
        if kind.role == role:
            kind(module, **options)


def _remove(root: nn.Module) -> None:
    for patch in patches_in(root, ForwardPatch):
        patch.remove()


def _install(root: nn.Module, method: str, keep_logits: bool, share_prefixes: bool) -> None:
    """Leaves the patches that are in working order, with what they have learnt."""
    backbones = [backbone for backbone in backbones_of(root) if "attention_mask" in parameters_of(backbone)]
    if not backbones:
        reason = "it has no transformers backbone that takes input_ids and an attention_mask"
        if backbones_of(root):
            reason = "it takes no attention_mask, so its outputs at real tokens depend on the padding"
        if method != "auto":
            raise ValueError(f'method="{method}" cannot serve {type(root).__name__}: {reason}.')
        warn(f"{type(root).__name__} keeps its padding, because {reason}.")
        return

    for backbone in filter(needs_patch, backbones):
        UnpaddedBackbone(backbone, method)
    for number, patch in enumerate(unpadded_backbones(root)):
        patch.share_prefixes = share_prefixes
        patch.refresh(check=not number)
    for module in root.modules():
        if module not in backbones and rule_of(module) and backbones_of(module)[-1] in backbones:
            head = None if needs_patch(module) else patch_of(module, StockHead)
            head = head or StockHead(module, method, keep_logits)
            head.keep_logits = keep_logits
            head.explain()
