"""Running one of transformers' heads, and telling its backbones which places it reads and who gets its outputs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad

from fastbatch._core.arguments import Array
from fastbatch.collators.settings import IGNORED_LABEL
from fastbatch.common.overriding import holding
from fastbatch.models.forward.logits import LabelledOnly, OnceForEachToken, decoder_inputs, implied_mask, places_read
from fastbatch.models.forward.needs import ANY_CODE, NEEDS, Caller, Needs, Options, fetch
from fastbatch.models.forward.readers import CalledPatch, Readers
from fastbatch.models.known.call import Arguments, is_padding_mask, is_plain, setting_of, with_fields
from fastbatch.models.known.code import Snapshot, source_of, wrapped_functions
from fastbatch.models.known.head_rules import can_skip_logits, is_encoder_decoder, lone_projection, rule_of
from fastbatch.models.known.kinds import backbones_of, has_head, shifts_labels
from fastbatch.models.patching.compiling import VaryingSizes, run_under
from fastbatch.models.patching.patch import PATCH
from fastbatch.models.patching.view import View
from fastbatch.reporting.advice import PAD_ON_THE_RIGHT

_OF_TEXT = "input_ids", "attention_mask", "position_ids", "mm_token_type_ids", "labels", "shift_labels"
_DECODER_INPUTS = "input_ids", "inputs_embeds"


class _HeadCall(NamedTuple):
    """What the stock `forward` is called on and with, what its backbones are told, and what is done to its output."""

    module: Any
    arguments: Arguments
    needs: Needs
    finish: Callable[[Any], Any] | None = None


class StockHead(CalledPatch):
    role = "head"

    def __init__(self, module: Any, options: Options) -> None:
        self.rule, self._shifts, self._has_encoder = rule_of(module), shifts_labels(module), is_encoder_decoder(module)
        super().__init__(module, options)

    def forget(self) -> None:
        super().forget()
        self._readers, self._sizes = Readers(self.module), VaryingSizes()
        self._snapshot: Snapshot | None = None

    def forward(self, module: Any, arguments: Arguments, caller: Caller, compiler: object) -> Any:
        inside = self._unknown_inside()
        *encoders, last = (vars(backbone).get(PATCH) for backbone in self._backbones)
        if last in (NEEDS.get() or ()):  # A head around this one, as in Llama 4, has the labels and has spoken.
            return run_under(compiler, self.stock, module, **arguments)
        call = self._prepare(module, arguments, caller, inside, compiler is not None)
        told = {last: call.needs} | {encoder: self._of_encoder(call, caller) for encoder in encoders}
        if compiler is not None:  # Or the head would be compiled for each width, though the line has few sizes.
            self._sizes.mark(call.arguments)
        with holding(NEEDS, told):
            output = run_under(compiler, self.stock, call.module, **call.arguments)
        return output if call.finish is None else call.finish(output)

    def _of_encoder(self, call: _HeadCall, caller: Caller) -> Needs:
        """Gives an encoder's needs. The decoder reads its outputs through the mask, but the caller gets them too."""
        needs = replace(call.needs, places=None, implied_mask=None, pick=None)
        if needs.unknown or not caller.unknown:
            return needs
        is_admitted = self._trains_in_own_loop(self.module, call.arguments, caller)
        return replace(needs, unknown=caller.unknown, is_admitted=is_admitted)

    def _unknown_inside(self) -> str:
        """Names unknown code in the head, and notes what else depends on its layers."""
        if (snapshot := self._readers.snapshot()) is not self._snapshot:
            self._backbones = backbones_of(self.module)
            self._projection = lone_projection(self.module) if self._shifts else None
            # Liger's own `forward` for a model with images reads the mask at each label's place.
            has_liger = any("liger" in source_of(part) for part in wrapped_functions(self.module.forward))
            is_multimodal = has_head(self.module, "ForConditionalGeneration")
            self._can_skip = can_skip_logits(self.module) and not (has_liger and is_multimodal)
            self._snapshot = snapshot  # Last, since nn.DataParallel's other threads go on once they see it.
        return snapshot.unknown()

    def _prepare(self, module: Any, arguments: Arguments, caller: Caller, inside: str, is_compiled: bool) -> _HeadCall:
        """Applies the rule: it matters who the caller is only if it gets an output for each place."""
        config, skips = module.config, not inside and self._skips_logits(module, arguments, caller)
        has_states = setting_of("output_hidden_states", arguments, config)
        has_logits = self.rule in ("labels", "answers") and not skips and not self._is_fused(arguments)
        by_place = has_logits or has_states or setting_of("output_router_logits", arguments, config)
        reader = caller.unknown if by_place and not self._is_fused(arguments) else ""
        if reader == ANY_CODE and (has_states or has_logits):
            reader = f"the code that gets its {'hidden states' if has_states else 'logits'}"
        needs = Needs(
            unknown=inside or reader,
            is_admitted=not inside and not has_states and self._trains_in_own_loop(module, arguments, caller),
            is_worth_a_warning=bool(inside) or caller.is_worth_a_warning,
            wants_cache=bool(arguments.get("use_cache")),
            ids=arguments.get("input_ids") if not inside and not self._has_encoder and _is_text(arguments) else None,
        )
        if self.rule == "labels":
            is_plain_call = not inside and not is_compiled and not self._is_fused(arguments)
            return self._by_labels(module, dict(arguments), needs, caller.labels, skips, is_plain_call)
        if self.rule != "answers":
            return _HeadCall(module, arguments, self._with_pooled_places(module, arguments, needs))
        if self.options.method == "auto" or self._has_encoder or not is_padding_mask(arguments.get("attention_mask")):
            return _HeadCall(module, arguments, replace(needs, refusal=", because its softmax reads padded places"))
        needs = replace(needs, unknown=needs.unknown if inside or has_states else "")  # Padded logits are replaced.
        return _among_real_tokens(module, arguments, needs)

    def _trains_in_own_loop(self, module: nn.Module, arguments: Arguments, caller: Caller) -> bool:
        has_labels = arguments.get("labels") is not None
        return has_labels and not caller.is_trainer and module.training and torch.is_grad_enabled()

    def _is_fused(self, arguments: Arguments) -> bool:
        """Whether the call goes to TRL's fused head, which returns values at labelled places alone."""
        return bool(arguments.get("fused_lm_head")) and self.earlier is not None

    def _skips_logits(self, module: Any, arguments: Arguments, caller: Caller) -> bool:
        """Whether nobody wants logits, and the loss is known to need no more than those of the labelled places."""
        is_fused = self._is_fused(arguments)
        if not (is_fused or caller.takes_loss_only or (not self.options.keep_logits and module.training)):
            return False
        if not (self._can_skip or (is_fused and self._shifts)):
            if not self.options.keep_logits and module.get_output_embeddings() is not None:
                self.warn_once(f"{self.name} keeps its logits, because its loss may need those without a label.")
            return False
        is_whole = isinstance(keep := arguments.get("logits_to_keep", 0), int) and not keep
        has_more = any(arguments.get(name) is not None for name in ("shift_labels", "support_ids", "score_ids"))
        as_dict = setting_of("return_dict", arguments, module.config) is not False
        return is_whole and as_dict and not has_more and _are_token_labels(arguments.get("labels"))

    def _with_pooled_places(self, module: Any, arguments: Arguments, needs: Needs) -> Needs:
        mask, ids = arguments.get("attention_mask"), arguments.get("input_ids")
        if not isinstance(mask, torch.Tensor) or self._has_encoder:
            return needs
        places = np.zeros((mask.shape[:-1].numel(), mask.shape[-1]), bool)
        if self.rule == "first token":
            places[:, 0] = True
            return replace(needs, places=places, remedy=PAD_ON_THE_RIGHT)
        columns, pad_id = np.full(len(places), -1), module.config.get_text_config().pad_token_id
        if ids is not None and pad_id is not None and ids.shape == mask.shape:
            needs = _with_inputs_fetched(needs, arguments)
            columns = ((fetch({"": ids}, needs.fetched)[""] != pad_id) * np.arange(places.shape[1])).argmax(1)
        places[np.arange(len(places)), columns] = True
        return replace(needs, places=places, remedy="Pad with the config's pad_token_id")

    def _by_labels(
        self,
        module: Any,
        arguments: Arguments,
        needs: Needs,
        of_caller: torch.Tensor | None,
        skips: bool,
        plain_projection: bool,
    ) -> _HeadCall:
        shifted, finish, only = arguments.get("shift_labels"), None, None
        labels = next((x for x in (shifted, arguments.get("labels"), of_caller) if x is not None), None)
        if labels is not None and not _are_token_labels(labels):
            return _HeadCall(module, arguments, replace(needs, refusal=", because its labels are not one for a token"))
        if labels is not None:
            implied = self._implied_mask(module, arguments, labels)
            needs = _with_inputs_fetched(needs, arguments | {"labels": labels, "implied": implied})
            on_host = fetch({"": labels}, needs.fetched)[""]
            labelled = on_host != IGNORED_LABEL
            if implied is not None and _has_inner_pads(module, on_host, fetch({"": implied}, needs.fetched)[""]):
                implied = None
            places = places_read(labelled, self._shifts and shifted is None)
            remedy = f"Give padded places the label {IGNORED_LABEL}"
            read = places | labelled if labels is of_caller else places  # A caller may shift them or not.
            needs = replace(needs, places=read, remedy=remedy, implied_mask=implied)
            if skips:
                if self._has_encoder and all(arguments.get(f"decoder_{x}") is None for x in _DECODER_INPUTS):
                    arguments["decoder_input_ids"] = decoder_inputs(module, labels)
                only = LabelledOnly(labels, places, self._shifts)
                arguments["labels"], finish, needs = only.labels, only.finish, replace(needs, pick=only.pick)
                self._skipped(module, places.size - len(only.picked))
        if self._projection and plain_projection:
            once = OnceForEachToken(getattr(module, self._projection), only, partial(self._skipped, module))
            module, needs = View(module, **{self._projection: once}), replace(needs, pick=once.pick)
        return _HeadCall(module, arguments, needs, finish)

    def _skipped(self, module: nn.Module, places: int) -> None:
        vars(self._backbones[-1]).get(PATCH, self).count(module, {"skipped_logits": max(places, 0)})

    def _implied_mask(self, module: Any, arguments: Arguments, labels: torch.Tensor) -> torch.Tensor | None:
        """Gives the real places of a decoder that has no mask. It is causal, so they need nothing after the labels."""
        ids, embeds, mask = (arguments.get(f"decoder_{name}") for name in (*_DECODER_INPUTS, "attention_mask"))
        if not self._has_encoder or embeds is not None or mask is not None:
            return None
        is_aligned = ids is None or ids.shape == labels.shape
        return implied_mask(labels, ids, getattr(module.config, "pad_token_id", None)) if is_aligned else None


def _with_inputs_fetched(needs: Needs, arguments: Arguments) -> Needs:
    """Brings all that head and backbone need to the host, so that a batch waits for the device only once."""
    tensors = {name: x for name, x in arguments.items() if _are_token_labels(x)}
    return replace(needs, fetched=tuple(zip(tensors.values(), fetch(tensors).values(), strict=True)))


def _has_inner_pads(module: Any, labels: Array, implied: Array) -> bool:
    """Whether a gap in the labels becomes a pad among a decoder's inputs, which it may hide if it has no mask."""
    pads = (labels == IGNORED_LABEL) | (labels == getattr(module.config, "pad_token_id", None))
    return bool((pads[:, :-1] & (implied[:, 1:] != 0)).any())


def _is_text(arguments: Arguments) -> bool:
    return all(name in _OF_TEXT or value is None or is_plain(value) for name, value in arguments.items())


def _are_token_labels(labels: object) -> bool:
    return is_padding_mask(labels) and not labels.is_floating_point()


def _among_real_tokens(module: Any, arguments: Arguments, needs: Needs) -> _HeadCall:
    """Gives each row of question answering the loss that it has alone."""
    sides, real = ("start", "end"), arguments["attention_mask"].ne(0)
    answers = [arguments.get(f"{side}_positions") for side in sides]

    def finish(output: Any) -> Any:
        fields, losses = {}, []
        for side, answer in zip(sides, answers, strict=True):
            logits = output[f"{side}_logits"]
            fields[f"{side}_logits"] = logits = logits.where(real.to(logits.device), torch.finfo(logits.dtype).min)
            if answer is not None:
                # As in the stock head, an answer past the row's end is ignored.
                answer = answer.to(real.device).flatten().clamp(0, real.shape[1])
                inside = pad(real, (0, 1)).gather(1, answer[:, None]).squeeze(1)
                losses.append(cross_entropy(logits, answer.where(inside, IGNORED_LABEL).to(logits.device)))
        output = with_fields(output, **fields, loss=(losses[0] + losses[1]) / 2 if len(losses) == 2 else None)
        return output.to_tuple() if setting_of("return_dict", arguments, module.config) is False else output

    unanswered = arguments | {"start_positions": None, "end_positions": None, "return_dict": True}
    return _HeadCall(module, unanswered, needs, finish)
