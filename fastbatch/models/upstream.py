"""The private names of transformers and torch that models/ leans on. `tests/models/test_upstream.py` pins each."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

Forward = Callable[..., Any]

# nn.DataParallel calls this method of each module to copy it to a device.
REPLICATE = "_replicate_for_data_parallel"
# torch.compile's wrapper keeps its model under this name, and `Module.compile` its compiled call under that.
COMPILED, COMPILED_CALL = "_orig_mod", "_compiled_call_impl"
# A config's attention, by its name in transformers' registries.
ATTENTION = "_attn_implementation"
# Where a model keeps a loss function that was assigned to it.
LOSS_FUNCTION = "_loss_function"
# torch.compile can look into a dict, and not through functools.cache.
_EAGER: dict[type, Forward] = {}

flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
subclasses_as_tensors = torch._C.DisableTorchFunctionSubclass
# The kernels behind SDPA on CUDA. Only these take offsets and dropout together, or offsets in float32.
flash_attention = torch.ops.aten._flash_attention_forward.default
efficient_attention = torch.ops.aten._efficient_attention_forward.default
# Sets what compiles the frames of this thread, and gives what did.
set_compiler = torch._C._dynamo.eval_frame.set_eval_frame


def attention_name(config: object) -> str:
    return str(getattr(config, ATTENTION, None))


def with_attention(config: object, name: str, **more: object) -> object:
    """A shallow copy. The config's own setter would change its sub-configs too, which the copy shares."""
    twin = object.__new__(type(config))
    vars(twin).update(vars(config), **more, _attn_implementation_internal=name)
    return twin


def may_look_up_attention(module: nn.Module) -> bool:
    """Whether the module may take its attention function from transformers' registry. The check shows if it does."""
    if "config" not in vars(module) or "Attention" not in type(module).__name__:
        return False
    return "ALL_ATTENTION_FUNCTIONS" in getattr(inspect.unwrap(type(module).forward), "__globals__", ())


def is_innermost_attention(module: nn.Module) -> bool:
    """One of transformers' own, which may call SDPA without the registry."""
    named = [part for part in module.modules() if "Attention" in type(part).__name__]
    return named == [module] and type(module).__module__.startswith("transformers.")


def eager_attention_of(kind: type[nn.Module]) -> Forward:
    """The plain attention function that stands beside each model, and knows its soft cap and sinks."""
    if kind not in _EAGER:
        _EAGER[kind] = inspect.unwrap(kind.forward).__globals__["eager_attention_forward"]
    return _EAGER[kind]


def children_of(module: nn.Module) -> dict[str, Any]:
    """The module's own table, not a copy."""
    return module._modules


def hooks_of(module: nn.Module) -> tuple[dict[int, Forward], ...]:
    """Its own tables of the hooks before and after `forward`."""
    return module._forward_pre_hooks, module._forward_hooks


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)


def checkpoints_reentrantly(modules: Iterable[nn.Module]) -> bool:
    """transformers binds the user's options to torch's function, which is reentrant unless it is told not to be."""
    parts = [part for part in modules if vars(part).get("gradient_checkpointing")]
    functions = (vars(part).get("_gradient_checkpointing_func") for part in parts)
    return any(getattr(function, "keywords", {}).get("use_reentrant") is not False for function in functions)


def is_transforming() -> bool:
    """Inside `grad`, `vmap` or another transform of torch.func."""
    return torch._C._are_functorch_transforms_active()


def is_view_of(tensor: torch.Tensor, kind: type[torch.Tensor]) -> bool:
    return isinstance(tensor._base, kind)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_compiled(module: nn.Module) -> bool:
    return COMPILED in children_of(module) or vars(module).get(COMPILED_CALL) is not None


def mark_dynamic(tensor: torch.Tensor, axis: int) -> None:
    """Graphs that take the tensor leave this size open if they can, also under `dynamic=False`."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def graphs_allowed(least: int) -> AbstractContextManager[object]:
    """For each function. Past its limit, torch.compile runs it uncompiled."""
    config: Any = torch._dynamo.config
    allowed: AbstractContextManager[object] = config.patch(cache_size_limit=max(config.cache_size_limit, least))
    return allowed


def is_told_not_to_compile() -> bool:
    return torch._dynamo.eval_frame._stance.stance != "default"


def keep_out_of_graphs(kind: type[torch.Tensor]) -> None:
    """torch.compile then runs whatever meets such a tensor uncompiled."""
    torch._dynamo.config.nontraceable_tensor_subclasses.add(kind)
