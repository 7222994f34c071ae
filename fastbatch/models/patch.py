"""Standing in for one module's `forward`."""

import copy
import inspect
from functools import partial
from types import MethodType
from typing import TypeVar

from torch import nn

from fastbatch.models.call import Arguments, Forward
from fastbatch.models.upstream import REPLICATE

_KEY = "fastbatch_patch"
SomePatch = TypeVar("SomePatch", bound="Patch")


class Patch:
    """An attribute of the module, not a closure or a new class, so that the module still copies and pickles.

    Hooks would not do: PEFT and sentence-transformers call `forward` directly.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.active = True
        self._earlier: Forward | None = vars(module).get("forward")
        parameters = inspect.signature(self.__wrapped__).parameters.values()
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._install()

    def _install(self) -> None:
        self._forward = self.as_forward()
        vars(self.module).update({"forward": self._forward, _KEY: self, REPLICATE: partial(type(self).replica, self)})

    def as_forward(self) -> object:
        return self

    def remove(self) -> None:
        """If another library has wrapped this patch since, it stays there and passes calls on."""
        self.active = False
        attributes = vars(self.module)
        if attributes.get("forward") is self._forward:
            del attributes["forward"]
            if self._earlier is not None:
                attributes["forward"] = self._earlier
        del attributes[_KEY], attributes[REPLICATE]

    def replica(self) -> nn.Module:
        """The copy that nn.DataParallel runs on a device. Its `forward` must not lead back to this module."""
        twin = copy.copy(self)
        module: nn.Module = getattr(type(self.module), REPLICATE)(self.module)
        twin.module = module
        outermost = vars(self.module).get("forward")
        twin._install()
        if outermost is not self._forward:
            vars(twin.module)["forward"] = outermost
        return module

    @property
    def __wrapped__(self) -> Forward:
        """The stock `forward`, under the name where `inspect.signature` looks for it."""
        return self._earlier or MethodType(type(self.module).forward, self.module)

    @property
    def stock(self) -> Forward:
        """No method, whose one frame torch.compile would compile for every kind of module, up to its limit."""
        return self._earlier or partial(type(self.module).forward, self.module)

    def by_name(self, args: tuple[object, ...], kwargs: Arguments) -> Arguments | None:
        """A call's arguments, or None if they cannot all be named."""
        named = dict(zip(self._positional, args, strict=False))
        return named | kwargs if len(named) == len(args) and named.keys().isdisjoint(kwargs) else None


def patches_in(model: nn.Module, kind: type[SomePatch]) -> list[SomePatch]:
    return [patch for module in model.modules() if isinstance(patch := vars(module).get(_KEY), kind)]
