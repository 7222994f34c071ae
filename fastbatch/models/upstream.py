"""The private names of transformers and torch that unpadding leans on. `tests/models/test_upstream.py` pins each."""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

# nn.DataParallel calls this method of each module to copy it to a device.
REPLICATE = "_replicate_for_data_parallel"
# The property over it would also change a config's sub-configs.
_IMPLEMENTATION = "_attn_implementation_internal"
_LOCKS: dict[int, threading.RLock] = {}
# torch.compile can look into a dict, and not through functools.cache.
_EAGER: dict[type, Callable[..., Any]] = {}


def attention_name(config: Any) -> str:
    return str(getattr(config, _IMPLEMENTATION, None))


def configs_of(backbone: nn.Module) -> list[Any]:
    """The backbone's config, then any other that its parts read their attention from."""
    configs = (vars(module).get("config") for module in backbone.modules())
    return list({id(config): config for config in configs if hasattr(config, _IMPLEMENTATION)}.values())


def lock_of(config: Any) -> threading.RLock:
    """Held while a config's attention is, or might be, switched: threads and models can share a config."""
    return _LOCKS.setdefault(id(config), threading.RLock())


@contextmanager
def attention_named(name: str, configs: Sequence[Any]) -> Iterator[None]:
    with lock_of(configs[0]):
        before = [vars(config).get(_IMPLEMENTATION) for config in configs]
        for config in configs:
            vars(config)[_IMPLEMENTATION] = name
        try:
            yield
        finally:
            for config, earlier in zip(configs, before, strict=True):
                vars(config)[_IMPLEMENTATION] = earlier


def looks_up_attention(module: nn.Module) -> bool:
    """Whether the module takes its attention function from transformers' registry."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return hasattr(module, "config") and "ALL_ATTENTION_FUNCTIONS" in getattr(code, "co_names", ())


def eager_attention_of(kind: type[nn.Module]) -> Callable[..., Any]:
    """The plain attention function that stands beside each model, and knows its soft cap and sinks."""
    if kind not in _EAGER:
        _EAGER[kind] = inspect.unwrap(kind.forward).__globals__["eager_attention_forward"]
    return _EAGER[kind]


@contextmanager
def without_child(module: nn.Module, name: str) -> Iterator[None]:
    """Takes a submodule away for a while, without the checks and hooks of setting an attribute."""
    child, module._modules[name] = module._modules[name], None
    try:
        yield
    finally:
        module._modules[name] = child
