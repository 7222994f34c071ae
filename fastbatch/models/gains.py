"""A cheap stand-in for a model's gradient, by which two losses can be compared."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from fastbatch._core.overriding import overridden
from fastbatch.models.backbone import BackbonePatch
from fastbatch.models.directions import Directions, directed
from fastbatch.models.kinds import backbones_of
from fastbatch.models.layout import Layout
from fastbatch.models.outputs import mapped
from fastbatch.models.patch import patches_in
from fastbatch.models.state import State

# Of a model without a backbone, the last few weights of up to this size are used.
_LAST_WEIGHTS, _LARGEST_WEIGHT = 4, 1 << 22


class Gains:
    """Made-up weights on the backbones' outputs. Their gradient stands for the model's, at the cost of a head's.

    The loss alone would not do: a fresh model has about the same on every row.
    """

    def __init__(self, model: nn.Module) -> None:
        backbones, patched = backbones_of(model), [patch.module for patch in patches_in(model, BackbonePatch)]
        self._stock = {own: State(type(own).__name__, "off") for own in backbones if own not in patched}
        own = [weight for weight in model.parameters() if weight.requires_grad and weight.numel() <= _LARGEST_WEIGHT]
        self._weights: dict[object, torch.Tensor] = {} if backbones else dict(enumerate(own[-_LAST_WEIGHTS:]))
        self._at_padding: dict[State, torch.Tensor] = {}
        self._read: list[State] = []

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(directed(Directions(changes=(self._scaled,), frozen=True)))
            for backbone, state in self._stock.items():
                stack.enter_context(overridden(backbone, forward=partial(self._frozen, backbone.forward, state)))
            yield

    def _frozen(self, forward: Callable[..., object], state: State, /, *args: object, **kwargs: object) -> object:
        with torch.no_grad():
            output = forward(*args, **kwargs)
        return self._scaled(state, output, None)

    def _scaled(self, backbone: State, output: object, layout: Layout | None) -> object:
        def scaled(name: str, values: torch.Tensor) -> torch.Tensor:
            if not values.is_floating_point() or "attentions" in name:
                return values
            if torch.is_grad_enabled():
                # Not ones: a model that still equals its reference has the same loss on every row.
                size = values.shape[-1]
                gains = torch.linspace(0.9, 1.1, size, device=values.device, requires_grad=True)
                values = values * self._weights.setdefault((backbone, name, size), gains).to(values.dtype)
            if layout is None or values.ndim != 3:
                return values
            # Not zeros, where a square that reads them has no slope.
            one = self._at_padding.setdefault(backbone, torch.ones((), device=values.device, requires_grad=True))
            direction = torch.randn(values.shape[1:], generator=torch.Generator().manual_seed(0)).to(values)
            return values.where(~layout.left_out.to(values.device)[..., None], one * direction)

        return mapped(output, scaled)

    def slopes(self, loss: torch.Tensor) -> dict[object, torch.Tensor]:
        weights: dict[object, torch.Tensor] = dict([*self._weights.items(), *self._at_padding.items()])
        found = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
        slopes: dict[object, torch.Tensor] = {k: s for k, s in zip(weights, found, strict=True) if s is not None}
        self._read += [backbone for backbone in self._at_padding if slopes.pop(backbone, 0) != 0]
        return slopes

    def give_up_where_padding_is_read(self) -> None:
        for backbone in self._read:
            backbone.given_up = "the loss reads its outputs at padded places"
            backbone.tell(f"{backbone.name} keeps its padding, because {backbone.given_up}. Mask them to unpad it.")
