"""The private names of transformers and torch that models/ leans on. `tests/models/test_upstream.py` pins each."""

import inspect
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.utils import _python_dispatch, _pytree

from fastbatch.common.overriding import overridden
from fastbatch.models.known.call import Forward

# nn.DataParallel calls this method of each module to copy it to a device.
REPLICATE = "_replicate_for_data_parallel"
# torch.compile's wrapper keeps its model under this name, and `Module.compile` its compiled call under that.
COMPILED, COMPILED_CALL = "_orig_mod", "_compiled_call_impl"
# A config's attention, by its name in transformers' registries.
ATTENTION = "_attn_implementation"
# Where PEFT keeps which adapters a layer applies, and how strongly.
ADAPTER_SETTINGS = "_disable_adapters", "_active_adapter", "merged_adapters", "scaling"
# Where accelerate keeps the hook that it has added to a module.
ACCELERATE_HOOK = "_hf_hook"
# Where a model keeps a loss function that was assigned to it.
LOSS_FUNCTION = "_loss_function"
# Where a module keeps its own tensors.
TENSOR_TABLES = "_parameters", "_buffers"
_HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
# torch.compile can look into a dict, and not through functools.cache.
_EAGER: dict[type, Forward] = {}

flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
# Each does its work for a list of tensors in one call.
copy_all: Forward = torch._foreach_copy_
views_like: Forward = torch._utils._unflatten_dense_tensors
# The kernels behind SDPA on CUDA. Only these take offsets and dropout together, or offsets in float32.
flash_attention = torch.ops.aten._flash_attention_forward.default
efficient_attention = torch.ops.aten._efficient_attention_forward.default
_SDPA_OF = {
    flash_attention: torch.ops.aten._scaled_dot_product_flash_attention.default,
    efficient_attention: torch.ops.aten._scaled_dot_product_efficient_attention.default,
}
# Sets what compiles the frames of this thread, and gives what did.
set_compiler = torch._C._dynamo.eval_frame.set_eval_frame


def attention_name(config: object) -> str:
    return str(getattr(config, ATTENTION, None))


def attention_functions(name: str) -> list[Forward | None]:
    """Gives what is registered under the name: the attention, and what makes its mask."""
    attentions = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    return [attentions.get(name), import_module("transformers.masking_utils").ALL_MASK_ATTENTION_FUNCTIONS.get(name)]


def loss_of(model: nn.Module) -> Forward | None:
    """Looks a head's loss up as its `loss_function` does, but without the warning for a model that names none."""
    losses, kind = import_module("transformers.loss.loss_utils").LOSS_MAPPING, getattr(model, "loss_type", None)
    is_language_head = type(model).__name__.endswith(("CausalLM", "LMHeadModel", "Generation"))
    loss: Forward | None = losses.get(kind if kind in losses or not is_language_head else "ForCausalLM")
    return loss


def with_attention(config: object, name: str, **more: object) -> object:
    """Makes a shallow copy. The config's own setter would change its sub-configs too, which the copy shares."""
    twin = object.__new__(type(config))
    vars(twin).update(vars(config), **more, _attn_implementation_internal=name)
    return twin


def may_look_up_attention(module: nn.Module) -> bool:
    """Whether the module may take its attention function from transformers' registry. The check shows if it does."""
    if "config" not in vars(module) or "Attention" not in type(module).__name__:
        return False
    return "ALL_ATTENTION_FUNCTIONS" in getattr(inspect.unwrap(type(module).forward), "__globals__", ())


def is_innermost_attention(module: nn.Module) -> bool:
    """Whether it is one of transformers' own, which may call SDPA without the registry."""
    named = [part for part in module.modules() if "Attention" in type(part).__name__]
    return named == [module] and type(module).__module__.startswith("transformers.")


def eager_attention_of(kind: type[nn.Module]) -> Forward:
    """Gives the plain attention function that stands beside each model, and knows its soft cap and sinks."""
    if kind not in _EAGER:
        _EAGER[kind] = inspect.unwrap(kind.forward).__globals__["eager_attention_forward"]
    return _EAGER[kind]


def children_of(module: nn.Module) -> dict[str, Any]:
    """Gives the module's own table, not a copy."""
    return module._modules


def hook_tables(modules: Iterable[nn.Module]) -> list[dict[int, Forward]]:
    """Gives the tables themselves of every kind of hook: those that torch has for all modules, and these modules'."""
    for_all = [getattr(nn.modules.module, f"_global{name}") for name in _HOOK_TABLES]
    return for_all + [getattr(module, name) for module in modules for name in _HOOK_TABLES]


def hooks_of_weight(weight: torch.Tensor) -> list[Forward]:
    tables: Any = weight._backward_hooks, weight._post_accumulate_grad_hooks
    return [hook for table in tables if table for hook in table.values()]


def tensor_places(modules: Iterable[nn.Module]) -> list[tuple[dict[str, Any], str]]:
    """Gives the table and the name of each weight and buffer."""
    tables = [vars(module)[name] for module in modules for name in TENSOR_TABLES]
    return [(table, name) for table in tables for name in table]


def matmul_precision() -> object:
    """Gives the setting that allows TF32. torch 2.9 has a new one, and refuses to read the old once that is set."""
    matmul = torch.backends.cuda.matmul
    return getattr(matmul, "fp32_precision", None) or matmul.allow_tf32


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)


def checkpoint_functions(modules: Iterable[nn.Module]) -> list[Any]:
    """Gives what checkpoints each of these modules that has it on: a function with the user's options bound to it."""
    attributes = filter(lambda held: held.get("gradient_checkpointing"), map(vars, modules))
    return [held.get("_gradient_checkpointing_func") for held in attributes]


def saved_like_sdpa() -> AbstractContextManager[None]:
    """Has selective checkpointing, whose policies know only SDPA's operators, take the kernels for those."""
    mode = None if torch.compiler.is_compiling() else _python_dispatch._get_current_dispatch_mode()
    if (policy := getattr(mode, "policy_fn", None)) is None:
        return nullcontext()
    return overridden(mode, policy_fn=lambda at, op, *args, **named: policy(at, _SDPA_OF.get(op, op), *args, **named))


def is_transforming() -> bool:
    """Whether this runs inside `grad`, `vmap` or another transform of torch.func."""
    return torch._C._are_functorch_transforms_active()


def is_compiled(module: nn.Module) -> bool:
    return COMPILED in children_of(module) or vars(module).get(COMPILED_CALL) is not None


def mark_dynamic(tensor: torch.Tensor, axis: int) -> None:
    """Has graphs that take the tensor leave this size open if they can, also under `dynamic=False`."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def graphs_allowed(least: int) -> AbstractContextManager[object]:
    """Raises the limit on each function's graphs. Past it, torch.compile runs it uncompiled."""
    config: Any = torch._dynamo.config
    allowed: AbstractContextManager[object] = config.patch(cache_size_limit=max(config.cache_size_limit, least))
    return allowed


def is_told_not_to_compile() -> bool:
    return torch._dynamo.eval_frame._stance.stance != "default"
