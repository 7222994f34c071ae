"""A backbone that takes padded inputs and gives padded outputs, and computes no padding in between."""

from typing import Any, NamedTuple

import torch
from torch import nn

from fastbatch._core.arguments import Array
from fastbatch.common.log import log_line
from fastbatch.common.peers import is_in_group
from fastbatch.common.sharing import SHAREABLE_PASSES
from fastbatch.models.attention.attend import NOT_CAUSAL
from fastbatch.models.checking.structure import Structure
from fastbatch.models.checking.support import Support
from fastbatch.models.forward.needs import NEEDS, Caller, Needs, fetch
from fastbatch.models.forward.plan import LEAST_SAVING, TOO_LITTLE, Kept, Plan, Rows, missed_sharing, plan, refusal
from fastbatch.models.forward.readers import CalledPatch, guarded
from fastbatch.models.known import upstream
from fastbatch.models.known.call import Arguments, Call, call_of, tokens_in
from fastbatch.models.known.outputs import NoCache, with_fields
from fastbatch.models.layout.line import HostMask
from fastbatch.models.patching.compiling import VaryingSizes, run_under
from fastbatch.models.patching.scratch import is_scratch
from fastbatch.models.running.method import Line, Method, Setting
from fastbatch.models.running.runner import CompiledRunner, Job, Runner

_OTHER_INPUTS = Kept(" in calls that have no 2D attention_mask, or that ask for a cache or attentions")
_OVERRIDE = "If it ignores the padding, pass force=True to fb.attach or fb.unpad"


class PassTokens(NamedTuple):
    """The tokens of one call's padded batch, those that were computed, `Kept.why`, and `Plan.shared`."""

    padded: int
    computed: int
    why: str = ""
    shared: int = 0


class _Batch(NamedTuple):
    """A call that may be unpadded, with all that was found out on the way."""

    call: Call
    rows: Rows
    context_mask: HostMask | None
    support: Support
    method: Method
    setting: Setting
    # The unknown code that it reaches all the same, which the guard names.
    unknown: str


class UnpaddedBackbone(CalledPatch):
    role = "backbone"

    def forget(self) -> None:
        super().forget()
        self._structure: Structure | None = None
        self._sizes = VaryingSizes()
        # For reports: the check's verdict on the latest call, and its setting unless it had to keep its padding.
        self.support: Support | None = None
        self._latest_setting: Setting | None = None
        # A caller that counts tokens puts a list here. Replicas on several threads can all append to it.
        self.passes: list[PassTokens] | None = None

    def forward(self, module: nn.Module, arguments: Arguments, caller: Caller, compiler: object) -> Any:
        """Runs one call. `module` is the patched backbone, or a replica of it."""
        needs = (NEEDS.get() or {}).get(self) or Needs(caller.unknown, is_worth_a_warning=caller.is_worth_a_warning)
        batch = self._admit(module, arguments, needs, caller, compiler)
        planned = None if isinstance(batch, Kept) else plan(batch.rows, batch.method, batch.setting)
        if isinstance(batch, Kept) or planned is None:
            output = self._run_padded(module, arguments, batch if isinstance(batch, Kept) else TOO_LITTLE, compiler)
            return needs.pick(output, None) if needs.pick else output
        runner = CompiledRunner(compiler) if batch.setting.is_compiled else Runner()
        line = runner.run(Job(module, self.stock, batch.method, batch.call, planned.layout, batch.context_mask))
        self._count(module, PassTokens(batch.rows.mask.size, planned.computed, shared=planned.shared))
        output = self._scatter(module, line, batch)
        output = needs.pick(output, planned.tokens) if needs.pick else output
        if compiler is not None:
            self._sizes.mark(output)
        return output.to_tuple() if batch.call.wants_tuple else output

    def structure(self) -> Structure:
        if self._structure is None or self._structure.has_changed():
            self._structure = Structure(self.module, self._structure)
        return self._structure

    def _admit(
        self, module: Any, arguments: Arguments, needs: Needs, caller: Caller, compiler: object
    ) -> _Batch | Kept:
        """Applies the rule of known code, the check, and what the head needs."""
        structure, self._latest_setting = self.structure(), None
        if needs.implied_mask is not None and arguments.get("attention_mask") is None:
            arguments = arguments | {"attention_mask": needs.implied_mask}
        wants_cache = arguments.get("use_cache") if needs.wants_cache is None else needs.wants_cache
        if (call := call_of(arguments, self.module.config)) is None or wants_cache:
            return _OTHER_INPUTS
        if needs.refusal:
            return Kept(needs.refusal)
        if structure.has_row_hooks():
            return Kept(" in calls that give its layers an argument for each row", warns=True)
        # Ranks that share weights must all make the check's passes, also if one of them has a hook.
        if structure.is_sharded and not structure.has_unknown_classes:
            structure.support(module, self.stock, call, self.options.method)
        inside = structure.unknown()
        if not (self.options.force or caller.force) and (inside or (needs.unknown and not needs.is_admitted)):
            return self._keep_for(inside or needs.unknown, call, bool(inside) or needs.is_worth_a_warning)
        support = self.check(module, structure, call)
        if (method := support.method) is None:
            return Kept(f", because {support.reason}", warns=True)

        rows, context_mask = _on_host(call, needs)
        if (kept := refusal(rows, needs, method, structure.steady_width)) is not None:
            return kept
        setting = self._latest_setting = Setting(
            call.inputs.device,
            module.training,
            is_auto=self.options.method == "auto",
            is_compiled=compiler is not None or structure.has_compiled_layers(module),
            # DDP and ZeRO take a weight's gradient once a step, and a reentrant checkpoint gives it once a pass.
            may_cut=method.name != "groups" or not is_in_group() or not structure.checkpoints_reentrantly(),
            may_share=not is_scratch(module) and self._may_share(structure, support, call, rows, bool(inside)),
        )
        call = call.without_cache() if support.cache else call
        return _Batch(call, rows, context_mask, support, method, setting, needs.unknown or inside)

    def check(self, module: nn.Module, structure: Structure, call: Call) -> Support:
        """Gives the check's verdict. It raises if the user has named a method that cannot serve."""
        support = self.support = structure.support(module, self.stock, call, wanted := self.options.method)
        if support.method is None and wanted != "auto":
            raise ValueError(f'method="{wanted}" cannot serve {self.name}: {support.reason}. Use method="auto".')
        return support

    def _keep_for(self, unknown: str, call: Call, warns: bool) -> Kept:
        """Says once, at the first batch that has padding to speak of, what was unknown and what that costs."""
        why = f", because fastbatch does not know {unknown}"
        share = 1 - int(call.mask.count_nonzero()) / call.mask.numel() if warns and why not in self.said else 0
        if share >= LEAST_SAVING:
            self.said.add(why)
            self.warn_once(f"{self.name} keeps its padding, {share:.0%} of this batch's tokens{why}. {_OVERRIDE}.")
        return Kept(f"{why}. {_OVERRIDE}")

    def _may_share(self, structure: Structure, support: Support, call: Call, rows: Rows, is_forced: bool) -> bool:
        """Whether rows may share their prefixes. If some are equal and may not, it logs why."""
        if not self.options.share_prefixes or support.unshared == NOT_CAUSAL or support.method is None:
            return False
        floats = [name for name, x in call.tokens.items() if x.is_floating_point() and name != "attention_mask"]
        # Equal embeddings can come from different weights or images, each of which needs its own gradient.
        is_lookup = floats == ["inputs_embeds"] and "input_ids" in rows.inputs and not is_forced
        obstacle = support.unshared
        if not obstacle and (rate := structure.active_noise()):
            obstacle = f"its {rate} is on, which must be drawn for each row"
        elif not obstacle and floats and not is_lookup:
            obstacle = f"it is given {floats[0]} as floats, which may hold more than the tokens"
        SHAREABLE_PASSES.count += not obstacle
        may_miss = obstacle or len(rows.inputs) > 1 or not rows.mask[:, 0].all()
        if may_miss and obstacle not in self.said and (missed := missed_sharing(rows, support.method, obstacle)):
            self.said.add(obstacle)
            if not is_in_group() or not torch.distributed.get_rank():
                tokens = f"{missed[0]:.0%} of a batch's tokens repeat a prefix of another row"
                log_line(f"fastbatch: {tokens}. {self.name} computes them for each row, because {missed[1]}.")
        return not obstacle

    def _run_padded(self, module: nn.Module, arguments: Arguments, kept: Kept, compiler: object) -> Any:
        if kept.warns:
            self.warn_once(f"{self.name} keeps its padding{kept.why}.")
        self._count(module, PassTokens(padded := tokens_in(arguments), padded, kept.why))
        if kept is TOO_LITTLE and self._latest_setting and self._latest_setting.is_compiled:
            self._sizes.mark(arguments)
        return run_under(compiler, self.stock, module, **arguments)

    def _scatter(self, module: nn.Module, line: Line, batch: _Batch) -> Any:
        """Gives the outputs their padded shapes and, if unknown code gets them, the guard."""
        guard = guarded(batch.call.mask, batch.method.margin, self.name, batch.unknown) if batch.unknown else None
        output = batch.method.scatter(module, line, guard)
        if batch.support.cache and not upstream.is_replica(module):  # nn.DataParallel cannot join the stand-ins.
            output = with_fields(output, **{batch.support.cache: NoCache()})
        return output

    def _count(self, module: nn.Module, tokens: PassTokens) -> None:
        if self.passes is not None and not is_scratch(module):
            self.passes.append(tokens)

    def put_on(self) -> bool:
        for patch in self._structure.inner_patches if self._structure else ():
            patch.put_on()
        return super().put_on()

    def remove(self) -> None:
        for patch in self._structure.inner_patches if self._structure else ():
            patch.remove()
        super().remove()

    def tokens_computed(self, mask: HostMask, ids: Array | None = None) -> PassTokens:
        """Counts the tokens of a batch with this mask and these ids, in a call like the latest."""
        method, setting = self.support and self.support.method, self._latest_setting
        rows = Rows(mask, {} if ids is None else {"input_ids": ids})
        planned: Plan | None = plan(rows, method, setting) if method and setting and mask.size else None
        return PassTokens(mask.size, *((planned.computed, "", planned.shared) if planned else (mask.size,)))

    def may_share(self) -> bool:
        """Whether nothing is known to keep the next pass from sharing prefixes."""
        if not self.options.share_prefixes or (self.support is not None and self.support.unshared):
            return False
        return self.structure().active_noise() is None


def _on_host(call: Call, needs: Needs) -> tuple[Rows, HostMask | None]:
    """Fetches the call's rows, and the mask of the encoder's outputs that it attends to."""
    tensors = {name: x for name, x in call.tokens.items() if not x.is_floating_point()} | {"attention_mask": call.mask}
    if needs.ids is not None and needs.ids.shape == call.mask.shape:
        tensors.setdefault("input_ids", needs.ids)
    if call.context_mask is not None:
        tensors["context"] = call.context_mask
    inputs = fetch(tensors, needs.fetched)
    mask, context = inputs.pop("attention_mask") != 0, inputs.pop("context", None)
    return Rows(mask, inputs), None if context is None else context != 0
