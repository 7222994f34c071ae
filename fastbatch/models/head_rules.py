"""Which places transformers' heads read of a backbone's outputs, and whether a head is still as they wrote it."""

import inspect
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from torch import nn

from fastbatch.models import upstream
from fastbatch.models.kinds import (
    backbones_of,
    has_head,
    is_pretrained,
    is_sharded,
    is_stock_head,
    package_of,
    parameters_of,
    without_wrappers,
)
from fastbatch.models.patch import ForwardPatch, patch_of, wrapped_functions
from fastbatch.models.snapshot import Snapshot, user_hooks

# Classifiers that read the first column and real tokens, and those that read the last id that is not the pad's.
# Tests run each.
FIRST_TOKEN = frozenset(
    {"albert", "bert", "camembert", "deberta-v2", "distilbert", "electra", "esm", "modernbert", "mpnet", "roberta"}
    | {"xlm-roberta"}
)
LAST_TOKEN = frozenset({"bloom", "falcon", "gpt2", "gpt_neox", "opt"})
_FOR_EACH_TOKEN = "ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration", "ForTokenClassification"
# A `forward` that these libraries put in a head reads what the stock one does.
_KNOWN_PACKAGES = frozenset(
    {"transformers", "trl", "peft", "bitsandbytes", "liger_kernel", "accelerate", "deepspeed", "torch", "fastbatch"}
)
# torch's layers that take each place by itself, and its containers.
_BY_PLACE = nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding, nn.Dropout, nn.Identity, nn.CrossEntropyLoss
_ACTIVATIONS = nn.GELU, nn.ReLU, nn.SiLU, nn.Tanh
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterDict
# Where a model has such a layer, it is that which takes the first column.
_POOLING_LAYERS = "ClassificationHead", "ContextPooler"


def rule_of(module: Any) -> str | None:
    if not is_stock_head(module) or not hasattr(module, "config"):
        return None
    names = parameters_of(module)
    if names.keys().isdisjoint(("labels", "start_positions")):
        return None
    if not 1 <= len(backbones_of(module)) <= 1 + is_encoder_decoder(module):
        return None
    if "start_positions" in names:
        return "answers"
    if has_head(module, "ForSequenceClassification"):
        is_generic = type(module).forward.__qualname__.startswith("GenericForSequenceClassification")
        if is_generic or module.config.model_type in LAST_TOKEN:
            return "last token"
        return "first token" if module.config.model_type in FIRST_TOKEN else None
    has_vocabulary = module.get_output_embeddings() is not None
    return "labels" if has_vocabulary or has_head(module, "ForTokenClassification") else None


def is_encoder_decoder(module: Any) -> bool:
    return bool(getattr(module.config, "is_encoder_decoder", False))


class HeadCode:
    """All that stands between a head's backbones and its outputs, as it is now. `earlier` is the head's `forward`."""

    def __init__(self, head: nn.Module, rule: str | None, earlier: object) -> None:
        backbones = backbones_of(head)
        parts = list(_parts_of(head, backbones))
        self._head, self._snapshot = head, Snapshot([head, *parts, *backbones])
        self._loss_function = vars(head).get(upstream.LOSS_FUNCTION)

        # What a check of its loss is true of.
        forwards = [getattr(part.forward, "__func__", part.forward) for part in parts]
        self.checked = parts, forwards, user_hooks(parts), type(head).forward, self._loss_function
        self.is_sharded = is_sharded(head)
        self.projection = _lone_projection(head) if rule == "labels" else None

        self.has_stock_forward = _is_known_code(type(head).forward)
        # Whether its loss is the one that its rule describes.
        self.is_stock = (
            self.has_stock_forward
            and (rule != "labels" or has_head(head, *_FOR_EACH_TOKEN))
            and (rule != "first token" or _has_its_pooling_layer(head, parts))
            and all(map(_is_known_code, (earlier, self._loss_function, type(head).loss_function)))  # type: ignore[attr-defined]
            and all(_is_stock_layer(child, backbones, False) for child in head.children())
        )
        # Whether code of the user's sees values for each place on their way.
        self.is_observed = bool(user_hooks([*parts, *backbones])) or not all(
            _is_known_code(vars(backbone).get("forward")) for backbone in backbones
        )

    def has_changed(self) -> bool:
        return self._snapshot.has_changed() or vars(self._head).get(upstream.LOSS_FUNCTION) is not self._loss_function


def is_changed_head(head: nn.Module) -> bool:
    """Whether a head that has a rule has been given other code, such as a `loss_function` or a layer."""
    patch, rule = patch_of(head, ForwardPatch), rule_of(head)
    forward = vars(head).get("forward") if patch is None or patch.is_bypassed() else patch.earlier
    return rule is not None and not HeadCode(head, rule, forward).is_stock


def is_called_unseen(head: nn.Module, model: nn.Module) -> bool:
    """Whether a call of `model`, which is the head or a wrapper of it, passes no code of the user's on its way."""
    way = [*takewhile(lambda module: module is not head, model.modules()), head]
    return not user_hooks(way) and all(_is_known_code(module.forward) for module in way)


def _lone_projection(head: Any) -> str | None:
    """The name of the layer that gives its logits, if that is a plain one and no other could add noise before it."""
    beside = [(name, child) for name, child in head.named_children() if not backbones_of(child)]
    if len(beside) != 1 or type(beside[0][1]) is not nn.Linear:
        return None
    return str(beside[0][0]) if beside[0][1] is head.get_output_embeddings() else None


def _parts_of(module: nn.Module, backbones: list[nn.Module]) -> Iterator[nn.Module]:
    for child in module.children():
        if child not in backbones:
            yield child
            yield from _parts_of(child, backbones)


def _is_known_code(function: object) -> bool:
    function = function.fget if isinstance(function, property) else function
    return _KNOWN_PACKAGES.issuperset(map(package_of, wrapped_functions(function)))


def _has_its_pooling_layer(head: nn.Module, parts: list[nn.Module]) -> bool:
    beside = inspect.unwrap(type(head).forward).__globals__
    return {name for name in beside if name.endswith(_POOLING_LAYERS)} <= {type(part).__name__ for part in parts}


def _is_stock_layer(layer: nn.Module, backbones: list[nn.Module], is_in_stock_layer: bool) -> bool:
    """Any of torch's layers passes inside one that transformers wrote, such as an image's projector."""
    layer = without_wrappers(layer)
    if layer in backbones or (is_pretrained(layer) and not backbones_of(layer)):  # A tower runs before the backbone.
        return True
    if not _is_known_code(layer.forward) or "Attention" in type(layer).__name__:
        return False
    package = package_of(inspect.unwrap(type(layer).forward))
    if package == "torch" and not is_in_stock_layer and not isinstance(layer, _BY_PLACE + _ACTIVATIONS + _CONTAINERS):
        return False
    return all(_is_stock_layer(child, backbones, package == "transformers") for child in layer.children())
