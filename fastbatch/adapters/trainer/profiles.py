"""What we know of each library's trainers, and what a subclass shows by the methods that it overrides."""

import inspect
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from torch import nn

from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.stand_ins import set_by_user
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.models.known import table
from fastbatch.models.known.code import is_known_class, is_known_function, is_listed, name_of
from fastbatch.models.known.kinds import is_pretrained

# The methods by which each library's trainer makes shuffled rows, and its arguments with their values for those.
_BATCH_MAKERS = {
    "transformers": (upstream.MAKES_SAMPLER, "get_train_dataloader"),
    "sentence_transformers": ("get_train_dataloader", "get_batch_sampler", "get_multi_dataset_batch_sampler"),
}
_SHUFFLING: dict[str, dict[str, object]] = {
    "transformers": {"group_by_length": False, "train_sampling_strategy": "random"},
    "sentence_transformers": {"batch_sampler": "batch_sampler"},
}


def is_sentence_trainer(trainer: Trainer) -> bool:
    """Whether it is sentence-transformers', whose loss is the module `trainer.loss` and not that of a model's head."""
    return "sentence_transformers" in map(_package_of, type(trainer).__mro__)


def own_sampler(trainer: Trainer) -> str | None:
    """Names what makes the trainer's batches, unless they are shuffled rows."""
    package = "sentence_transformers" if is_sentence_trainer(trainer) else "transformers"
    if name := overridden_method(trainer, *_BATCH_MAKERS[package], package=package):
        return f"{type(trainer).__name__}'s own {name}"
    for_several = {"multi_dataset_batch_sampler": "proportional"} if datasets_of(trainer) else {}
    for name, shuffled in {**_SHUFFLING[package], **for_several}.items():
        value = getattr(trainer.args, name, shuffled)
        if (value := getattr(value, "value", value)) != shuffled:
            return f"the sampler of {name}={value!r}"
    return None


def own_steps(trainer: Trainer) -> str | None:
    """Names a method by which the user's trainer makes or weights a step, unless it hands `training_step` on."""
    for name in ("training_step", "get_batch_samples", upstream.COUNTS_ITEMS):
        methods = set_by_user(trainer, name), *(vars(kind).get(name) for kind in type(trainer).__mro__)
        for method in (method for method in methods if method and not is_of_library(method)):
            mentions = getattr(getattr(inspect.unwrap(method), "__code__", None), "co_names", ())
            hands_on = name == "training_step" and (method is methods[0] or name in mentions)
            if not hands_on:
                return name
    return None


def is_of_library(code: object) -> bool:
    return _package_of(code) in ("torch", "transformers", "trl", "sentence_transformers")


def unknown_methods(trainer: Trainer) -> list[str]:
    """Names the methods of a known trainer that have been replaced by others, which may see a model's outputs."""
    classes = type(trainer).__mro__[:-1]
    known = [kind for kind in classes if is_listed(kind, table.TRAINERS)]
    own = [name for kind in classes if kind not in known for name, x in vars(kind).items() if callable(x)]
    own += [name for name, x in vars(trainer).items() if callable(x) and set_by_user(trainer, name) is not None]
    own += _patched(tuple((name, x) for kind in known for name, x in vars(kind).items() if inspect.isfunction(x)))
    replaced = (name for name in own if any(inspect.isfunction(vars(kind).get(name)) for kind in known))
    harmful = (name for name in replaced if not any(word in name for word in table.HARMLESS_METHODS))
    return [name for name in harmful if name not in table.HARMLESS_METHOD_NAMES]


@lru_cache(maxsize=4)
def _patched(methods: tuple[tuple[str, object], ...]) -> list[str]:
    """Names the methods that have been assigned to a known class itself."""
    return [name for name, method in methods if not is_known_function(method)]


def unknown_loss(trainer: Trainer) -> str:
    """Names a part of the loss, outside the models and the trainer's methods, that is not in the table."""
    if callable(trainer.compute_loss_func):  # Older TRL puts a string there, to turn Trainer's scaling off.
        return "compute_loss_func"
    if trainer.label_smoother is not None and not is_listed(trainer.label_smoother, table.LAYERS):
        return "the trainer's own label_smoother"
    unknown = (f"the loss {name_of(loss)}" for loss in losses_of(trainer) if not is_known_class(loss))
    return next(unknown, "") or _loss_of_older_trl(trainer)


def _loss_of_older_trl(trainer: Trainer) -> str:
    """Names a loss of TRL that reads padded places in this version, if only to log them, or that nobody has read."""
    names = {kind.__name__ for kind in type(trainer).__mro__ if _package_of(kind) == "trl"}
    reads_padding = "KTOTrainer" in names or getattr(trainer, "loss_type", None) == "luspo"
    with_liger = trainer.args.use_liger_kernel and (reads_padding or "DPOTrainer" in names)
    least = (1, 15) if with_liger else (1, 10) if reads_padding else (1, 0)
    return f"this loss in TRL before {least[0]}.{least[1]}" if names and upstream.trl_version() < least else ""


def losses_of(trainer: Trainer) -> list[nn.Module]:
    """Gives the modules of sentence-transformers' loss, with those that they wrap, but not the models."""
    losses = modules_in(getattr(trainer, "loss", None)) if is_sentence_trainer(trainer) else []
    for loss in losses:
        losses += [part for name, part in loss.named_children() if "loss" in name and part not in losses]
    return losses


def datasets_of(trainer: Trainer) -> dict[str, Any] | None:
    """The training sets, if there are several and a batch must come from one."""
    dataset: object = trainer.train_dataset
    return dict(dataset) if is_sentence_trainer(trainer) and isinstance(dataset, Mapping) else None


def other_models(trainer: Trainer) -> list[nn.Module]:
    """The transformers models that it holds beside the one that it trains: a reference, a teacher, a guide."""
    trained = set(trainer.model.modules())
    held = (module for value in vars(trainer).values() for module in modules_in(value))
    models = dict.fromkeys(model for module in held for model in _outermost_models(module))
    return [model for model in models if trained.isdisjoint(model.modules())]


def modules_in(attribute: object) -> list[nn.Module]:
    if isinstance(attribute, dict):
        attribute = list(attribute.values())
    values = attribute if isinstance(attribute, (list, tuple)) else [attribute]
    return [value for value in values if isinstance(value, nn.Module)]


def overridden_method(trainer: Trainer, *names: str, package: str = "transformers") -> str | None:
    """The first of these methods that is not the package's."""
    for name in names:
        definer = next((kind for kind in type(trainer).__mro__ if name in vars(kind)), None)
        if set_by_user(trainer, name) or (definer is not None and _package_of(definer) != package):
            return name
    return None


def _outermost_models(module: nn.Module) -> Iterator[nn.Module]:
    if is_pretrained(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost_models(child)


def _package_of(code: object) -> str:
    return str(getattr(code, "__module__", "")).partition(".")[0]
