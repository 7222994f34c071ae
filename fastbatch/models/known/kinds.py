"""Telling models, and their parts, apart."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fastbatch.common.peers import is_in_group
from fastbatch.models.known.upstream import COMPILED, is_compiled


def without_wrappers(model: Any) -> Any:
    """Gives the model inside data parallelism and torch.compile."""
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return without_wrappers(model.module)
    return without_wrappers(getattr(model, COMPILED)) if hasattr(model, COMPILED) else model


def has_compiled_parts(model: nn.Module) -> bool:
    return any(map(is_compiled, model.modules()))


def unwrapped(model: Any) -> Any:
    """Gives the model inside data parallelism, sharding, torch.compile and PEFT, to look at. It may not run."""
    model = without_wrappers(model)
    if has_head(model, "FullyShardedDataParallel", "DeepSpeedEngine"):
        return unwrapped(model.module)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_head(model: object, *suffixes: str) -> bool:
    return any(kind.__name__.endswith(suffixes) for kind in type(model).__mro__)


def with_head(model: nn.Module) -> Any:
    """Gives the outermost transformers model inside any wrapper, or else the model."""
    inner = unwrapped(model)
    return next(filter(is_pretrained, inner.modules()), inner)


def is_seq2seq(model: nn.Module) -> bool:
    """Whether its labels are a sequence of their own, which a decoder reads."""
    inner = with_head(model)
    return is_pretrained(inner) and getattr(inner.config, "is_encoder_decoder", False) and inner.can_generate()


def shifts_labels(model: object) -> bool:
    config = getattr(model, "config", None)
    # The decoders of BART and its kin take labels that are already shifted, also without their encoder.
    if getattr(config, "is_encoder_decoder", False) or hasattr(config, "decoder_layers"):
        return False
    return has_head(model, "ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a transformers model. It goes by name, since the collators need no transformers."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def parameters_of(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    """The named arguments of the module's class's `forward`."""
    _, *parameters = inspect.signature(type(module).forward).parameters.values()
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def backbones_of(module: nn.Module) -> list[nn.Module]:
    """The innermost transformers models that turn tokens into hidden states: an encoder, a decoder or both."""
    backbones = [backbone for child in module.children() for backbone in backbones_of(child)]
    if not backbones and is_pretrained(module):
        names = parameters_of(module)
        return [module] if "input_ids" in names and "input_features" not in names and "labels" not in names else []
    return list(dict.fromkeys(backbones))


def is_stock_head(module: nn.Module) -> bool:
    """Whether transformers or Liger wrote the module's `forward`, so that its labels mean what they usually do."""
    return is_pretrained(module) and type(module).forward.__module__.startswith(("transformers.", "liger_kernel."))


def has_shards(module: nn.Module) -> bool:
    """Whether FSDP or ZeRO-3 gathers the module's weights for each pass."""
    if not is_in_group():
        return False
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    wrapped = any(isinstance(part, (FSDPModule, FullyShardedDataParallel)) for part in module.modules())
    return wrapped or hasattr(next(module.parameters(), None), "ds_id")  # ZeRO-3 marks its weights so.


def is_sharded(module: nn.Module) -> bool:
    """Whether a pass through the module gathers weights from other ranks, which must then make as many passes."""
    return has_shards(module) and torch.distributed.get_world_size() > 1


def token_embeddings(backbone: Any) -> Any:
    try:
        return backbone.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        return next((part for part in backbone.modules() if isinstance(part, nn.Embedding)), None)


def has_pooler(backbone: nn.Module) -> bool:
    return isinstance(getattr(backbone, "pooler", None), nn.Module)


def rounding_of(backbone: nn.Module, device: torch.device) -> float:
    """The relative rounding error of one operation, as the backbone would run now."""
    dtypes = [weight.dtype for weight in backbone.parameters() if weight.is_floating_point()] or [torch.bfloat16]
    dtypes += filter(None, (vars(part).get("compute_dtype") for part in backbone.modules()))  # Of 4-bit layers.
    if torch.is_autocast_enabled(device.type):
        dtypes.append(torch.get_autocast_dtype(device.type))
    if device.type != "cpu":
        dtypes.append(torch.float16)  # Matrix products may use TF32, which has as many digits.
    return max(torch.finfo(dtype).eps for dtype in set(dtypes) if dtype.itemsize > 1)


def dtype_of_products(backbone: nn.Module, device: torch.device) -> torch.dtype:
    """As the backbone would run now. Quantized weights are multiplied in half precision."""
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    dtypes = [weight.dtype for weight in backbone.parameters() if weight.is_floating_point() and weight.itemsize > 1]
    return min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.bfloat16)


def global_setting(config: object, name: str) -> Any:
    """Reads a config's attribute. Where layers have their own values, the config raises but still holds a default."""
    try:
        return getattr(config, name, None)
    except RuntimeError:
        return vars(config).get(name)


def has_attention_dropout(config: object) -> bool:
    return any(
        "drop" in name and name.startswith(("attention", "attn")) and rate for name, rate in vars(config).items()
    )


def layer_stack(backbone: nn.Module) -> str | None:
    """The path of its longest list of modules."""
    sizes = {
        path: len(part) for path, part in backbone.named_modules() if isinstance(part, nn.ModuleList) and len(part)
    }
    return max(sizes, key=sizes.__getitem__, default=None)


def steady_width(config: Any) -> float:
    """The width past which rotary frequencies depend on the batch's highest position, and so on its padding."""
    rope = global_setting(config, "rope_parameters") or global_setting(config, "rope_scaling") or {}
    for kind in [value for value in rope.values() if isinstance(value, Mapping)] or [rope]:
        name = kind.get("rope_type") or kind.get("type") or ""
        if name == "longrope" or "dynamic" in name:
            limit = "original_max_position_embeddings"
            return float(kind.get(limit) or getattr(config, limit, None) or config.max_position_embeddings)
    return float("inf")


def backward_has_side_effects(model: nn.Module) -> bool:
    """Whether gradients are reduced in every backward pass, as by ZeRO-3 and FSDP 1, so that no check may make one."""
    return is_sharded(model) and not hasattr(model, "reshard")
