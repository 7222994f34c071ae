"""Which method of unpadding is right for a backbone: the fastest that passes the check."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn

from fastbatch._core.layout import KEEP_FIRST, KEEP_LEFT, KEEP_NONE
from fastbatch.common.nested import tensors_in
from fastbatch.models.attention import varlen
from fastbatch.models.attention.attend import NOT_CAUSAL
from fastbatch.models.attention.cudnn import without_cudnn
from fastbatch.models.attention.mixers import mixers_of
from fastbatch.models.checking.check import FIRST_LAYER, Check, Run, first_layer_inputs, probe_like, probe_tree
from fastbatch.models.known import kinds, upstream
from fastbatch.models.known.call import Call, Forward, Unsupported, cache_field
from fastbatch.models.known.code import unknown_attention
from fastbatch.models.known.kinds import dtype_of_products, has_attention_dropout, has_pooler, is_sharded, parameters_of
from fastbatch.models.layout.line import Margin, Tree, select, to_host
from fastbatch.models.layout.prices import prices_of
from fastbatch.models.patching.scratch import scratch
from fastbatch.models.running.flat import Flat
from fastbatch.models.running.groups import Grouped
from fastbatch.models.running.method import POSITIONS, Method, Setting
from fastbatch.models.running.runner import Job, Runner


@dataclass(frozen=True)
class Support:
    """What the check found for one kind of call."""

    method: Method | None
    # Why there is none.
    reason: str = ""
    # Whether the stock model ran on made-up rows at all.
    was_checked: bool = True
    # The field in which the stock model returns a cache.
    cache: str | None = None
    # Why rows cannot share their prefixes, if they cannot.
    unshared: str = NOT_CAUSAL


def find_support(backbone: nn.Module, stock: Forward, call: Call, wanted: str, noisy: bool) -> Support:
    """Checks the method that is `wanted`, or under "auto" each in turn. A `noisy` model has NEFTune's hook."""
    if obstacle := _obstacle(backbone):
        return Support(None, obstacle)
    if call.ready_masks and (attention := upstream.attention_name(backbone.config)) not in ("sdpa", "eager"):
        return Support(None, f"it is given ready-made masks for {attention}")
    with scratch(backbone, call.inputs.device) as model, without_cudnn():
        try:
            search = _Search(model, stock, call, noisy and "input_ids" in call.tokens)
        except Exception as error:
            return Support(None, f"it could not be checked: on made-up rows {_described(error)}", was_checked=False)
        candidates = {"flat": search.flat_candidates, "groups": search.groups_candidates}
        for name in candidates if wanted == "auto" else [wanted]:
            faults = []
            try:
                for method in candidates[name]():
                    if not (fault := search.fault_of(method)):
                        return Support(method, cache=search.cache, unshared=search.why_unshared(method))
                    faults.append(fault)
            except Unsupported as error:
                faults.append(str(error))
    return Support(None, faults[0])  # That of the likeliest candidate.


def _obstacle(backbone: nn.Module) -> str:
    """Names what a check would miss, as it shows only in training, with a decoder's inputs, or in very long rows."""
    if "decoder_input_ids" in parameters_of(backbone):
        return "its encoder and decoder cannot be told apart"
    for part in backbone.modules():
        if isinstance(part, (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)):
            return "its batch normalization reads the padding"
        if getattr(part, "expert_capacity", None):
            return "its experts drop tokens by a capacity, which padding counts against"
        # BigBird swaps its layers at the first narrow batch, but its config stays.
        is_sparse = vars(backbone.config).get("attention_type") == "block_sparse" and hasattr(part, "block_size")
        if is_sparse or getattr(part, "attention_type", None) == "block_sparse" or hasattr(part, "num_hashes"):
            return "its sparse attention depends on the width of the batch"
    return ""


def _counts_columns(backbone: nn.Module) -> bool:
    """Whether it scales a query by its column, as Llama 4 does, but only past a column that no check reaches."""
    return any(getattr(part, "attn_temperature_tuning", False) for part in backbone.modules())


def _described(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    return str(error) if isinstance(error, Unsupported) else f"it raises {type(error).__name__}: {error!s:.200}"


class _Search:
    def __init__(self, backbone: Any, stock: Forward, call: Call, embeds_padded: bool) -> None:
        self._backbone, self._stock, self._call, self._embeds_padded = backbone, stock, call, embeds_padded
        self._parameters, self._prices = parameters_of(backbone), prices_of(backbone, call.inputs.device)
        # A pooler reads column 0, also where that is padding.
        self._lead = KEEP_FIRST if has_pooler(backbone) else KEEP_NONE
        self.probe = probe = probe_like(backbone, call)
        self._check = Check(backbone, probe, self._run_stock)
        as_stock_tuple = stock(backbone, **probe.arguments() | {"return_dict": False}) if call.wants_tuple else None
        self._tuple_differs = as_stock_tuple is not None and len(as_stock_tuple) != self._fields

    def _run_stock(self, call: Call) -> list[tuple[str, torch.Tensor]]:
        with first_layer_inputs(self._backbone) as inputs:
            output = self._stock(self._backbone, **call.arguments())
        self.cache, self._fields = cache_field(output), len(output)
        first = [x for x in inputs[:1] if torch.is_tensor(x) and x.ndim == 3 and x.shape[:2] == call.mask.shape]
        self._shows_first_layer = bool(first)
        return [*tensors_in(output, skip=self.cache), *tensors_in(first, FIRST_LAYER)]

    def _position_rules(self) -> list[str | None]:
        if "position_ids" in self._call.tokens or "position_ids" not in self._parameters:
            return [None]
        positions = getattr(getattr(self._backbone, "embeddings", None), "position_embeddings", None)
        rules: list[str | None] = list(POSITIONS)
        return rules if getattr(positions, "padding_idx", None) is None else rules[::-1]  # The likeliest first.

    def flat_candidates(self) -> Iterator[Method]:
        backbone, device = self._backbone, self._call.inputs.device
        has_attention = any(map(upstream.may_look_up_attention, backbone.modules()))
        mixers, is_ready = mixers_of(backbone, device), bool(self._call.ready_masks)
        if not has_attention and mixers is None:
            raise Unsupported("it has no attention that can be replaced")
        if (has_attention and "position_ids" not in self._parameters) or self._call.context:
            raise Unsupported("it attends to an encoder" if self._call.context else "it takes no position_ids")
        if unknown := unknown_attention(backbone.config):
            raise Unsupported(f"a line would go without {unknown}")
        if _counts_columns(backbone):
            raise Unsupported("it scales its queries by their columns")
        attention = upstream.attention_name(backbone.config)
        has_kernel = (device.type in varlen.DEVICES and attention != "eager") or "flash" in attention
        has_flash, config = varlen.has_flash(device, dtype_of_products(backbone, device)), backbone.config
        serves = has_flash or not has_attention_dropout(config)
        window = None if has_flash else kinds.global_setting(config, "sliding_window")
        flat = partial(Flat, margin=Margin(self._lead), embeds_padded=self._embeds_padded, prices=self._prices)
        flat = partial(flat, mixers=mixers, has_ready_masks=is_ready)
        kernels = [True, False] if has_kernel and has_attention and not is_ready else [False]
        for use_kernel, positions in product(kernels, self._position_rules()):
            yield flat(positions, use_kernel=use_kernel, trains_by_kernel=serves, widest_by_kernel=window or None)

    def groups_candidates(self) -> Iterator[Method]:
        if self._call.ready_masks:
            raise Unsupported("it is given ready-made attention masks, and cannot run flat")
        if is_sharded(self._backbone):
            raise Unsupported('it cannot run flat, and ranks that share its weights would wait for ever under "groups"')
        reads_left, reads_next, reads_right = self._reads_padding()
        if reads_right:
            raise Unsupported("its outputs at real tokens depend on the padding")
        may_embed = "input_ids" in self._call.tokens and "inputs_embeds" in self._parameters
        # Gemma 3n looks its ids up again for each layer.
        may_embed = may_embed and not hasattr(self._backbone, "embed_tokens_per_layer")
        embeds_once = [True, False] if may_embed and not self._embeds_padded else [False]
        grouped = partial(Grouped, embeds_padded=self._embeds_padded, prices=self._prices)
        if not reads_left and not _counts_columns(self._backbone):
            for positions, once in product(self._position_rules(), embeds_once):
                yield grouped(positions, Margin(self._lead, reads_next), embeds_once=once)
        yield from (grouped(None, Margin(KEEP_LEFT, reads_next), embeds_once=once) for once in embeds_once)

    def _reads_padding(self) -> list[bool]:
        """Finds whether it reads padding on the left, right after a row (as MobileBERT does), and further right."""
        real = self._check.real
        left = real.cumsum(1) == 0
        following = real.roll(1, 1) & ~real & ~left
        try:
            return self._check.depends(self._run_stock, real, [left, following, ~(real | left | following)])
        except Exception as error:
            raise Unsupported(f"it could not be checked: {_described(error)}") from error

    def fault_of(self, method: Method) -> str:
        """Says why the method is wrong for this model, or nothing."""
        try:
            fault = self._fault(self._check, partial(self._run, method))
            if not fault and isinstance(method, Flat) and method.use_kernel and method.margin.lead != KEEP_NONE:
                # No kernel serves a line that keeps a padded place.
                probe = probe_like(self._backbone, self._call, both_sides=False)
                fault = self._fault(Check(self._backbone, probe, self._run_stock), partial(self._run, method))
            if not fault and isinstance(method, Flat) and method.mixers is not None:
                # A group may have one row, whose mask older releases of transformers do not apply in a mixer.
                alone = replace(self.probe, tokens={name: x[1:2] for name, x in self.probe.tokens.items()})
                fault = Check(self._backbone, alone, self._run_stock).difference(partial(self._run, method))
        except Unsupported:
            raise
        except Exception as error:
            return _described(error)
        return fault

    def why_unshared(self, method: Method) -> str:
        """Says why a method that has passed is not also right on a prefix tree, or nothing."""
        if not isinstance(method, Flat) or method.has_ready_masks:
            is_decoder = self.cache or any(getattr(part, "is_causal", False) for part in self._backbone.modules())
            reason = "it is given ready-made attention masks" if self._call.ready_masks else 'it runs in "groups"'
            return reason if is_decoder and not self._call.context else NOT_CAUSAL
        if method.margin.lead != KEEP_NONE:
            return NOT_CAUSAL
        tree, owned = probe_tree(self.probe)
        run = partial(self._run, method, tree=tree)
        try:
            difference = self._check.difference(run)
            return f"{difference} if they are shared" if difference else self._check.leak(run, poisoned=owned)
        except Exception as error:
            return _described(error)

    def _fault(self, check: Check, run: Run) -> str:
        if difference := check.difference(run):
            return f"{difference} without the padding"
        return "it returns a tuple with gaps; pass return_dict=True" if self._tuple_differs else check.leak(run)

    def _run(self, method: Method, call: Call, tree: Tree | None = None) -> list[tuple[str, torch.Tensor]]:
        masks = [call.mask] if call.context_mask is None else [call.mask, call.context_mask]
        (mask, *context_mask), setting = (values != 0 for values in to_host(*masks)), Setting(call.inputs.device)
        layout = method.lay_out(mask, setting) if tree is None else method.lay_out_tree(tree, mask, setting)
        assert layout is not None
        first: list[torch.Tensor] = []

        def stock(module: nn.Module, **arguments: object) -> Any:
            with first_layer_inputs(self._backbone) as inputs:
                output = self._stock(module, **arguments)
            first.extend(inputs[:1])
            return output

        call = call.without_cache() if self.cache else call
        line = Runner().run(Job(self._backbone, stock, method, call, layout, *context_mask))
        seen = [select(method.by_token(layout, "", first), line.entries)] if self._shows_first_layer else []
        return [*tensors_in(method.scatter(self._backbone, line)), *tensors_in(seen, FIRST_LAYER)]
