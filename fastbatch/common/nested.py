"""Walking over batches and outputs, which are dicts, lists and tuples at any depth."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import is_dataclass
from typing import Any, TypeVar

import torch

Nested = TypeVar("Nested")


def tensors_in(value: object, name: str = "", skip: str | None = None) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor, with the name of the field that holds it."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_in(None if key == skip else item, str(key))
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from tensors_in(item, name)


def distinct_tensors(value: object) -> list[torch.Tensor]:
    return list({id(tensor): tensor for _, tensor in tensors_in(value)}.values())


def with_tensors(value: Nested, old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> Nested:
    """Makes a copy of the same kind that has the new tensors wherever this has the old ones."""
    replacing = dict(zip(map(id, old), new, strict=True))
    return mapped(value, lambda tensor: replacing.get(id(tensor), tensor))


def merged(
    values: Sequence[Any], merge: Callable[[str, list[Any]], object], leaf: type = torch.Tensor, name: str = ""
) -> Any:
    """A value like the first. `merge` makes each leaf from its field's name and the leaves at its place in all."""
    first = values[0]
    if isinstance(first, leaf):
        return merge(name, list(values))
    if isinstance(first, Mapping):
        fields = {key: merged([value[key] for value in values], merge, leaf, key) for key in first}
        if is_dataclass(first):  # transformers' outputs
            return type(first)(**fields)
        twin = copy.copy(first) if isinstance(first, MutableMapping) else {}
        for key, item in fields.items():
            twin[key] = item
        return twin
    if isinstance(first, (list, tuple)) and not all(isinstance(item, (str, int, float)) for item in first):
        items = [merged(parts, merge, leaf, name) for parts in zip(*values, strict=True)]
        # torch's own named tuples, which have `n_fields`, are made from a sequence.
        has_fields = hasattr(first, "__match_args__") and not hasattr(first, "n_fields")
        return type(first)(*items) if has_fields else type(first)(items)
    return first


def mapped_by_name(value: Nested, change: Callable[[str, torch.Tensor], torch.Tensor]) -> Nested:
    result: Nested = merged([value], lambda name, tensors: change(name, tensors[0]))
    return result


def mapped(value: Nested, change: Callable[[Any], object], leaf: type = torch.Tensor) -> Nested:
    """A copy of the same kind, whose leaves are changed."""
    result: Nested = merged([value], lambda _, leaves: change(leaves[0]), leaf)
    return result
