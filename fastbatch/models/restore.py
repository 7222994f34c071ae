"""Opening an unpadded model that was pickled whole. Stored files use the names here, so they must not change.

Format 2 is the stock model, and a call of `patch_on_load` for each patched module. Format 1 held the patches.
"""

from importlib import import_module
from types import MethodType
from typing import Any

# The attribute of a module that holds its patch.
PATCH = "fastbatch_patch"


def patch_on_load(module: Any, role: str, options: dict[str, object], earlier: object) -> None:
    """Pickle calls this while the module is still empty, and then looks `__setstate__` up on the module itself."""

    def set_state(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        stock = MethodType(type(module).forward, module)
        for name, value in state.items():
            # Pickle finds a method again by its name, so our `forward` has come back as the class's.
            is_stock = isinstance(value, MethodType) and value == stock
            if is_stock or isinstance(getattr(value, "__self__", value), Format1Patch):
                state[name] = earlier or stock
        module.__setstate__(state)
        import_module("fastbatch.models.unpad").patch_loaded(module, role, options)

    vars(module)["__setstate__"] = set_state


class Format1Patch:
    def __call__(self) -> None:
        """The file looks this up under both names, for attributes that are replaced as the module is loaded."""

    replica = __call__

    def __setstate__(self, state: dict[str, Any]) -> None:
        role, options = "attention", {}
        if "state" in state:
            role, options = "backbone", {"method": state["state"].wanted}
        elif head := state.get("head"):
            role, options = "head", {"method": head.backbone.wanted, "keep_logits": getattr(head, "keep_logits", True)}
        elif "head" in state:
            role = "none"
        patch_on_load(state["module"], role, options, state["_earlier"])


class Format1Record:
    """Takes whatever attributes the file has for it."""


OuterPatch, State = Format1Patch, Format1Record
