"""A backbone that takes padded inputs and gives padded outputs, and computes no padding in between."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from fastbatch._core.arguments import Array
from fastbatch._core.layout import KEEP_NONE
from fastbatch.common.nested import tensors_in
from fastbatch.common.peers import is_in_group
from fastbatch.models import upstream
from fastbatch.models.call import Arguments, Call, call_of, tokens_in
from fastbatch.models.compiling import (
    VaryingSizes,
    is_tracing,
    let_vary,
    only_callees_compiled,
    present_compiler,
    run_under,
    uncompiled,
)
from fastbatch.models.kinds import is_sharded, token_embeddings
from fastbatch.models.layout import HostMask, Layout, to_host
from fastbatch.models.method import Method, Passes, Setting
from fastbatch.models.outputs import DeferredCache, with_fields
from fastbatch.models.patch import ForwardPatch
from fastbatch.models.reading import LOSS_ONLY, Reading, reading_on
from fastbatch.models.restore import Format1Patch as BackbonePatch  # noqa: F401
from fastbatch.models.scratch import is_scratch
from fastbatch.models.sharing import Draws, Sharing
from fastbatch.models.support import Support
from fastbatch.models.support_cache import Structure, SupportCache
from fastbatch.models.view import CopiedView, View
from fastbatch.models.watch import Caller, Look, Watch

# Below this share of the tokens, moving them costs what skipping them saves.
_LEAST_SAVING = 0.05


class _Unpadded(NamedTuple):
    method: Method
    support: Support
    call: Call
    layout: Layout
    context_mask: HostMask | None
    as_tuple: bool
    # The real tokens that are not computed, because an equal one is.
    shared: int


class _Fetched(NamedTuple):
    mask: HostMask
    context_mask: HostMask | None
    ids: Array | None
    # Whether the mask hides other ids than the pad's, as in ColBERT's queries.
    hides_tokens: bool = False


class _Declined(NamedTuple):
    """The call must keep its padding. `why` ends the sentence "It keeps its padding"."""

    why: str
    warns: bool = True


class PassTokens(NamedTuple):
    """Of one call: the tokens of its padded batch, and those that were computed.

    `why` is as in `_Declined`, and `shared` as in `_Unpadded`.
    """

    padded: int
    computed: int
    why: str = ""
    shared: int = 0


_TOO_LITTLE = _Declined(" in batches where skipping it would cost more time than it saves", warns=False)
_OTHER_INPUTS = _Declined(" in calls that have no 2D attention_mask, or that ask for a cache or attentions", False)
_WATCHED = " in its first passes, which show whether code reads padded places"


@dataclass
class _Route:
    """How one call is run. `args` and `kwargs` are those of its stock pass."""

    args: tuple[object, ...]
    kwargs: Arguments
    reading: Reading = field(default_factory=Reading)
    # Whether torch.compile runs the backbone or its layers, and as `present_compiler` gives it for the first.
    is_compiled: bool = False
    compiler: object = None
    unpadded: _Unpadded | None = None
    look: Look | None = None
    draws: Draws | None = None


class UnpaddedBackbone(ForwardPatch):
    role = "backbone"
    module: Any

    def __init__(self, module: nn.Module, method: str, share_prefixes: bool = True) -> None:
        self.wanted, self.share_prefixes, self.name = method, share_prefixes, type(module).__name__
        super().__init__(module)

    def forget(self) -> None:
        super().forget()
        self._supports = SupportCache(self.wanted)
        self._watches: dict[Caller, Watch] = {}
        self.support: Support | None = None
        self._setting: Setting | None = None
        self._compiler: object = None
        self._sizes = VaryingSizes()
        # Whether the latest call had to keep its padding, whatever it would have saved.
        self.was_declined = False
        self._sharing, self._could_share = Sharing(self.name), False
        # A caller that counts tokens puts a list here. Replicas on several threads can all append to it.
        self.passes: list[PassTokens] | None = None

    def options(self) -> dict[str, object]:
        return {"method": self.wanted, "share_prefixes": self.share_prefixes}

    @property
    def method(self) -> Method | None:
        """That of the latest call."""
        return None if self.support is None else self.support.method

    @only_callees_compiled
    def run(self, module: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> Any:
        route = self._route(module, args, kwargs, present_compiler())
        stock = partial(run_under, route.compiler, self.stock) if route.is_compiled else self.stock
        if (unpadded := route.unpadded) is None:
            return self._watch_and_pick(route, stock(module, *route.args, **route.kwargs))
        output = self._stock_pass_for_watch(module, route, unpadded)
        if output is None:
            (passes, copied), outputs = self._passes(module, route, unpadded), []
            for arguments in passes.arguments:
                outputs.append(stock(passes.module, **arguments))
            output = self._padded(module, unpadded, outputs, copied)
        return self._watch_and_pick(route, self._as_asked(module, route, unpadded, output))

    @uncompiled
    def _route(self, module: nn.Module, args: tuple[object, ...], kwargs: Arguments, compiler: object) -> _Route:
        args = tuple(value.made if isinstance(value, DeferredCache) else value for value in args)
        kwargs = {
            name: x.made if isinstance(x, DeferredCache) else x for name, x in kwargs.items() if name != LOSS_ONLY
        }
        arguments = self.by_name(args, kwargs)
        if arguments is None or is_tracing():
            return _Route(args, kwargs)
        structure = self._supports.refresh(self.module)
        is_compiled = compiler is not None or structure.has_compiled_layers(module)
        route = _Route(args, kwargs, reading_on(arguments.get("attention_mask")), is_compiled, self._kept(compiler))
        if route.reading.is_implied:
            route.args, route.kwargs = (), arguments | {"attention_mask": None}
        verdict = self._decide(module, structure, arguments, route)
        self.was_declined = isinstance(verdict, _Declined) and verdict is not _TOO_LITTLE
        if isinstance(verdict, _Unpadded):
            route.unpadded = verdict
            return route
        if verdict.warns:
            self.warn_once(f"{self.name} keeps its padding{verdict.why}.")
        self._count(module, padded := tokens_in(arguments), padded, verdict.why)
        if is_compiled and verdict is _TOO_LITTLE:
            self._sizes.mark(arguments)
        return route

    def _kept(self, compiler: object) -> object:
        """A caller that has met too many widths gives up compiling, also for its callees. Ours have few sizes."""
        self._compiler = compiler or self._compiler
        has_given_up = compiler is False and self._compiler and not upstream.is_told_not_to_compile()
        return self._compiler if has_given_up else compiler

    def _count(self, module: nn.Module, padded: int, computed: int, why: str = "", shared: int = 0) -> None:
        if self.passes is not None and not is_scratch(module):
            self.passes.append(PassTokens(padded, computed, why, shared))

    def _decide(
        self, module: nn.Module, structure: Structure, arguments: Arguments, route: _Route
    ) -> _Unpadded | _Declined:
        """The route is given the watch's look, if there is one."""
        reading, training, self._could_share = route.reading, module.training, False
        call, as_tuple = call_of(arguments, self.module.config)
        if call is None:
            return _OTHER_INPUTS
        if reading.needs_padding:
            return _Declined(", because its head's softmax reads padded places", warns=False)
        if arguments.get("use_cache") and not training:
            return _OTHER_INPUTS
        # Before anything that depends on the batch: ranks that share weights must all make the check's passes.
        support = self._supports.support(module, self.stock, call, as_tuple)
        if isinstance(support, str):
            return _Declined(f" {support}")
        if (method := self._method_of(support)) is None:
            return _Declined(f", because {support.reason}")
        if support.cache is not None and upstream.is_replica(module):  # nn.DataParallel can join only real caches.
            if not training or arguments.get("use_cache"):
                return _OTHER_INPUTS
            route.args, route.kwargs = (), arguments | {"use_cache": False}

        mask, context_mask, ids, hides_tokens = self._fetch(call, reading)
        # DDP and ZeRO take a weight's gradient once a step, and a reentrant checkpoint gives it once a pass.
        may_cut = method.name != "groups" or not is_in_group() or not structure.checkpoints_reentrantly()
        setting = self._setting = Setting(
            call.inputs.device, training, self.wanted == "auto", route.is_compiled, may_cut
        )
        shared, is_wanted = None, self.share_prefixes and not is_scratch(module)
        obstacle = self._sharing.obstacle(support, structure, call, reading, training) if is_wanted else None
        if obstacle is not None and ids is not None:
            route.draws, self._could_share = self._sharing.draws(structure, setting.device, training), not obstacle
            shared = self._sharing.shared(method, mask, ids, setting, call, obstacle)
        if (layout := shared.layout if shared else _layout(method, mask, setting)) is None:
            return _TOO_LITTLE
        padded = ~mask
        padded[:, 0] &= method.margin.lead == KEEP_NONE
        if reading.places is not None and (reading.places.shape != mask.shape or (reading.places & padded).any()):
            return _Declined(f" in batches whose loss reads a padded place. {reading.remedy}")
        if mask.shape[1] > structure.steady_width and (method.name != "flat" or not mask[:, -1].any()):
            return _Declined(" in batches so wide that its rotary frequencies depend on it")

        if reading.needs_watch(call.returns_layers) and padded.any():
            watch = self._watch_for(call, reading, padded, training, hides_tokens)
            route.look = None if watch.has_reader else watch.next_look(padded)
            if watch.has_reader:
                return _Declined(", because code reads its outputs at padded places", warns=False)
        if shared and (route.look is None or not route.look.is_stock):
            reading.shared_tokens = shared.tokens
        repeats = shared.repeats if shared else 0
        return _Unpadded(method, support, call.without_cache(support.cache), layout, context_mask, as_tuple, repeats)

    def _watch_for(self, call: Call, reading: Reading, padded: HostMask, training: bool, hides_tokens: bool) -> Watch:
        """Calls that differ in any of these may come from other code."""
        sides = bool(padded[:, 0].any()), bool(padded[:, -1].any())
        head = reading.is_known, reading.places is not None
        caller = Caller(training, torch.is_grad_enabled(), *sides, (hides_tokens, head, call.kind))
        return self._watches.setdefault(caller, Watch(self.name, caller, self.warn_once))

    def _method_of(self, support: Support) -> Method | None:
        self.support = support
        if support.method is None and self.wanted != "auto":
            raise ValueError(f'method="{self.wanted}" cannot serve {self.name}: {support.reason}. Use method="auto".')
        return support.method

    def _fetch(self, call: Call, reading: Reading) -> _Fetched:
        """What the head has fetched is not fetched again."""
        context, ids = call.context_mask, call.tokens.get("input_ids", reading.ids)
        ids = ids if ids is not None and ids.shape == call.mask.shape else None
        context_mask = reading_on(context).mask
        if reading.mask is not None and (context is None or context_mask is not None):
            return _Fetched(reading.mask, context_mask, reading.host_ids if ids is reading.ids else None)
        given = {name: x for name, x in (("mask", call.mask), ("context", context), ("ids", ids)) if x is not None}
        on_host = dict(zip(given, to_host(*given.values()), strict=True))
        mask, pad = on_host["mask"] != 0, getattr(self.module.config, "pad_token_id", None)
        hides = "input_ids" in call.tokens and isinstance(pad, int) and bool((on_host["ids"][~mask] != pad).any())
        return _Fetched(mask, None if context is None else on_host["context"] != 0, on_host.get("ids"), hides)

    @uncompiled
    def _stock_pass_for_watch(self, module: nn.Module, route: _Route, unpadded: _Unpadded) -> Any:
        """The stock output, if the watch wants it. It is too rare to be worth compiling."""
        if route.look is None or not route.look.is_stock:
            return None
        try:
            implied = {"attention_mask": None} if route.reading.is_implied else {}
            output = self.stock(module, **unpadded.call.arguments() | implied)
        except torch.OutOfMemoryError:
            if is_sharded(module):
                raise
            route.look.do_without_stock()  # The batch may fit only without its padding.
            return None
        self._count(module, padded := unpadded.call.mask.numel(), padded, _WATCHED)
        return output

    @uncompiled
    def _passes(self, module: nn.Module, route: _Route, unpadded: _Unpadded) -> tuple[Passes, CopiedView | None]:
        passes = unpadded.method.passes(module, unpadded.call, unpadded.layout, unpadded.context_mask)
        if route.is_compiled:
            groups = [] if unpadded.layout.groups is None else passes.arguments
            for _, tensor in tensors_in([unpadded.call.mask, groups]):
                let_vary(tensor)
        if route.compiler is None or type(passes.module) is not View:
            return passes, None
        copied = CopiedView(passes.module)
        return Passes(copied.module, passes.arguments), copied

    @uncompiled
    def _padded(self, module: nn.Module, unpadded: _Unpadded, outputs: list[Any], copied: CopiedView | None) -> Any:
        if copied is not None:
            copied.write_back()
        computed = unpadded.method.computed(unpadded.layout)
        self._count(module, unpadded.call.mask.numel(), computed, shared=unpadded.shared)
        return unpadded.method.output(module, unpadded.layout, outputs)

    @uncompiled
    def _as_asked(self, module: nn.Module, route: _Route, unpadded: _Unpadded, output: Any) -> Any:
        """With a stand-in for the cache that the stock model would have returned, and as a tuple if that is wanted."""
        if (form := unpadded.support.cache) is not None and not upstream.is_replica(module):
            arguments = (self.by_name(route.args, route.kwargs) or {}) | {"use_cache": True, "return_dict": True}
            cache = DeferredCache(form, partial(self.stock, module), arguments, output[0], unpadded.call.mask)
            output = with_fields(output, **{form.field: cache})
        return output.to_tuple() if unpadded.as_tuple else output

    def refresh(self, check: bool) -> None:
        """Every rank calls this. It checks a plain call at once, if the model can run and is likely to stay here."""
        module, weight = self.module, next(self.module.parameters(), None)
        structure = self._supports.refresh(module, on_every_rank=True)
        if not check or structure.is_sharded or token_embeddings(module) is None:
            return
        if weight is None or type(weight.data) is not torch.Tensor or weight.is_meta:
            return
        if weight.is_cpu and torch.accelerator.is_available():
            return
        ones = torch.ones(1, 1, dtype=torch.long, device=weight.device)
        call, as_tuple = call_of({"input_ids": ones, "attention_mask": ones}, module.config)
        support = call and self._supports.support(module, self.stock, call, as_tuple)
        # One that could not be checked needs other inputs, which its first call will bring.
        if isinstance(support, Support) and support.was_checked and self._method_of(support) is None:
            self.warn_once(f"{self.name} keeps its padding, because {support.reason}.")

    def tokens_computed(self, mask: HostMask, ids: Array | None = None) -> PassTokens:
        """For a batch with this mask and these ids, in a call like the latest."""
        method, setting = self.method, self._setting
        if method is None or setting is None or not mask.size:
            return PassTokens(mask.size, mask.size)
        if self._could_share and ids is not None and (shared := self._sharing.shared(method, mask, ids, setting)):
            return PassTokens(mask.size, method.computed(shared.layout), shared=shared.repeats)
        layout = _layout(method, mask, setting)
        return PassTokens(mask.size, mask.size if layout is None else method.computed(layout))

    def may_share(self) -> bool:
        """Whether nothing is known to keep the next pass from sharing prefixes."""
        if not self.share_prefixes or (self.support is not None and self.support.unshared):
            return False
        return self._supports.refresh(self.module).active_noise() is None

    def forget_evaluations(self) -> None:
        """For a trainer, whose next evaluation may hand the outputs to other code."""
        self._watches = {caller: watch for caller, watch in self._watches.items() if caller.has_gradients}

    @uncompiled
    def _watch_and_pick(self, route: _Route, output: Any) -> Any:
        reading = route.reading
        if route.draws is not None:
            self._sharing.end_pass(route.draws)
        if reading.is_known:
            reading.look = route.look
        elif route.look is not None:
            output = route.look.watched(output)
        output = output if reading.pick is None else reading.pick(output)
        if route.compiler is not None and route.unpadded is not None:
            self._sizes.mark(output)
        return output


def _layout(method: Method, mask: HostMask, setting: Setting) -> Layout | None:
    """None for a batch that is left as it is."""
    if (layout := method.lay_out(mask, setting)) is None:
        return None
    return layout if 1 - method.computed(layout) / mask.size > (_LEAST_SAVING if setting.is_auto else 0) else None
