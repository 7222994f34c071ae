"""Trying, before any step, whether what a model builds on its backbones reads their padded places."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from fastbatch.models.directions import Directions, directed
from fastbatch.models.kinds import backbones_of, is_sharded, rounding_of
from fastbatch.models.layout import Layout
from fastbatch.models.outputs import agree, mapped, tensors_in
from fastbatch.models.state import State
from fastbatch.models.traceless import traceless

_NOISE = 10


class ReadingTrial:
    """Runs the user's batch with zeros, then with noise, at the padded places. One result for each kind of call."""

    def __init__(self) -> None:
        # By backbone, and by whether a row is padded on the left, which a head that takes the first token reads.
        self._harmless: dict[tuple[State, bool], bool] = {}
        self._due, self._final = True, False

    def directions(self, model: nn.Module, run: Callable[..., Any], arguments: Any) -> Directions:
        if self._due:
            self._try(model, run, arguments)
        return Directions(permits=(self._permits,))

    def _permits(self, backbone: State, layout: Layout) -> bool:
        """Padding of a kind that was not tried takes the stock path, and is tried at the next call."""
        harmless = self._harmless.get(_kind(backbone, layout))
        self._due |= harmless is None and not self._final
        return self._final if harmless is None else harmless

    def _try(self, model: nn.Module, run: Callable[..., Any], arguments: Any) -> None:
        device = next((tensor.device for _, tensor in tensors_in(arguments)), torch.device("cpu"))
        met: list[tuple[State, Layout]] = []
        outputs = []
        for noisy in (False, True):
            # Both passes start from one random state, and so drop out alike.
            with traceless(model, device), directed(Directions(changes=(partial(_filled, met, noisy),))):
                output = run(_own_containers(arguments))
            outputs.append([tensor for _, tensor in tensors_in(output) if not _is_by_place(tensor, met)])
        tolerance = max(1e-5, rounding_of(backbones_of(model)[0], device))
        harmless = len(outputs[0]) == len(outputs[1]) and all(map(partial(agree, tolerance=tolerance), *outputs))
        for backbone, layout in met:
            self._harmless.setdefault(_kind(backbone, layout), harmless)
            if not harmless:
                side = " on the left" if _kind(backbone, layout)[1] else ""
                backbone.tell(
                    f"{backbone.name} keeps its padding{side}, because {type(model).__name__} reads its outputs at "
                    "padded places, as a pooling or a softmax without the mask does. Mask them to unpad it."
                )
        # Ranks that share weights can only try together, which the first call alone is sure to be.
        self._due, self._final = False, is_sharded(model)


def _kind(backbone: State, layout: Layout) -> tuple[State, bool]:
    return backbone, not layout.mask[:, 0].all()


def _filled(met: list[tuple[State, Layout]], noisy: bool, backbone: State, output: Any, layout: Layout | None) -> Any:
    if layout is None:
        return output
    met.append((backbone, layout))

    def with_noise(_: str, values: torch.Tensor) -> torch.Tensor:
        if values.ndim < 3:
            return values
        noise = torch.randn(values.shape[2:], generator=torch.Generator().manual_seed(0)).to(values) * _NOISE
        left_out = layout.left_out.to(values.device).view(*values.shape[:2], *[1] * (values.ndim - 2))
        # Both signs, or a maximum over places might never take one.
        signs = 1 - 2 * (left_out.cumsum(1) % 2)
        return values.where(~left_out, noise * signs.to(values))

    return mapped(output, with_noise) if noisy else output


def _is_by_place(tensor: torch.Tensor, met: list[tuple[State, Layout]]) -> bool:
    """Such an output, whole or shifted by a token, is expected to differ at the padded places."""
    for _, layout in met:
        sizes = (layout.width, layout.width - 1, layout.rows * layout.width, layout.rows * (layout.width - 1))
        if any(size in sizes for size in tensor.shape[: max(tensor.ndim - 1, 2)]):
            return True
    return False


def _own_containers(arguments: Any) -> Any:
    """A `forward` may pop from a dict that it is given, or write to it."""
    if type(arguments) in (tuple, list):
        return type(arguments)(map(_own_containers, arguments))
    if isinstance(arguments, dict) and type(arguments) is dict:
        return {name: _own_containers(value) for name, value in arguments.items()}
    return copy.copy(arguments) if isinstance(arguments, Mapping) else arguments
