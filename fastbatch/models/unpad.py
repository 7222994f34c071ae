"""Taking the padding out inside a model."""

from contextlib import AbstractContextManager
from typing import Literal, TypeVar, cast

from torch import nn

from fastbatch._core.arguments import one_of
from fastbatch._core.overriding import all_overridden
from fastbatch._core.telling import warn
from fastbatch.models import upstream
from fastbatch.models.attention import AttentionPatch
from fastbatch.models.backbone import BackbonePatch
from fastbatch.models.head import Answers, TokenLabels, head_of
from fastbatch.models.kinds import backbones_of, parameters_of, unwrapped, without_wrappers
from fastbatch.models.outer import OuterPatch
from fastbatch.models.patch import Patch, patches_in

Model = TypeVar("Model", bound=nn.Module)
Choice = Literal["auto", "flat", "groups", "off"]


def unpad(model: Model, *, method: Choice = "auto", keep_logits: bool = True) -> Model:
    """Makes a model skip its padding, in place, and returns it. Inputs, outputs and gradients stay as they were,
    but for the hidden states at padded places, which are zeros.

    "flat" runs all real tokens as one line, and "groups" runs a few groups of like length. "auto" checks the model
    and takes the fastest that is right, or warns and leaves it as it is. "off" undoes the change.
    With `keep_logits=False`, a language model that trains with labels computes only their logits, and returns none.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"unpad takes a torch.nn.Module, not {type(model).__name__}. For a Trainer, see fb.attach.")
    one_of("method", method, "auto", "flat", "groups", "off")
    one_of("keep_logits", keep_logits, True, False)
    root = without_wrappers(model)
    if method == "off" or method_of(root) != method or not _is_patched(root):
        _remove(root)
        if method != "off":
            try:
                _install(root, method)
            except BaseException:
                _remove(root)
                raise
    for head in language_heads(root):
        head.keep_logits = keep_logits
    return model


def method_of(model: nn.Module) -> Choice:
    """The method that `unpad` was last asked for."""
    return cast(Choice, next((patch.state.wanted for patch in patches_in(model, BackbonePatch)), "off"))


def language_heads(model: nn.Module) -> list[TokenLabels]:
    heads = (patch.head for patch in patches_in(model, OuterPatch))
    return [head for head in heads if isinstance(head, TokenLabels) and head.has_vocabulary]


def without_logits(heads: list[TokenLabels]) -> AbstractContextManager[None]:
    """`keep_logits=False`, for a while."""
    return all_overridden(heads, keep_logits=False)


def _masked_backbones(root: nn.Module) -> list[nn.Module]:
    return [backbone for backbone in backbones_of(root) if "attention_mask" in parameters_of(backbone)]


def _is_patched(root: nn.Module) -> bool:
    """It is not, if it was put together from parts that were unpadded one by one, or only some of them."""
    patched = {id(patch.module) for patch in patches_in(root, Patch)}
    return all(id(module) in patched for module in (root, *_masked_backbones(root)))


def _remove(root: nn.Module) -> None:
    for patch in patches_in(root, Patch):
        patch.remove()


def _install(root: nn.Module, method: str) -> None:
    backbones = _masked_backbones(root)
    if not backbones:
        reason = "it has no transformers backbone that takes input_ids and an attention_mask"
        if backbones_of(root):
            reason = "it takes no attention_mask, so its outputs at real tokens depend on the padding"
        if method != "auto":
            raise ValueError(f'method="{method}" cannot serve {type(root).__name__}: {reason}.')
        warn(f"{type(root).__name__} keeps its padding, because {reason}.")
        return

    patches = {backbone: BackbonePatch(backbone, method) for backbone in backbones}
    for backbone in backbones if method != "groups" else ():
        for module in filter(upstream.looks_up_attention, backbone.modules()):
            if module is not backbone:
                AttentionPatch(module)
    heads = {}
    for module in root.modules():
        inside = backbones_of(module) if hasattr(module, "get_output_embeddings") and module not in patches else []
        if inside and inside[-1] in patches and (head := head_of(module, patches[inside[-1]].state)):
            heads[module] = head
    # The labels of a stock head show exactly what it reads, and a trial would compute all its logits.
    is_tried = root not in patches and unwrapped(root) not in (*heads, *patches)
    for module in dict.fromkeys([*heads, *([] if root in patches else [root])]):
        OuterPatch(module, heads.get(module), is_tried and module is root)

    patches[backbones[0]].check_now()
    for module, head in heads.items():
        if isinstance(head, Answers):
            head.explain(type(module).__name__)
