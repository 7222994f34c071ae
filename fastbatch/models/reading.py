"""Trying, before any step, whether what a model builds on its backbones reads their padded places."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fastbatch.models.call import Forward
from fastbatch.models.directions import Directions, directed
from fastbatch.models.kinds import backbones_of, has_other_ranks, rounding_of
from fastbatch.models.layout import Layout
from fastbatch.models.outputs import agree, mapped, tensors_in
from fastbatch.models.state import State
from fastbatch.models.traceless import memory_preserved, traceless

_NOISE = 10
# A pass may wait for the other ranks, so all must try at the same calls, whatever their own batches are.
_CALLS_TRIED_ON_RANKS = (1, 8, 64)


class ReadingTrial:
    """Runs the user's batch with zeros, then with noise, at the padded places. One result for each kind of call."""

    def __init__(self) -> None:
        # By backbone, and by whether a row is padded on the left, which a head that takes the first token reads.
        self._harmless: dict[tuple[State, bool], bool] = {}
        self._due, self._calls = True, 0

    def directions(self, model: nn.Module, run: Forward, arguments: Any) -> Directions:
        self._calls += 1
        if self._calls in _CALLS_TRIED_ON_RANKS if has_other_ranks() else self._due:
            self._try(model, run, arguments)
        return Directions(permits=(self._permits,))

    def _permits(self, backbone: State, layout: Layout) -> bool:
        """Padding of a kind that was not tried takes the stock path until the next trial."""
        harmless = self._harmless.get(_kind(backbone, layout))
        self._due |= harmless is None
        return bool(harmless)

    def _try(self, model: nn.Module, run: Forward, arguments: Any) -> None:
        device = next((tensor.device for _, tensor in tensors_in(arguments)), torch.device("cpu"))
        met: list[tuple[State, Layout]] = []
        outputs = []
        for noisy in (False, True):
            changes = Directions(changes=(partial(_filled, met, noisy),))
            # Both passes start from one random state, and so drop out alike.
            with traceless(model, device), memory_preserved(model), directed(changes):
                outputs.append(list(_numbers_in(run(_own_containers(arguments)))))
        outputs = [[_at_real_places(numbers, met) for numbers in output] for output in outputs]
        tolerance = max(1e-5, rounding_of(backbones_of(model)[0], device))
        harmless = 0 < len(outputs[0]) == len(outputs[1]) and all(map(partial(agree, tolerance=tolerance), *outputs))
        fault = (
            "reads its outputs at padded places, as a pooling, a softmax or an LSTM without the mask does. Mask them"
        )
        if not outputs[0]:
            fault = "returns no numbers that could show whether it reads padded places. Return tensors"
        for backbone, layout in met:
            self._harmless.setdefault(_kind(backbone, layout), harmless)
            if not harmless:
                keeps = "keeps its padding on the left" if _kind(backbone, layout)[1] else "keeps its padding"
                backbone.tell(f"{backbone.name} {keeps}, because {type(model).__name__} {fault} to unpad it.")
        self._due = False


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
        # Both signs, or a maximum over places might never take one; and unequal, or they would cancel in a sum.
        signs = 4 * (left_out.cumsum(1) % 2) - 1
        return values.where(~left_out, noise * signs.to(values))

    return mapped(output, with_noise) if noisy else output


def _numbers_in(output: Any) -> Iterator[torch.Tensor]:
    if is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in fields(output)}
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, (int, float, np.ndarray, np.number)) and np.asarray(output).dtype.kind in "biuf":
        yield torch.tensor(output)
    elif isinstance(output, (Mapping, tuple, list)):
        for value in output.values() if isinstance(output, Mapping) else output:
            yield from _numbers_in(value)


def _at_real_places(values: torch.Tensor, met: list[tuple[State, Layout]]) -> torch.Tensor:
    """Zeros where an output that has an entry for each place, whole or shifted by one, is expected to differ.

    An axis of features that happens to be as long loses some of them, and the others still show a difference.
    """
    for _, layout in met:
        real = ~layout.left_out.to(values.device)
        for mask in (real, real[:, 1:] & real[:, :-1]):
            rows, width = mask.shape
            if values.shape[:1] == (rows * width,) and width > 1:
                values = values.unflatten(0, mask.shape)
            if values.shape[:2] == (width, rows) and rows != width and values.ndim > 2:
                values = values.transpose(0, 1)
            for axis in range(1, values.ndim) if values.shape[:1] == (rows,) else ():
                if values.shape[axis] == width:
                    shape = rows, *[1] * (axis - 1), width, *[1] * (values.ndim - axis - 1)
                    values = values.where(mask.view(shape), values.new_zeros(()))
    return values


def _own_containers(arguments: Any) -> Any:
    """A `forward` may pop from a dict that it is given, or write to it."""
    if type(arguments) in (tuple, list):
        return type(arguments)(map(_own_containers, arguments))
    if isinstance(arguments, dict) and type(arguments) is dict:
        return {name: _own_containers(value) for name, value in arguments.items()}
    return copy.copy(arguments) if isinstance(arguments, Mapping) else arguments
