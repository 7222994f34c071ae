"""A cheap stand-in for a model's gradient, by which two losses can be compared."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType

import torch
from torch import nn

from fastbatch.common.nested import mapped_by_name
from fastbatch.common.overriding import overridden
from fastbatch.models.known.kinds import backbones_of
from fastbatch.models.known.upstream import Forward
from fastbatch.models.patching.view import rebound

# Of a model without a backbone, the last few weights of up to this size are used.
_LAST_WEIGHTS, _LARGEST_WEIGHT = 4, 1 << 22


class GradientProbe:
    """Made-up weights on the backbones' outputs. Their gradient stands for the model's, at the cost of a head's.

    The loss alone would not do: a fresh model has about the same on every row.
    """

    def __init__(self, model: nn.Module) -> None:
        self._backbones = backbones_of(model)
        small = [weight for weight in model.parameters() if weight.requires_grad and weight.numel() <= _LARGEST_WEIGHT]
        self._weights: dict[object, torch.Tensor] = {} if self._backbones else dict(enumerate(small[-_LAST_WEIGHTS:]))

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for backbone in self._backbones:
                frozen = MethodType(partial(self._frozen, backbone, backbone.forward), backbone)
                stack.enter_context(overridden(backbone, forward=frozen))
            yield

    def _frozen(
        self, backbone: nn.Module, forward: Forward, called: nn.Module, /, *args: object, **kwargs: object
    ) -> object:
        def scaled(name: str, values: torch.Tensor) -> torch.Tensor:
            if not values.is_floating_point() or "attentions" in name or not torch.is_grad_enabled():
                return values
            # Not ones: a model that still equals its reference has the same loss on every row.
            size = values.shape[-1]
            scales = torch.linspace(0.9, 1.1, size, device=values.device, requires_grad=True)
            return values * self._weights.setdefault((backbone, name, size), scales).to(values.dtype)

        with torch.no_grad():
            output = rebound(forward, backbone, called)(*args, **kwargs)
        return mapped_by_name(output, scaled)

    def gradients(self, loss: torch.Tensor) -> dict[object, torch.Tensor]:
        gradients = torch.autograd.grad(loss, list(self._weights.values()), allow_unused=True)
        return {key: gradient for key, gradient in zip(self._weights, gradients, strict=True) if gradient is not None}
