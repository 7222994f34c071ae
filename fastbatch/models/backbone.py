"""A backbone that takes padded inputs and gives padded outputs, and computes no padding in between."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from fastbatch.models import directions, upstream
from fastbatch.models.call import Arguments, Call, call_of
from fastbatch.models.choosing import StockFails, Verdict, choose
from fastbatch.models.compiling import is_recording, only_callees_compiled, uncompiled
from fastbatch.models.kinds import is_sharded, steady_width, token_embeddings
from fastbatch.models.layout import HostMask, Layout, on_host
from fastbatch.models.methods import Job, Method
from fastbatch.models.outputs import DeferredCache, tensors_in, with_fields
from fastbatch.models.patch import Patch
from fastbatch.models.state import State

# Below this share of the tokens, moving them costs what skipping them saves.
_LEAST_SAVING = 0.05


class _Unpadded(NamedTuple):
    job: Job
    layout: Layout
    verdict: Verdict
    arguments: Arguments
    as_tuple: bool


class BackbonePatch(Patch):
    module: PreTrainedModel

    def __init__(self, module: nn.Module, wanted: str) -> None:
        super().__init__(module)
        self.state = State(type(module).__name__, wanted)

    @only_callees_compiled
    def __call__(self, *args: object, **kwargs: object) -> Any:
        if not self.active:
            return self.stock(*args, **kwargs)
        with upstream.lock_of(self.module.config), torch.no_grad() if directions.current().frozen else nullcontext():
            args, kwargs, unpadded = self._prepare(args, kwargs)
            if unpadded is None:
                output, layout = self.stock(*args, **kwargs), None
            else:
                try:
                    outputs = []
                    with unpadded.job.setting:
                        for arguments in unpadded.job.passes:
                            with self._around(arguments, unpadded.layout):
                                outputs.append(self.stock(**arguments))
                    output, layout = self._finish(unpadded, outputs), unpadded.layout
                except (RuntimeError, IndexError, ValueError) as error:
                    output, layout = self._recover(error, unpadded), None
        return self._changed(output, layout)

    @uncompiled
    def _prepare(
        self, args: tuple[object, ...], kwargs: Arguments
    ) -> tuple[tuple[object, ...], Arguments, _Unpadded | None]:
        args = tuple(value.made if isinstance(value, DeferredCache) else value for value in args)
        kwargs = {name: value.made if isinstance(value, DeferredCache) else value for name, value in kwargs.items()}
        arguments = self.by_name(args, kwargs)
        if arguments is None or is_recording():
            return args, kwargs, None
        return args, kwargs, self._unpadded(arguments)

    def _unpadded(self, arguments: Arguments) -> _Unpadded | None:
        state, told, config = self.state, directions.current(), self.module.config
        call, as_tuple = self._call_of(arguments, told)
        if call is None:
            self._note_unfit(arguments.get("attention_mask"), told)
            return None
        if call.options.get("use_cache") and not self.module.training and not told.frozen:
            return None
        # Before anything that depends on the batch: ranks that share weights must all make the check's passes.
        verdict = self._verdict(call, as_tuple)
        if verdict.method is None or state.given_up:
            return None

        wanted = call.masks
        fetched = [told.fetched[id(mask)][1] for mask in wanted if id(mask) in told.fetched]
        mask, *context_mask = fetched if len(fetched) == len(wanted) else on_host(*wanted)
        layout = self._layout_for(verdict.method, mask, call.inputs.device)
        if layout is None:
            return None
        if not all(permit(state, layout) for permit in told.permits):
            state.stock_in_trial |= told.frozen
            return None
        if layout.width > steady_width(config) and (verdict.method.name != "flat" or not mask[:, -1].any()):
            state.tell(f"{state.name} keeps the padding of batches so wide that its rotary frequencies depend on it.")
            return None
        job = verdict.method.job(self.module, call.without_cache(verdict.cache), layout, *context_mask)
        return _Unpadded(job, layout, verdict, arguments, as_tuple)

    def _note_unfit(self, mask: Any, told: directions.Directions) -> None:
        """A user who passes a 4D mask knows it. One whose model turns a plain mask into others does not."""
        self.state.stock_in_trial |= told.frozen
        if told.fetched and mask is not None and getattr(mask, "ndim", None) != 2:
            self.state.tell(f"{self.state.name} keeps its padding, because it is given ready-made attention masks.")

    def _call_of(self, arguments: Arguments, told: directions.Directions) -> tuple[Call | None, bool]:
        config, changed = self.module.config, {}
        if arguments.get("attention_mask") is None and told.implied_mask and told.implied_mask[0] is self.state:
            changed["attention_mask"] = told.implied_mask[1]
        if arguments.get("output_attentions") is None and getattr(config, "output_attentions", False):
            return None, False
        as_dict = arguments.get("return_dict")
        as_tuple = not (getattr(config, "return_dict", True) if as_dict is None else as_dict)
        return call_of(arguments | changed | ({"return_dict": True} if as_tuple else {})), as_tuple

    def tokens_computed(self, mask: HostMask, device: torch.device) -> int:
        """For a batch with this mask, by the method that was chosen last."""
        method = self.state.method
        layout = self._layout_for(method, mask, device) if method is not None and mask.size else None
        return mask.size if method is None or layout is None else method.computed(layout)

    def _layout_for(self, method: Method, mask: HostMask, device: torch.device) -> Layout | None:
        """None for a batch that is left as it is."""
        by_name = self.state.wanted != "auto"
        layout = method.layout(mask, device, worthwhile_share=1 / 4 if by_name else 1)
        saving = 1 - method.computed(layout) / mask.size
        return layout if len(layout) and saving > (0 if by_name else _LEAST_SAVING) else None

    def _verdict(self, call: Call, as_tuple: bool) -> Verdict:
        state, key = self.state, self._key(call, as_tuple)
        if key not in state.verdicts:
            try:
                state.verdicts[key] = choose(self.module, self.stock, call, state.wanted, as_tuple)
            except StockFails as error:
                state.verdicts[key] = Verdict(None, str(error))
        state.latest = verdict = state.verdicts[key]
        if verdict.method is None:
            state.refuse(verdict.reason)
        return verdict

    def _key(self, call: Call, as_tuple: bool) -> tuple[object, ...]:
        """Everything that could change a verdict."""
        config, device = self.module.config, call.inputs.device
        settings = vars(config) | call.options
        return (
            device,
            getattr(next(self.module.parameters(), None), "dtype", None),
            torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
            upstream.attention_name(config),
            is_sharded(self.module),
            as_tuple,
            frozenset((name, value.ndim) for name, value in (call.tokens | call.context).items()),
            frozenset(
                name for name in settings if name.startswith(("output_", "use_cache", "is_c")) and settings[name]
            ),
        )

    def check_now(self) -> None:
        """Checks a plain call at once, if the model can run where it is and is likely to stay there."""
        weight = next(self.module.parameters(), None)
        if weight is None or weight.is_meta or (weight.is_cpu and torch.accelerator.is_available()):
            return
        if is_sharded(self.module) or type(weight.data) is not torch.Tensor or token_embeddings(self.module) is None:
            return
        ones = torch.ones(1, 1, dtype=torch.long, device=weight.device)
        call, as_tuple = self._call_of({"input_ids": ones, "attention_mask": ones}, directions.Directions())
        if call is None or (key := self._key(call, as_tuple)) in self.state.verdicts:
            return
        try:
            with upstream.lock_of(self.module.config):
                self.state.verdicts[key] = choose(self.module, self.stock, call, self.state.wanted, as_tuple)
        except StockFails:
            return  # It needs other inputs, which its first call will bring.
        self._verdict(call, as_tuple)

    @uncompiled
    def _around(self, arguments: Arguments, layout: Layout) -> AbstractContextManager[object]:
        setting, width = ExitStack(), arguments["attention_mask"].shape[1]
        setting.enter_context(upstream.noise_as_if_padded(token_embeddings(self.module), width, layout.width))
        return setting

    @uncompiled
    def _finish(self, unpadded: _Unpadded, outputs: list[Any]) -> Any:
        output, form = unpadded.job.finish(outputs), unpadded.verdict.cache
        self._watch(output, unpadded.layout)
        if form is not None:
            arguments = unpadded.arguments | {"use_cache": True, "return_dict": True}
            cache = DeferredCache(form, self._locked_stock, arguments, unpadded.layout.device)
            output = with_fields(output, **{form.field: cache})
        return output.to_tuple() if unpadded.as_tuple else output

    def _locked_stock(self, arguments: Arguments) -> Any:
        with upstream.lock_of(self.module.config):
            return self.stock(**arguments)

    @uncompiled
    def _changed(self, output: Any, layout: Layout | None) -> Any:
        for change in directions.current().changes:
            output = change(self.state, output, layout)
        return output

    @uncompiled
    def _recover(self, error: Exception, unpadded: _Unpadded) -> Any:
        """A long line can outgrow a table that the check's short one fitted."""
        if isinstance(error, torch.OutOfMemoryError) or is_sharded(self.module):
            raise error
        output = self.stock(**unpadded.arguments)  # If the inputs are at fault, this says so.
        reason = f"without it, it raises {type(error).__name__}: {error!s:.200}"
        self.state.refuse(reason)
        self.state.given_up = reason
        return output

    def _watch(self, output: Any, layout: Layout) -> None:
        """Sees whether the loss reads a padded place. That is a wait for the device, so it gets ever rarer."""
        state = self.state
        if not torch.is_grad_enabled():
            return
        state.watched_passes += 1
        if state.watched_passes & (state.watched_passes - 1):
            return
        for _, tensor in tensors_in(output):
            if tensor.requires_grad and tensor.ndim > 2:
                tensor.register_hook(partial(_notice_reading, state, layout))


def _notice_reading(state: State, layout: Layout, gradient: torch.Tensor | None) -> None:
    if gradient is None or state.given_up:
        return
    pulled = gradient.flatten(2).ne(0).any(2)
    # An overflow under float16 spoils every place, and says nothing.
    if (pulled & layout.left_out.to(pulled.device)).any() and gradient[~layout.left_out].isfinite().all():
        state.given_up = "the loss reads its outputs at padded places"
        state.tell(
            f"the loss reads {state.name}'s outputs at padded places, which were zeros, so the gradient was not the "
            "stock model's. It keeps its padding from now on. Mask those places in the loss to unpad it."
        )
