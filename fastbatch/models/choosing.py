"""Choosing the fastest method of unpadding that passes the check."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import nn
from transformers import PreTrainedModel

from fastbatch._core.layout import KEEP_FIRST, KEEP_LEFT, KEEP_NONE
from fastbatch.models import upstream, varlen
from fastbatch.models.call import Call, Forward
from fastbatch.models.check import FIRST_LAYER, Check, Way
from fastbatch.models.kinds import has_pooler, is_sharded, parameters_of
from fastbatch.models.layout import Margin, on_host
from fastbatch.models.masks import Unsupported
from fastbatch.models.methods import POSITIONS, Flat, Groups, Method
from fastbatch.models.outputs import CacheForm, cache_form, tensors_in
from fastbatch.models.probe import first_layer_inputs, probe_like
from fastbatch.models.traceless import traceless


class StockFails(Unsupported):
    """The model cannot run where it is now, or not on made-up rows."""


@dataclass(frozen=True)
class Verdict:
    method: Method | None
    # Why there is none.
    reason: str = ""
    cache: CacheForm | None = None


def choose(backbone: PreTrainedModel, stock: Forward, call: Call, wanted: str, as_tuple: bool) -> Verdict:
    """`wanted` is a method's name or "auto"."""
    if obstacle := _obstacle(backbone):
        return Verdict(None, obstacle)
    with traceless(backbone, call.inputs.device, backbone.modules()), torch.inference_mode(False), torch.no_grad():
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


class _Trial:
    def __init__(self, backbone: PreTrainedModel, stock: Forward, call: Call, as_tuple: bool) -> None:
        self._backbone, self._stock, self._call, self._parameters = backbone, stock, call, parameters_of(backbone)
        # A pooler reads column 0, also where that is padding.
        self._lead = KEEP_FIRST if has_pooler(backbone) else KEEP_NONE
        try:
            self._mixed = Check(backbone, probe := probe_like(backbone, call), self._stock_way)
            self._has_gaps = as_tuple and len(stock(**probe.arguments() | {"return_dict": False})) != self._fields
        except Exception as error:
            raise StockFails(f"it could not be checked: on made-up rows {_described(error)}") from error

    def _stock_way(self, call: Call) -> list[tuple[str, torch.Tensor]]:
        with first_layer_inputs(self._backbone) as found:
            output = self._stock(**call.arguments())
        self.cache, self._fields = cache_form(output), len(output)
        first = [x for x in found[:1] if isinstance(x, torch.Tensor) and x.ndim == 3 and x.shape[:2] == call.mask.shape]
        self._shows_first_layer = bool(first)
        return [*tensors_in(output, skip=self.cache and self.cache.field), *tensors_in(first, FIRST_LAYER)]

    def _position_rules(self) -> list[str | None]:
        if "position_ids" in self._call.tokens or "position_ids" not in self._parameters:
            return [None]
        positions = getattr(getattr(self._backbone, "embeddings", None), "position_embeddings", None)
        rules: list[str | None] = list(POSITIONS)
        return rules if getattr(positions, "padding_idx", None) is None else rules[::-1]  # The likeliest first.

    def flat_candidates(self) -> Iterator[Method]:
        backbone, device = self._backbone, self._call.inputs.device
        if not any(map(upstream.looks_up_attention, backbone.modules())):
            raise Unsupported("it has no attention that can be replaced")
        if "position_ids" not in self._parameters or self._call.context:
            raise Unsupported("it attends to an encoder" if self._call.context else "it takes no position_ids")
        has_kernel = device.type in varlen.DEVICES or "flash" in upstream.attention_name(backbone.config)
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
        """On the left, right after a row (as MobileBERT's trigrams do), and further right."""
        real = self._mixed.real
        left = real.cumsum(1) == 0
        following = real.roll(1, 1) & ~real & ~left
        try:
            return self._mixed.depends(self._stock_way, real, [left, following, ~(real | left | following)])
        except Exception as error:
            raise Unsupported(f"it could not be checked: {_described(error)}") from error

    def fault_of(self, method: Method) -> str:
        """Why the method is wrong for this model, or nothing."""
        try:
            fault = self._fault(self._mixed, partial(self._run, method))
            if not fault and isinstance(method, Flat) and method.use_kernel and method.margin.lead != KEEP_NONE:
                # No kernel serves a line that keeps a padded place.
                probe = probe_like(self._backbone, self._call, both_sides=False)
                fault = self._fault(Check(self._backbone, probe, self._stock_way), partial(self._run, method))
        except Unsupported:
            raise
        except Exception as error:
            return _described(error)
        return fault

    def _fault(self, check: Check, way: Way) -> str:
        if difference := check.difference(way):
            return f"{difference} without the padding"
        return "it returns a tuple with gaps; pass return_dict=True" if self._has_gaps else check.leak(way)

    def _run(self, method: Method, call: Call) -> list[tuple[str, torch.Tensor]]:
        mask, *context_mask = on_host(*call.masks)
        # The short row that is padded on the right must be trimmed, also where the others keep their width.
        layout = method.layout(mask, call.inputs.device, worthwhile_share=1 / 8)
        job = method.job(self._backbone, call.without_cache(self.cache), layout, *context_mask)
        outputs, first = [], []
        with job.setting:
            for arguments in job.passes:
                with first_layer_inputs(self._backbone) as found:
                    outputs.append(self._stock(**arguments))
                first += found[:1]
        first = [method.restored(layout, "", first)] if self._shows_first_layer else []
        return [*tensors_in(job.finish(outputs)), *tensors_in(first, FIRST_LAYER)]
