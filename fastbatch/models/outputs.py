"""Walking over what a model returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch


def tensors_in(output: Any, name: str = "", skip: str | None = None) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor, with the name of the field that holds it."""
    if isinstance(output, torch.Tensor):
        yield name, output
    elif isinstance(output, Mapping):
        for key, value in output.items():
            yield from tensors_in(None if key == skip else value, str(key))
    elif isinstance(output, (tuple, list)):
        for value in output:
            yield from tensors_in(value, name)


def merged(outputs: Sequence[Any], merge: Callable[[str, list[torch.Tensor]], torch.Tensor], name: str = "") -> Any:
    """An output like the first, with each tensor made from those that stand at its place in all of them."""
    first = outputs[0]
    if isinstance(first, torch.Tensor):
        return merge(name, list(outputs))
    if isinstance(first, Mapping):
        return with_fields(first, **{key: merged([out[key] for out in outputs], merge, key) for key in first})
    if isinstance(first, (tuple, list)):
        return type(first)(merged(parts, merge, name) for parts in zip(*outputs, strict=True))
    return first


def mapped(output: Any, change: Callable[[str, torch.Tensor], torch.Tensor]) -> Any:
    return merged([output], lambda name, tensors: change(name, tensors[0]))


def with_fields(output: Any, **fields: Any) -> Any:
    """A `ModelOutput` made anew, which keeps its fields in their order and leaves out those that are None."""
    return type(output)(**{**output, **fields})


def agree(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """Whether they have one shape, and differ by at most this share of the expected one's norm."""
    if found.shape != expected.shape:
        return False
    found, expected = found.detach().float(), expected.detach().float()
    differences = torch.where(found == expected, 0, found - expected)  # Equal infinities have no difference.
    return bool(differences.norm() <= tolerance * expected.nan_to_num(0, 0, 0).norm())
