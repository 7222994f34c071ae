"""Opening an unpadded model that was pickled whole. Stored files use the names here, so they must not change.

Format 2 is the stock model, and a call of `patch_on_load` for each patched module. Format 1 held the patches.
"""

import sys
from importlib import import_module
from pkgutil import resolve_name
from types import MethodType
from typing import Any

# The class that patches each role. They are imported on loading, since this file must not need transformers.
_ROLES = {
    "backbone": "forward.backbone:UnpaddedBackbone",
    "head": "forward.head:StockHead",
    "attention": "attention.attend:PatchedAttention",
    "mixer": "attention.mixers:PatchedMixer",
}
_PATCH_ATTRIBUTES = "fastbatch_patch", "_replicate_for_data_parallel"


def patch_on_load(module: Any, role: str, options: dict[str, object], earlier: object) -> None:
    """Has the module patched once it is filled. Pickle calls this first, and then looks `__setstate__` up on it."""

    def set_state(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        stock = MethodType(type(module).forward, module)
        for name, value in state.items():
            # Pickle finds a method again by its name, so our `forward` has come back as the class's.
            is_stock = isinstance(value, MethodType) and value == stock
            if is_stock or isinstance(getattr(value, "__self__", value), Format1Patch):
                state[name] = earlier or stock
        if state.get("forward") == stock:
            del state["forward"]
        module.__setstate__({name: value for name, value in state.items() if name not in _PATCH_ATTRIBUTES})
        if role in _ROLES:
            given = [resolve_name("fastbatch.models.forward.needs:Options")(**options)] if options else []
            resolve_name(f"fastbatch.models.{_ROLES[role]}")(module, *given)
        elif role == "outer" and resolve_name("fastbatch.models.known.head_rules:rule_of")(module):
            # Format 1 noted nothing of a classifier, whose backbone now needs it as its known reader.
            for backbone in resolve_name("fastbatch.models.unpad:unpadded_backbones")(module)[-1:]:
                resolve_name(f"fastbatch.models.{_ROLES['head']}")(module, backbone.options)

    vars(module)["__setstate__"] = set_state


class Format1Patch:
    def __call__(self) -> None:
        """Does nothing. The file looks it up under both names, for attributes that are replaced on loading."""

    replica = __call__

    def __setstate__(self, state: dict[str, Any]) -> None:
        role, options = "attention", {}
        if "state" in state:
            role, options = "backbone", {"method": state["state"].wanted}
        elif head := state.get("head"):
            role, options = "head", {"method": head.backbone.wanted, "keep_logits": getattr(head, "keep_logits", True)}
        elif "head" in state:
            role = "outer"
        patch_on_load(state["module"], role, options, state["_earlier"])


class Format1Record:
    """Takes whatever attributes the file has for it."""


_OLD_NAMES: dict[str, dict[str, type]] = {
    "attention": {"AttentionPatch": Format1Patch},
    "backbone": {"BackbonePatch": Format1Patch},
    "head": {"Answers": Format1Record, "TokenLabels": Format1Record},
    "outer": {"OuterPatch": Format1Patch},
    "patch": {"Patch": Format1Patch},
    "reading": {"ReadingTrial": Format1Record},
    "state": {"State": Format1Record},
}


def provide_old_names() -> None:
    """Lets pickle find the classes of format 1 in the modules that it names. Only `attention` still exists."""
    import_module("fastbatch.models.attention")
    for name, classes in _OLD_NAMES.items():
        vars(sys.modules.setdefault(f"fastbatch.models.{name}", sys.modules[__name__])).update(classes)
