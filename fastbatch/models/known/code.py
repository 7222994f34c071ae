"""Looking layers, functions and hooks up in the table of known code, by where they were written."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import repeat
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from fastbatch.models.known import table, upstream
from fastbatch.models.known.kinds import is_pretrained

# A patch's `forward` keeps itself, and the one that it replaced, under this name.
REPLACED = "fastbatch_replaced"


def source_of(code: Any) -> str:
    """Gives the dotted name of a class, a function or a callable object's class, whatever it says that it wraps."""
    while isinstance(code, (partial, MethodType)):
        code = code.func if isinstance(code, partial) else code.__func__
    if isinstance(code, FunctionType):
        module = code.__globals__.get("__name__")
        if module == "torch._dynamo.eval_frame" and hasattr(code, "__wrapped__"):  # As ZeRO-3's hooks are wrapped.
            return source_of(code.__wrapped__)
        return f"{module}.{code.__qualname__}"
    kind = code if isinstance(code, type) else type(code)
    return f"{kind.__module__}.{kind.__qualname__}"


def is_listed(code: object, entries: tuple[str, ...]) -> bool:
    source = f"{source_of(code)}."
    return source.startswith(entries) and any(source.startswith(f"{entry}.") for entry in entries)


def name_of(code: object) -> str:
    return source_of(code).rpartition(".")[2]


def wrapped_functions(function: Any) -> Iterator[Any]:
    """Yields the function, and each that it says it wraps."""
    while function is not None:
        yield function.func if isinstance(function, partial) else getattr(function, "__func__", function)
        patch, replaced = getattr(function, REPLACED, (None, None))  # `functools.wraps` copies this to wrappers.
        is_patch = patch is getattr(function, "__func__", function)
        function = replaced if is_patch else getattr(function, "__wrapped__", None)


def is_known_function(function: object) -> bool:
    return all(is_listed(part, table.FUNCTIONS) for part in wrapped_functions(function))


def is_known_class(module: nn.Module, is_in_library_layer: bool = True) -> bool:
    for kind in type(module).__mro__:
        if kind.__module__.startswith("torch.nn.modules.") and not is_listed(kind, table.LAYERS):
            return is_in_library_layer or kind.__name__ in table.TORCH_LAYERS
        if issubclass(kind, nn.Module) and not is_listed(kind, table.LAYERS):
            return False
    return True


def unknown_layer(module: nn.Module, is_in_library_layer: bool = True) -> str:
    """Names what is unknown of the module's class, or of the functions that it runs. Empty if all is known."""
    name, attributes = type(module).__name__, vars(module)
    if not is_known_class(module, is_in_library_layer):
        return f"the layer {source_of(type(module)) if type(module).__module__.startswith('peft.') else name}"
    for variant in attributes.get("lora_variant", {}).values():
        if not name_of(variant).startswith(table.LORA_VARIANTS):
            return f"the kind of LoRA {name_of(variant)}"
    # accelerate's `forward` calls a hook of its own kind, which may hold others.
    held = [attributes[upstream.ACCELERATE_HOOK]] if upstream.ACCELERATE_HOOK in attributes else []
    for hook in held:
        if not is_listed(hook, table.HOOKS):
            return f"the hook {name_of(hook)}"
        held += getattr(hook, "hooks", ())
    functions = [("forward", type(module).forward), ("forward", attributes.get("forward"))]
    if is_pretrained(module):
        of_class = getattr(type(module), "loss_function", None)
        losses = attributes.get(upstream.LOSS_FUNCTION), getattr(of_class, "fget", of_class), upstream.loss_of(module)
        if not all(map(is_known_function, losses)):
            return f"the loss_function of {name}"
    elif source_of(type(module)).startswith("transformers."):  # Such as an activation.
        functions += [(key, x) for key, x in attributes.items() if isinstance(x, (FunctionType, MethodType, partial))]
    unknown = (key for key, function in functions if not is_known_function(function))
    return next((f"the {key} that {name} was given" for key in unknown), "")


def unknown_attention(config: object) -> str:
    name = upstream.attention_name(config)
    is_known = any(word in name for word in table.ATTENTIONS)
    is_known = is_known and all(map(is_known_function, upstream.attention_functions(name)))
    return "" if is_known or name == "None" else f'the attention "{name}"'


class Snapshot:
    """Takes modules, each with what is unknown of it. That holds until `has_changed`, but hooks may come and go."""

    def __init__(self, modules: Iterable[tuple[nn.Module, str]]) -> None:
        verdicts = dict(modules)
        self.modules = list(verdicts)
        self.unknown_layer = next(filter(None, verdicts.values()), "")
        self._attributes = list(map(vars, self.modules))
        self._children = list(map(upstream.children_of, self.modules))
        self._classes: list[type[nn.Module]] = list(dict.fromkeys(map(type, self.modules)))
        self._as_it_was = list(map(dict, self._children)), self._code()
        self._hook_tables = upstream.hook_tables(self.modules)
        self._hooks: tuple[list[Any], list[Any]] = [], []

    def has_changed(self) -> bool:
        return (self._children, self._code()) != self._as_it_was

    def _code(self) -> object:
        held = [list(map(dict.get, self._attributes, repeat(name))) for name in ("forward", upstream.LOSS_FUNCTION)]
        return held, [kind.forward for kind in self._classes], list(map(type, self.modules))

    def hooks(self) -> list[Any]:
        return [hook for hooks in filter(None, self._hook_tables) for hook in hooks.values()]

    def unknown_hooks(self) -> list[Any]:
        if (hooks := self.hooks()) != self._hooks[0]:
            self._hooks = hooks, [hook for hook in hooks if not is_listed(hook, table.HOOKS)]
        return self._hooks[1]

    def unknown(self) -> str:
        """Names the first layer or hook that is not in the table of known code. Empty if there is none."""
        return self.unknown_layer or next((f"the hook {name_of(hook)}" for hook in self.unknown_hooks()), "")
