"""The private names of transformers and torch that models/ leans on. `tests/models/test_upstream.py` pins each."""

import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import nn

from fastbatch._core.overriding import all_overridden, overridden
from fastbatch.models.call import Forward

# nn.DataParallel calls this method of each module to copy it to a device.
REPLICATE = "_replicate_for_data_parallel"
# torch.compile's wrapper keeps its model under this name.
COMPILED = "_orig_mod"
# The property over it would also change a config's sub-configs.
_IMPLEMENTATION = "_attn_implementation_internal"
_LOCKS: dict[int, threading.RLock] = {}
# torch.compile can look into a dict, and not through functools.cache.
_EAGER: dict[type, Forward] = {}


def attention_name(config: object) -> str:
    return str(getattr(config, _IMPLEMENTATION, None))


def configs_of(backbone: nn.Module) -> list[object]:
    """The backbone's config, then any other that its parts read their attention from."""
    configs = (vars(module).get("config") for module in backbone.modules())
    return list({id(config): config for config in configs if hasattr(config, _IMPLEMENTATION)}.values())


def lock_of(config: object) -> threading.RLock:
    """Held while a config's attention is, or might be, switched: threads and models can share a config."""
    return _LOCKS.setdefault(id(config), threading.RLock())


@contextmanager
def attention_named(name: str, configs: Sequence[object]) -> Iterator[None]:
    with lock_of(configs[0]), all_overridden(configs, **{_IMPLEMENTATION: name}):
        yield


def looks_up_attention(module: nn.Module) -> bool:
    """Whether the module takes its attention function from transformers' registry."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return hasattr(module, "config") and "ALL_ATTENTION_FUNCTIONS" in getattr(code, "co_names", ())


def eager_attention_of(kind: type[nn.Module]) -> Forward:
    """The plain attention function that stands beside each model, and knows its soft cap and sinks."""
    if kind not in _EAGER:
        _EAGER[kind] = inspect.unwrap(kind.forward).__globals__["eager_attention_forward"]
    return _EAGER[kind]


def without_child(module: nn.Module, name: str) -> AbstractContextManager[None]:
    """Takes a submodule away for a while, without the checks and hooks of setting an attribute."""
    return overridden(module, _modules=module._modules | {name: None})


def noise_as_if_padded(embeddings: object, width: int, padded_width: int) -> AbstractContextManager[None]:
    """For a look-up of tokens that is `width` wide. NEFTune's hook divides its noise by the root of that."""
    if (strength := getattr(embeddings, "__dict__", {}).get("neftune_noise_alpha")) is None:
        return nullcontext()
    return overridden(embeddings, neftune_noise_alpha=strength * (width / padded_width) ** 0.5)
