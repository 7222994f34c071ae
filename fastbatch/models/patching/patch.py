"""Replacing one module's `forward`, so that the module stays an ordinary one to everyone else.

The new `forward` is a bound method, and works on the module that it is called with. That is what `deepcopy`,
accelerate and nn.DataParallel can bind to a copy. Hooks would not do: PEFT and sentence-transformers call past them.
"""

import copy
import inspect
from pkgutil import resolve_name
from types import MethodType
from typing import Any, ClassVar, TypeVar

from torch import nn

from fastbatch.common.log import warn
from fastbatch.models.known import upstream
from fastbatch.models.known.call import Arguments, Forward
from fastbatch.models.known.code import REPLACED, wrapped_functions
from fastbatch.models.known.upstream import REPLICATE
from fastbatch.models.patching.compiling import only_callees_compiled
from fastbatch.models.patching.view import is_bound, rebound

# The attribute of a module that holds its patch.
PATCH = "fastbatch_patch"
SomePatch = TypeVar("SomePatch", bound="ForwardPatch")


class ForwardPatch:
    """An attribute of `module`. Its shallow copies, such as nn.DataParallel's replicas, share it."""

    # What a pickle calls this kind.
    role: ClassVar[str]
    module: Any

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.earlier: Forward | None = vars(module).get("forward")
        signature = inspect.signature(module.forward)
        self._positional = [p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.stock = _unbound(self.earlier, module)
        self.function = self.make_forward(self.stock)
        _disguise(self.function, "forward", signature, self.earlier and self.stock)
        setattr(self.function, REPLACED, (self.function, self.earlier))
        self.forget()
        ForwardPatch.put_on(self)

    def put_on(self) -> bool:
        """Patches the module again after `remove`. False if it has been given another `forward` since."""
        module = self.module
        if vars(module).get("forward") is not self.earlier:
            return False
        vars(module).update({"forward": MethodType(self.function, module), REPLICATE: MethodType(_replicate, module)})
        vars(module)[PATCH] = self
        return True

    def forget(self) -> None:
        """Drops what was learnt of the module and of the code around it, which says nothing of a copy."""
        self.said: set[str] = set()

    def stored_options(self) -> dict[str, object]:
        return {}

    def make_forward(self, stock: Forward) -> Forward:
        @only_callees_compiled
        def forward(module: nn.Module, /, *args: object, **kwargs: object) -> Any:
            patch = module.__dict__.get(PATCH)
            if patch is None or patch.function is not forward:  # Removed, but another library's wrapper still calls it.
                return stock(module, *args, **kwargs)
            return patch.run(module, args, kwargs)

        return forward

    def is_bypassed(self) -> bool:
        """Whether a `forward` that does not wrap ours has been assigned since. One that is a closure may call ours."""
        forward = vars(self.module).get("forward")
        return not is_closure(forward, self.module) and self.function not in wrapped_functions(forward)

    def remove(self) -> None:
        attributes = vars(self.module)
        if attributes.get(PATCH) is not self:
            return
        if getattr(attributes.get("forward"), "__func__", None) is self.function:
            attributes["forward"] = self.earlier
            if self.earlier is None:
                del attributes["forward"]
        del attributes[PATCH], attributes[REPLICATE]

    def by_name(self, args: tuple[object, ...], kwargs: Arguments) -> Arguments | None:
        """Names a call's arguments. None if some have no name."""
        named = dict(zip(self._positional, args, strict=False))
        return named | kwargs if len(named) == len(args) and named.keys().isdisjoint(kwargs) else None

    def warn_once(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            warn(message)

    def __deepcopy__(self, copies: dict[int, object]) -> "ForwardPatch":
        twin = copies[id(self)] = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.module, twin.earlier = copy.deepcopy((self.module, self.earlier), copies)
        twin.forget()
        return twin

    def __reduce__(self) -> tuple[object, ...]:
        on_load = resolve_name("fastbatch.models.restore:patch_on_load")
        return on_load, (self.module, self.role, self.stored_options(), self.earlier)


def patch_of(module: nn.Module, kind: type[SomePatch]) -> SomePatch | None:
    return patch if isinstance(patch := vars(module).get(PATCH), kind) else None


def needs_patch(module: nn.Module) -> bool:
    patch = patch_of(module, ForwardPatch)
    return patch is None or patch.is_bypassed()


def patches_in(model: nn.Module, kind: type[SomePatch]) -> list[SomePatch]:
    return [patch for module in model.modules() if (patch := patch_of(module, kind))]


def is_closure(forward: object, module: nn.Module) -> bool:
    return forward is not None and not is_bound(forward, module)


def runs_a_closure(module: nn.Module) -> bool:
    """Whether its `forward`, or the one under our patch, cannot be bound to another module."""
    patch = patch_of(module, ForwardPatch)
    if patch is not None and is_closure(patch.earlier, patch.module):
        return True
    return upstream.COMPILED not in upstream.children_of(module) and is_closure(vars(module).get("forward"), module)


def _unbound(forward: Any, module: nn.Module) -> Forward:
    """Gives a module's own `forward`, or else its class's, as a function that takes the module first."""
    if forward is not None and isinstance(forward, MethodType) and forward.__self__ is module:
        return forward.__func__
    if forward is None:
        return _class_forward
    if is_bound(forward, module):
        function, more, options = forward.func, forward.args[1:], forward.keywords
        return lambda module, /, *args, **kwargs: function(module, *more, *args, **options | kwargs)
    return lambda _, /, *args, **kwargs: forward(*args, **kwargs)


@only_callees_compiled
def _class_forward(module: nn.Module, /, *args: object, **kwargs: object) -> Any:
    """Looks the class's `forward` up for each call, since libraries replace it."""
    return module.__class__.forward(module, *args, **kwargs)


def _disguise(function: Any, name: str, signature: inspect.Signature, wrapped: Forward | None) -> None:
    """Gives it the signature that Trainer reads, and the `__wrapped__` by which accelerate takes its wrapper off."""
    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    function.__name__ = name
    function.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])
    vars(function).pop("__wrapped__", None)
    if wrapped is not None:
        function.__wrapped__ = wrapped


def _replicate(module: nn.Module) -> nn.Module:
    """Makes a replica whose methods are bound to itself. torch would leave them bound to the original."""
    replica: nn.Module = getattr(type(module), REPLICATE)(module)
    vars(replica).update({name: rebound(value, module, replica) for name, value in vars(replica).items()})
    return replica


_replicate.__name__ = REPLICATE  # Pickle finds a method again by this.
