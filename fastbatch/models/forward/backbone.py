"""A backbone that takes padded inputs and gives padded outputs, and computes no padding in between.

In between, the stock backbone runs on one line of tokens, and `attention/attend.py` keeps the rows apart.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

from fastbatch.common.log import log_line
from fastbatch.common.nested import with_tensors
from fastbatch.common.peers import is_in_group
from fastbatch.models.attention.attend import NOT_CAUSAL
from fastbatch.models.checking.structure import Structure
from fastbatch.models.checking.support import Support
from fastbatch.models.forward.needs import NEEDS, Caller, Needs, fetch
from fastbatch.models.forward.plan import (
    LEAST_SAVING,
    TOO_LITTLE,
    Admitted,
    Kept,
    Plan,
    Rows,
    left_out,
    missed_sharing,
    plan,
    refusal,
)
from fastbatch.models.forward.readers import CalledPatch, guarded
from fastbatch.models.known import upstream
from fastbatch.models.known.call import Arguments, Call, NoCache, autocast_of, call_of, tokens_in, with_fields
from fastbatch.models.layout.line import HostMask
from fastbatch.models.patching.compiling import VaryingSizes, run_under
from fastbatch.models.patching.scratch import is_scratch
from fastbatch.models.running import cuda
from fastbatch.models.running.flat import Flat
from fastbatch.models.running.method import Line, Method, Setting
from fastbatch.models.running.replay import Replayer
from fastbatch.models.running.runner import CompiledRunner, Job, Runner
from fastbatch.reporting.advice import IF_IT_IGNORES_PADDING, without_noise

_OTHER_INPUTS = Kept(" in calls that have unknown tensors or no 2D attention_mask, or ask for a cache or attentions")
_NOISE = "noise"


class UnpaddedBackbone(CalledPatch):
    role = "backbone"

    def forget(self) -> None:
        super().forget()
        self._structure: Structure | None = None
        self.replayer: Replayer | None = None
        self._sizes = VaryingSizes()
        # For reports: the check's verdict on the latest call, and what would have kept the first from being replayed.
        self.support: Support | None = None
        self._why_eager: str | None = None

    def forward(self, module: nn.Module, arguments: Arguments, caller: Caller, compiler: object) -> Any:
        """Runs one call. `module` is the patched backbone, or a replica of it."""
        needs = (NEEDS.get() or {}).get(self) or Needs(caller.unknown, is_worth_a_warning=caller.is_worth_a_warning)
        verdict = self._admit(module, arguments, needs, caller, compiler)
        batch = verdict if isinstance(verdict, Admitted) else None
        run = partial(self._run_line, module, compiler)
        part = caller.step.part_for(batch, partial(self._kind, batch), run) if caller.step else None
        if batch and not part and (planned := plan(batch.rows, batch.method, batch.setting)):
            part = run(batch, planned), planned.tokens
        if batch is None or part is None:
            if batch and batch.setting.is_compiled:
                self._sizes.mark(arguments)
            output = self._run_padded(module, arguments, verdict if isinstance(verdict, Kept) else TOO_LITTLE, compiler)
            return needs.pick(output, None) if needs.pick else output
        line, tokens = part
        output = self._scatter(module, line, batch, needs)
        output = needs.pick(output, tokens) if needs.pick else output
        if compiler is not None:
            self._sizes.mark(output)
        return output.to_tuple() if batch.call.wants_tuple else output

    def structure(self) -> Structure:
        if self._structure is None or self._structure.has_changed():
            self._structure = Structure(self.module, self._structure)
            self.free_graphs()
        return self._structure

    def free_graphs(self) -> None:
        if self.replayer is not None:
            self.replayer.close()
        self.replayer = None

    def _admit(
        self, module: Any, arguments: Arguments, needs: Needs, caller: Caller, compiler: object
    ) -> Admitted | Kept:
        """Applies the rule of known code, the check, and what the head needs."""
        # Rows that fill their batch can still join other micro-batches, unless positions part them into documents.
        has_no_bounds = arguments.get("attention_mask") is None and arguments.get("position_ids") is None
        is_full = bool(caller.step) and has_no_bounds and needs.implied_mask is None
        structure, call = self.structure(), self._call_of(arguments, needs, is_full)
        if call is None:
            return _OTHER_INPUTS
        inside = structure.unknown()
        if (kept := self._by_rule(module, structure, call, needs, caller, inside)) is not None:
            return kept
        support = self.check(module, structure, call)
        if is_full and support.unshared:  # Only a causal model is sure not to make a mask of its ids.
            return _OTHER_INPUTS
        if (method := support.method) is None:
            return Kept(f", because {support.reason}", warns=True)
        if support.cache and not module.training and upstream.is_replica(module):  # It could give no stand-in.
            return _OTHER_INPUTS

        rows, context_mask = _on_host(call, needs)
        if (kept := refusal(rows, needs, method, structure.steady_width)) is not None:
            return kept
        setting = Setting(
            call.inputs.device,
            module.training,
            is_auto=self.options.method == "auto",
            is_compiled=compiler is not None or structure.has_compiled_layers(module),
            # DDP and ZeRO take a weight's gradient once a step, and a reentrant checkpoint gives it once a pass.
            may_cut=method.name != "groups" or not is_in_group() or not structure.checkpoints_reentrantly(),
        )
        if not is_scratch(module) and self._may_share(structure, support, call, rows, setting, bool(inside)):
            setting = setting._replace(may_share=True)
        if self.options.cuda_graphs or caller.cuda_graphs:
            setting = setting._replace(may_replay=self._may_replay(module, structure, call, method, setting))
        elif self._why_eager is None and module.training:
            self._why_eager = _replay_obstacle(module, structure, call, method, setting)
        call, unknown = call.without_cache() if support.cache else call, needs.unknown or inside
        return Admitted(call, rows, context_mask, method, setting, support.cache, structure.steady_width, unknown)

    def _call_of(self, arguments: Arguments, needs: Needs, is_full: bool) -> Call | None:
        """Sorts the arguments, with the mask that they imply. None if only the stock backbone can run them."""
        if arguments.get("use_cache") if needs.wants_cache is None else needs.wants_cache:
            return None
        if is_full and isinstance(ids := arguments.get("input_ids"), torch.Tensor):
            arguments = arguments | {"attention_mask": torch.ones_like(ids)}
        elif arguments.get("attention_mask") is None:
            arguments = arguments | {"attention_mask": needs.implied_mask}
        return call_of(arguments, self.module.config)

    def _by_rule(
        self, module: nn.Module, structure: Structure, call: Call, needs: Needs, caller: Caller, inside: str
    ) -> Kept | None:
        """Keeps the padding for a head that needs it, and for unknown code unless the user has vouched for that."""
        if needs.refusal:
            return Kept(needs.refusal)
        if inside and structure.has_row_hooks():
            return Kept(" in calls that give its layers an argument for each row", warns=True)
        # Ranks that share weights must all make the check's passes, also if one of them has a hook.
        if structure.is_sharded and not structure.has_unknown_classes:
            structure.support(module, self.stock, call, self.options.method)
        unknown = inside or ("" if needs.is_admitted else needs.unknown)
        if not unknown or self.options.force or caller.force:
            return None
        return self._keep_for(unknown, call, bool(inside) or needs.is_worth_a_warning)

    def check(self, module: nn.Module, structure: Structure, call: Call) -> Support:
        """Gives the check's verdict. It raises if the user has named a method that cannot serve."""
        support = self.support = structure.support(module, self.stock, call, wanted := self.options.method)
        if support.method is None and wanted != "auto":
            raise ValueError(f'method="{wanted}" cannot serve {self.name}: {support.reason}. Use method="auto".')
        return support

    def _keep_for(self, unknown: str, call: Call, warns: bool) -> Kept:
        """Says once, at the first batch that has padding to speak of, what was unknown and what that costs."""
        kept = Kept(f", because fastbatch does not know {unknown}", remedy=IF_IT_IGNORES_PADDING)
        share = 1 - int(call.mask.count_nonzero()) / call.mask.numel() if warns and kept.why not in self.said else 0
        if share >= LEAST_SAVING:
            self.said.add(kept.why)
            self.warn_once(f"{self.name} keeps its padding, {share:.0%} of this batch's tokens{kept}.")
        return kept

    def _may_share(
        self, structure: Structure, support: Support, call: Call, rows: Rows, setting: Setting, is_forced: bool
    ) -> bool:
        """Whether rows may share their prefixes. If some are equal and may not, it logs why."""
        if not self.options.share_prefixes or support.unshared == NOT_CAUSAL or support.method is None:
            return False
        floats = [name for name, x in call.tokens.items() if x.is_floating_point() and name != "attention_mask"]
        # Equal embeddings can come from different weights or images, each of which needs its own gradient.
        is_lookup = floats == ["inputs_embeds"] and "input_ids" in rows.inputs and not is_forced
        obstacle = support.unshared
        if not obstacle and floats and not is_lookup:
            obstacle = f"it is given {floats[0]} as floats, which may hold more than the tokens"
        elif not obstacle and any(structure.active_noise()):
            obstacle = _NOISE
        may_miss = (obstacle or len(rows.inputs) > 1 or not rows.mask[:, 0].all()) and obstacle not in self.said
        if may_miss and (missed := missed_sharing(rows, support.method, setting, bool(obstacle))):
            self.said.add(obstacle)
            cause = without_noise(self.module, structure.active_noise()) if obstacle == _NOISE else obstacle
            share, why = missed[0], ". Also, ".join(filter(None, [cause, missed[1]]))
            if not is_in_group() or not torch.distributed.get_rank():
                tokens = f"{share:.0%} of a batch's tokens repeat a prefix of another row"
                log_line(f"fastbatch: {tokens}. {self.name} computes them for each row, because {why}.")
        return not obstacle

    def _may_replay(self, module: Any, structure: Structure, call: Call, method: Method, setting: Setting) -> bool:
        """Whether graphs may run such calls. If not, it says why."""
        if obstacle := _replay_obstacle(module, structure, call, method, setting):
            self._say_eager(obstacle)
            return False
        self.replayer = self.replayer or Replayer(structure.modules, structure.settings, self._say_eager)
        return not self.replayer.ending and not is_scratch(module)

    def would_replay(self, tokens: float) -> bool:
        """Whether asking for graphs would replay training passes of so many tokens."""
        method = self.support and self.support.method
        return self._why_eager == "" and isinstance(method, Flat) and method.is_set_by_host(tokens)

    def _say_eager(self, reason: str) -> None:
        self.warn_once(f"{self.name} runs eagerly, and not from CUDA graphs, because {reason}.")

    def _kind(self, batch: Admitted | None) -> tuple[object, ...]:
        """Gives all that a pass's outputs depend on, but for its rows and the weights."""
        if batch is None or self._structure is None:
            return (self,)
        call, state = batch.call, (torch.is_grad_enabled(), self._structure.settings())
        return self, state, call.kind, repr(call.options), autocast_of(call.inputs.device)

    def _run_line(self, module: nn.Module, compiler: object, batch: Admitted, planned: Plan) -> Line:
        runner = CompiledRunner(compiler) if batch.setting.is_compiled else Runner()
        if planned.layout.is_replayed and self.replayer is not None:
            runner = self.replayer
        self._count_pass(module, {"computed": planned.computed, "shared": planned.shared})
        return runner.run(Job(module, self.stock, batch.method, batch.call, planned.layout, batch.context_mask))

    def _run_padded(self, module: nn.Module, arguments: Arguments, kept: Kept, compiler: object) -> Any:
        if kept.warns:
            self.warn_once(f"{self.name} keeps its padding{kept}.")
        self._count_pass(module, dict.fromkeys(["padded", "computed", kept], tokens_in(arguments)))
        if kept.is_for_rows and self.support and self.support.cache and upstream.is_replica(module):
            arguments = arguments | {"use_cache": False}  # nn.DataParallel needs the fields of an unpadded replica.
        return run_under(compiler, self.stock, module, **arguments)

    def _scatter(self, module: nn.Module, line: Line, batch: Admitted, needs: Needs) -> Any:
        """Gives the outputs their padded shapes and, if unknown code gets them, the guard."""
        guard = guarded(left_out(batch.rows, batch.method), self.name, batch.unknown) if batch.unknown else None
        if guard and needs.is_admitted and not line.output[0].requires_grad:  # Under a head that alone trains.
            hidden = line.output[0]
            line = line._replace(output=with_tensors(line.output, [hidden], [hidden.detach().requires_grad_()]))
        self.count(module, {"padded": batch.rows.mask.size})
        output = batch.method.scatter(module, line, guard)
        if batch.cache and not upstream.is_replica(module):  # nn.DataParallel cannot join the stand-ins.
            output = with_fields(output, **{batch.cache: NoCache()})
        return output

    def _count_pass(self, module: nn.Module, tokens: dict[object, int]) -> None:
        self.count(module, tokens | {"passes": 1, "passes_with_gradients": int(torch.is_grad_enabled())})

    def put_on(self) -> bool:
        for patch in self._structure.inner_patches if self._structure else ():
            patch.put_on()
        return super().put_on()

    def remove(self) -> None:
        for patch in self._structure.inner_patches if self._structure else ():
            patch.remove()
        super().remove()

    def may_share(self) -> bool:
        """Whether nothing is known to keep the next pass from sharing prefixes."""
        if not self.options.share_prefixes or (self.support is not None and self.support.unshared):
            return False
        return not any(self.structure().active_noise())


def _replay_obstacle(module: nn.Module, structure: Structure, call: Call, method: Method, setting: Setting) -> str:
    is_embedded = method.embeds_padded or "inputs_embeds" in call.tokens
    needs_gradient = (setting.training and is_embedded) or any(x.requires_grad for x in call.tokens.values())
    flat = method if isinstance(method, Flat) and method.mixers is None else None
    has_kernel = flat is not None and flat.has_kernel(call.mask.shape[1], setting.training)
    obstacles = {
        "it is not on a CUDA device": setting.device.type not in cuda.DEVICES,
        "it is compiled": setting.is_compiled,
        "nn.DataParallel spreads it over several devices": upstream.is_replica(module),
        'it runs in "groups", or has layers that need whole rows': flat is None,
        "no variable-length kernel serves its attention": not has_kernel,
        "its inputs may need a gradient": needs_gradient,
    }
    return next((text for text, holds in obstacles.items() if holds), "") or structure.replay_obstacle()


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
