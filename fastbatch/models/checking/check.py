"""The one check, on the user's own model, of any way to run rows together: flat, in groups, or packed."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from fastbatch.models.checking.probe import WithoutZeroWeights, disturbed
from fastbatch.models.known.call import Call
from fastbatch.models.known.kinds import rounding_of
from fastbatch.models.patching.scratch import own_graph

# Runs padded rows, and gives their named outputs in padded shapes. The first has an entry for each token.
Run = Callable[[Call], list[tuple[str, torch.Tensor]]]
# What reaches the first layer has gathered next to no rounding, so that an error in it shows in any dtype.
FIRST_LAYER = "the first layer's input"
_LEAST_TOLERANCE = 2e-4
# Roundings that a row's outputs may differ by, on average. Leaks are found exactly, not by this.
_ROUNDINGS = 16


class Check:
    """Holds runs of a scratch model against `reference`, on the made-up rows of `probe`. "" means nothing is wrong."""

    def __init__(self, model: nn.Module, probe: Call, reference: Run) -> None:
        self._model, self._probe, self.real, device = model, probe, probe.mask.ne(0), probe.inputs.device
        # Also inside the model, as accelerate turns autocast on only within `forward`.
        roundings = [rounding_of(model, device)]
        inner = next((part for part in model.modules() if list(part.parameters(recurse=False))), model)
        with inner.register_forward_pre_hook(lambda *_: roundings.append(rounding_of(model, device))):
            self._expected = reference(probe)
        self._rounding = max(roundings)

    def difference(self, run: Run) -> str:
        output = run(self._probe)
        if [(name, x.shape, x.dtype) for name, x in output] != [(name, x.shape, x.dtype) for name, x in self._expected]:
            return "its outputs have other shapes"
        for (name, a), (_, b) in zip(output, self._expected, strict=True):
            error = _error_by_row(a, b, self.real.to(b.device))
            if not error <= max(_LEAST_TOLERANCE, self._rounding * (1 if name == FIRST_LAYER else _ROUNDINGS)):
                return f"its outputs at real tokens change by {error:.2%}"
        return ""

    def leak(self, run: Run, by_mask: bool = False, poisoned: torch.Tensor | None = None) -> str:
        """NaN gets through any weight and needs no backward pass. But it also gets through a mask over pairs."""
        real = self.real
        if poisoned is None:
            poisoned = real & (torch.arange(len(real), device=real.device) % 2 == 0)[:, None]
        if by_mask:
            (leaks,) = self.depends(run, real & ~poisoned, [poisoned])
        else:
            with disturbed(self._model, self._probe, (poisoned, torch.tensor(torch.nan))) as call:
                spoiled = run(call)[0][1].isnan().flatten(2).any(2).to(real.device)
            if not spoiled[poisoned].any():
                return "it could not be checked: its outputs do not depend on its token embeddings"
            leaks = bool(spoiled[real & ~poisoned].any())
        return "a row's outputs depend on the rows beside it" if leaks else ""

    def depends(self, run: Run, watched: torch.Tensor, places: Sequence[torch.Tensor]) -> list[bool]:
        """Whether the watched outputs depend on each set of places. However weakly, the gradient is then not zero."""
        with own_graph():
            amounts = torch.zeros(len(places), device=self.real.device, requires_grad=True)
            with (
                disturbed(self._model, self._probe, *zip(places, amounts, strict=True)) as call,
                WithoutZeroWeights(self._model),
            ):
                outputs = run(call)[0][1]
            outputs = outputs[watched.to(outputs.device)]
            pull = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0)).to(outputs)
            return [slope != 0 for slope in torch.autograd.grad(outputs, amounts, pull)[0].tolist()]


def _error_by_row(actual: torch.Tensor, expected: torch.Tensor, real: torch.Tensor) -> float:
    """The highest of the rows' mean relative errors. One token of a mixture may round to another expert."""
    if len(expected) == real.numel():
        actual, expected = actual.unflatten(0, real.shape), expected.unflatten(0, real.shape)
    if expected.ndim < 3:
        actual, expected, real = actual[:, None], expected[:, None], real.any(1, keepdim=True)
    actual, expected = actual.flatten(2).float(), expected.flatten(2).float()
    errors = (actual - expected).norm(dim=2) / expected.norm(dim=2).clamp(min=1e-30)
    return float((errors.where(real, 0).sum(1) / real.sum(1)).max())
