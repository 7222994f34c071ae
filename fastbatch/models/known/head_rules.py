"""Which places transformers' heads read of a backbone's outputs, and which layers stand between the two."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any, Literal

from torch import nn

from fastbatch.models.known import heads, upstream
from fastbatch.models.known.code import source_of, unknown_layer
from fastbatch.models.known.kinds import backbones_of, is_pretrained, is_stock_head, parameters_of

Rule = Literal["labels", "first token", "last token", "answers"]
_FOR_EACH_TOKEN = "ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration", "ForTokenClassification"
# Where a family has such a layer, it is that which takes the first column.
_POOLING_LAYERS = "ClassificationHead", "ContextPooler"


def rule_of(module: Any) -> Rule | None:
    """Says what a stock head reads. None for any other module."""
    if not is_stock_head(module) or not hasattr(module, "config"):
        return None
    names = parameters_of(module)
    if not 1 <= len(backbones_of(module)) <= 1 + is_encoder_decoder(module):
        return None
    if "start_positions" in names:
        return "answers"
    if any(kind.__name__ in heads.READS_ALL_PLACES for kind in type(module).__mro__):
        return None
    classifier = _family(module, "ForSequenceClassification")
    if classifier in heads.LAST_TOKEN or type(module).forward.__qualname__.startswith("GenericForSequence"):
        return "last token"
    if (classifier or _family(module, "ForMultipleChoice")) in heads.FIRST_TOKEN:
        return "first token"
    return "labels" if "labels" in names and any(_family(module, suffix) for suffix in _FOR_EACH_TOKEN) else None


def _family(module: nn.Module, suffix: str) -> str:
    names = (kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("transformers."))
    return next((name.removesuffix(suffix) for name in names if name.endswith(suffix)), "")


def can_skip_logits(head: nn.Module) -> bool:
    """Whether the head gives its stock loss from the labelled places alone."""
    is_version_5 = not sys.modules["transformers"].__version__.startswith("4.")
    tables = (heads.SKIPS_LOGITS, heads.SKIPS_LOGITS_FROM_5) if is_version_5 else (heads.SKIPS_LOGITS,)
    return any(_family(head, suffix) in families for listed in tables for suffix, families in listed.items())


def is_encoder_decoder(module: Any) -> bool:
    return bool(getattr(module.config, "is_encoder_decoder", False))


def readers_in(
    module: nn.Module, backbones: list[nn.Module], is_in_layer: bool = False, is_in_head: bool = False
) -> Iterator[tuple[Any, str]]:
    """Yields each module that a backbone's outputs may pass on their way out, and what is unknown of it.

    A library's layer may hold any of torch's, and the models between a stock head and its backbone only hand on.
    """
    holds_backbone, source = not set(backbones).isdisjoint(module.modules()), source_of(type(module))
    if module in backbones or (is_pretrained(module) and not holds_backbone):  # A tower runs before the backbone.
        return
    reading = "" if is_in_head and holds_backbone else _unknown_reading(module, holds_backbone)
    yield module, unknown_layer(module, is_in_layer) or reading
    is_in_layer, rule = is_in_layer if source.startswith("torch.") else not is_pretrained(module), rule_of(module)
    # Beside what they wrap, these have only parts that run before it, such as an image's projector or a soft prompt.
    only_wraps = holds_backbone and (source.startswith("peft.") or (is_pretrained(module) and not rule))
    for child in module.children():
        if not only_wraps or not set(backbones).isdisjoint(child.modules()):
            yield from readers_in(child, backbones, is_in_layer, is_in_head or rule is not None)


def _unknown_reading(module: Any, holds_backbone: bool) -> str:
    """Names a stock layer that may read padded places where it stands."""
    name = type(module).__name__
    if not holds_backbone:
        return f"the layer {name}" if "Attention" in name else ""
    if not is_pretrained(module):
        # A soft prompt makes the outputs wider than the mask, which a pooling then leaves out.
        is_widened = "prompt_encoder" in upstream.children_of(module) and not any(map(rule_of, module.modules()))
        return "a pooling over a soft prompt" if is_widened else ""
    if (rule := rule_of(module)) == "first token" and _family(module, "ForSequenceClassification"):
        of_family = {key for key in inspect.unwrap(type(module).forward).__globals__ if key.endswith(_POOLING_LAYERS)}
        present = {type(part).__name__ for part in module.modules()}
        return "" if of_family <= present else f"the classifier that {name} was given"
    is_bare = name.endswith("Model") and "labels" not in parameters_of(module)
    hands_on = name.endswith("EncoderModel") or is_encoder_decoder(module) or hasattr(module, "language_model")
    return "" if rule or (is_bare and (hands_on or name.startswith(("CLIP", "OPT")))) else f"the head {name}"


def is_changed_head(head: nn.Module) -> bool:
    """Whether a head that has a rule has been given other code, such as a `loss_function` or a layer."""
    return rule_of(head) is not None and any(unknown for _, unknown in readers_in(head, backbones_of(head)))


def lone_projection(head: Any) -> str | None:
    """Names the layer that gives the logits, if that is a plain one and no other could add noise before it."""
    beside = [(name, child) for name, child in head.named_children() if not backbones_of(child)]
    if len(beside) != 1 or type(beside[0][1]) is not nn.Linear:
        return None
    return str(beside[0][0]) if beside[0][1] is head.get_output_embeddings() else None
