"""Finding, on the user's own model, the fastest method that gives its stock outputs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import nn

from fastbatch._core.layout import KEEP_FIRST, KEEP_LEFT, KEEP_NONE
from fastbatch.models import upstream, varlen
from fastbatch.models.cache import CacheForm, cache_form
from fastbatch.models.call import Call
from fastbatch.models.kinds import has_pooler, is_sharded, parameters_of, rounding_of
from fastbatch.models.layout import Margin, on_host
from fastbatch.models.masks import Unsupported
from fastbatch.models.methods import POSITIONS, Flat, Groups, Method
from fastbatch.models.outputs import tensors_in
from fastbatch.models.probe import awakened, disturbed, first_layer_inputs, probe_like
from fastbatch.models.traceless import own_graph, traceless

_LEAST_TOLERANCE = 2e-4
# Roundings that a row's outputs may differ by, on average. Leaks are found exactly, not by this.
_ROUNDINGS = 16


class StockFails(Unsupported):
    """The model cannot run where it is now, or not on made-up rows."""


@dataclass(frozen=True)
class Verdict:
    method: Method | None
    # Why there is none.
    reason: str = ""
    cache: CacheForm | None = None


def check(backbone: Any, stock: Callable[..., Any], call: Call, wanted: str, as_tuple: bool) -> Verdict:
    """`wanted` is a method's name or "auto"."""
    if obstacle := _obstacle(backbone):
        return Verdict(None, obstacle)
    with (
        traceless(backbone, call.inputs.device, in_eval=backbone.modules()),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        trial = _Trial(backbone, stock, call, as_tuple)
        candidates = {"flat": trial.flat_candidates, "groups": trial.groups_candidates}
        for name in candidates if wanted == "auto" else [wanted]:
            faults = []
            try:
                for method in candidates[name]():
                    if not (fault := trial.fault_of(method)):
                        return Verdict(method, cache=trial.cache)
                    faults.append(fault)
            except Unsupported as error:
                faults.append(str(error))
    return Verdict(None, faults[0])  # That of the likeliest candidate.


def _obstacle(backbone: nn.Module) -> str:
    """What ties a row to its batch only in training, or only in rows longer than a check can afford."""
    for part in backbone.modules():
        if isinstance(part, (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)):
            return "its batch normalization reads the padding"
        if getattr(part, "expert_capacity", None):
            return "its experts drop tokens by a capacity, which padding counts against"
        if getattr(part, "attention_type", None) == "block_sparse" or hasattr(part, "num_hashes"):
            return "its sparse attention depends on the width of the batch"
    return ""


def _described(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    return str(error) if isinstance(error, Unsupported) else f"it raises {type(error).__name__}: {error!s:.200}"


@dataclass(frozen=True)
class _Case:
    call: Call
    output: Any
    first_inputs: list[torch.Tensor]


class _Trial:
    def __init__(self, backbone: Any, stock: Callable[..., Any], call: Call, as_tuple: bool) -> None:
        self._backbone, self._stock, self._call, self._as_tuple = backbone, stock, call, as_tuple
        self._parameters = parameters_of(backbone)
        self._rounding = rounding_of(backbone, call.inputs.device)
        # A pooler reads column 0, also where that is padding.
        self._lead = KEEP_FIRST if has_pooler(backbone) else KEEP_NONE
        try:
            self._mixed = self._case(both_sides=True)
            self.cache = cache_form(self._mixed.output)
            if as_tuple:
                self._stock_tuple = stock(**self._mixed.call.arguments() | {"return_dict": False})
        except Exception as error:
            raise StockFails(f"it could not be checked: on made-up rows {_described(error)}") from error

    def _case(self, both_sides: bool) -> _Case:
        probe = probe_like(self._backbone, self._call, both_sides)
        with first_layer_inputs(self._backbone) as first_inputs:
            return _Case(probe, self._stock(**probe.arguments()), first_inputs)

    def _position_rules(self) -> list[str | None]:
        if "position_ids" in self._call.tokens or "position_ids" not in self._parameters:
            return [None]
        positions = getattr(getattr(self._backbone, "embeddings", None), "position_embeddings", None)
        rules: list[str | None] = list(POSITIONS)
        return rules if getattr(positions, "padding_idx", None) is None else rules[::-1]  # The likeliest first.

    def flat_candidates(self) -> Iterator[Method]:
        backbone = self._backbone
        if not any(map(upstream.looks_up_attention, backbone.modules())):
            raise Unsupported("it has no attention that can be replaced")
        if "position_ids" not in self._parameters or self._call.context:
            raise Unsupported("it attends to an encoder" if self._call.context else "it takes no position_ids")
        has_kernel = (
            "flash" in upstream.attention_name(backbone.config) or self._call.inputs.device.type in varlen.DEVICES
        )
        for use_kernel, positions in product([True, False] if has_kernel else [False], self._position_rules()):
            yield Flat(positions, Margin(self._lead), use_kernel, upstream.configs_of(backbone))

    def groups_candidates(self) -> Iterator[Method]:
        if is_sharded(self._backbone):
            raise Unsupported('it cannot run flat, and ranks that share its weights would wait for ever under "groups"')
        reads_left, reads_next, reads_right = self._reads_padding()
        if reads_right:
            raise Unsupported("its outputs at real tokens depend on the padding")
        embeds = [True, False] if "input_ids" in self._call.tokens and "inputs_embeds" in self._parameters else [False]
        for positions, once in [] if reads_left else product(self._position_rules(), embeds):
            yield Groups(positions, Margin(self._lead, reads_next), once)
        yield from (Groups(None, Margin(KEEP_LEFT, reads_next), once) for once in embeds)

    def _reads_padding(self) -> list[bool]:
        """On the left, right after a row (as MobileBERT's trigrams do), and further right.

        However weakly it does, the gradient is not exactly zero.
        """
        probe = self._mixed.call
        real = probe.mask.ne(0)
        left = real.cumsum(1) == 0
        following = real.roll(1, 1) & ~real & ~left
        kinds = left, following, ~(real | left | following)
        try:
            with own_graph(), awakened(self._backbone):
                amounts = torch.zeros(len(kinds), device=probe.inputs.device, requires_grad=True)
                with disturbed(self._backbone, probe, *zip(kinds, amounts, strict=True)) as call:
                    hidden = self._stock(**call.arguments())[0]
                hidden = hidden[real.to(hidden.device)]
                pull = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden)
                return [slope != 0 for slope in torch.autograd.grad(hidden, amounts, pull)[0].tolist()]
        except Exception as error:
            raise Unsupported(f"it could not be checked: {_described(error)}") from error

    def fault_of(self, method: Method) -> str:
        """Why the method is wrong for this model, or nothing."""
        try:
            fault = self._difference(method, self._mixed) or self._leak(method, self._mixed.call)
            if not fault and isinstance(method, Flat) and method.use_kernel and method.margin.lead != KEEP_NONE:
                case = self._case(both_sides=False)  # No kernel serves a line that keeps a padded place.
                fault = self._difference(method, case) or self._leak(method, case.call)
        except Unsupported:
            raise
        except Exception as error:
            return _described(error)
        return fault

    def _run(self, method: Method, call: Call) -> tuple[Any, list[torch.Tensor]]:
        masks = on_host(*call.masks)
        # The short row that is padded on the right must be trimmed, also where the others keep their width.
        layout = method.layout(masks[0], call.inputs.device, worthwhile_share=1 / 8)
        job = method.job(self._backbone, call.without_cache(self.cache), layout, masks[1] if masks[1:] else None)
        outputs, first_inputs = [], []
        with job.setting:
            for arguments in job.passes:
                with first_layer_inputs(self._backbone) as found:
                    outputs.append(self._stock(**arguments))
                first_inputs += found[:1]
        expected = self._mixed.first_inputs[:1]
        by_token = any(isinstance(x, torch.Tensor) and x.ndim == 3 and x.shape[:2] == call.mask.shape for x in expected)
        return job.finish(outputs), [method.restored(layout, "", first_inputs)] if by_token else []

    def _difference(self, method: Method, case: _Case) -> str:
        output, first_inputs = self._run(method, case.call)
        found, expected = list(tensors_in(output)), list(tensors_in(case.output, skip=self.cache and self.cache.field))
        if [(name, x.shape, x.dtype) for name, x in found] != [(name, x.shape, x.dtype) for name, x in expected]:
            return "its outputs have other shapes without the padding"
        if self._as_tuple and len(self._stock_tuple) != len(case.output):
            return "it returns a tuple with gaps; pass return_dict=True"
        pairs = [(a, b, _ROUNDINGS) for (_, a), (_, b) in zip(found, expected, strict=True)]
        pairs += [(a, b, 1) for a, b in zip(first_inputs, case.first_inputs, strict=False)]
        for a, b, roundings in pairs:
            error = _error_by_row(a, b, case.call.mask.ne(0).to(b.device))
            if not error <= max(_LEAST_TOLERANCE, roundings * self._rounding):
                return f"its outputs at real tokens change by {error:.2%} without the padding"
        return ""

    def _leak(self, method: Method, probe: Call) -> str:
        """NaN gets through any weight, also one that is zero until training begins, and needs no backward pass."""
        real = probe.mask.ne(0)
        poisoned = real & (torch.arange(len(real), device=real.device) % 2 == 0)[:, None]
        with disturbed(self._backbone, probe, (poisoned, torch.tensor(torch.nan))) as call:
            spoiled = self._run(method, call)[0][0].isnan().flatten(2).any(2).to(real.device)
        if not spoiled[poisoned].any():
            return "it could not be checked: its outputs do not depend on its token embeddings"
        return "a row's outputs depend on the rows beside it" if spoiled[real & ~poisoned].any() else ""


def _error_by_row(found: torch.Tensor, expected: torch.Tensor, real: torch.Tensor) -> float:
    """The highest of the rows' mean relative errors. One token of a mixture may round to another expert."""
    if len(expected) == real.numel():
        found, expected = found.unflatten(0, real.shape), expected.unflatten(0, real.shape)
    if expected.ndim < 3:
        found, expected, real = found[:, None], expected[:, None], real.any(1, keepdim=True)
    found, expected = found.flatten(2).float(), expected.flatten(2).float()
    errors = (found - expected).norm(dim=2) / expected.norm(dim=2).clamp(min=1e-30)
    return float((errors.where(real, 0).sum(1) / real.sum(1)).max())
