"""Running one of transformers' heads, and telling its backbone which places it reads. Any other head is watched."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad

from fastbatch._core.arguments import Array
from fastbatch.collators.settings import IGNORED_LABEL
from fastbatch.common.nested import tensors_in
from fastbatch.models.call import Arguments, is_padding_mask, is_plain
from fastbatch.models.compiling import (
    VaryingSizes,
    is_tracing,
    only_callees_compiled,
    present_compiler,
    run_under,
    uncompiled,
)
from fastbatch.models.head_rules import HeadCode, is_encoder_decoder, rule_of
from fastbatch.models.kinds import backbones_of, rounding_of, shifts_labels
from fastbatch.models.layout import to_host
from fastbatch.models.logits import LabelledOnly, OnceForEachToken, decoder_inputs, implied_mask, places_read
from fastbatch.models.outputs import agree, with_fields
from fastbatch.models.patch import ForwardPatch
from fastbatch.models.probe import made_up_ids
from fastbatch.models.reading import LOSS_ONLY, Reading
from fastbatch.models.restore import Format1Record
from fastbatch.models.scratch import scratch
from fastbatch.models.view import View

Answers = TokenLabels = Format1Record

_CHECKED_WIDTH = 6
_OF_TEXT = "input_ids", "attention_mask", "position_ids", "mm_token_type_ids", "labels", "shift_labels"


class _HeadCall(NamedTuple):
    """The stock `forward`'s arguments, what its backbones are told, and what is done to its output."""

    arguments: Arguments
    reading: Reading | None = None
    encoder_reading: Reading | None = None
    finish: Callable[[Any], Any] | None = None
    # The places that reach the head, if not all do.
    picked: Array | None = None


class StockHead(ForwardPatch):
    role = "head"

    def __init__(self, module: Any, method: str, keep_logits: bool) -> None:
        self.rule, self._method, self.keep_logits = rule_of(module), method, keep_logits
        self.has_vocabulary = self.rule == "labels" and module.get_output_embeddings() is not None
        self._shifts, self._has_encoder = shifts_labels(module), is_encoder_decoder(module)
        super().__init__(module)

    def forget(self) -> None:
        super().forget()
        self._code: HeadCode | None = None
        self._sizes = VaryingSizes()
        # For each kind of call, whether the head gives its stock loss from the labelled places alone.
        self._can_skip: dict[object, bool] = {}

    def options(self) -> dict[str, object]:
        return {"method": self._method, "keep_logits": self.keep_logits}

    def explain(self) -> None:
        name = type(self.module).__name__
        if self.rule == "answers":
            self.warn_once(
                f'{name} keeps its padding, because its softmax reads padded places. fb.unpad(model, method="flat") or '
                '"groups" leaves them out, which changes the loss to what each row has alone.'
                if self._method == "auto"
                else f"{name} now leaves padded places out of its softmax. Each row has the loss that it has alone, "
                "which is lower than the stock model's on a padded batch."
            )

    @only_callees_compiled
    def run(self, module: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> Any:
        args, call = self._prepare(module, args, kwargs)
        if (compiler := present_compiler()) is None:
            return _finish(call, self.stock(self._projecting_once(module, call), *args, **call.arguments))
        self._mark(call.arguments)
        # transformers' decorators give head and backbone one function, and so one limit on their graphs.
        return _finish(call, run_under(compiler, self.stock, module, *args, **call.arguments))

    def _projecting_once(self, module: Any, call: _HeadCall) -> Any:
        """Where nothing but a stock causal head comes between the backbone and the vocabulary."""
        name = self._code and self._code.projection
        if not name or not self._shifts or call.reading is None or not call.reading.is_known:
            return module
        return View(module, **{name: OnceForEachToken(getattr(module, name), reading=call.reading, picked=call.picked)})

    @uncompiled
    def _mark(self, arguments: Arguments) -> None:
        """Or the head would be compiled for each width, though the backbone's line has few sizes."""
        self._sizes.mark(arguments)

    @uncompiled
    def _prepare(
        self, module: Any, args: tuple[object, ...], kwargs: Arguments
    ) -> tuple[tuple[object, ...], _HeadCall]:
        loss_only, arguments = kwargs.pop(LOSS_ONLY, False), self.by_name(args, kwargs)
        code = self._present_code()
        if arguments is None or is_tracing() or not code.has_stock_forward:
            return args, _HeadCall(kwargs)
        as_dict = arguments.get("return_dict")
        as_dict = getattr(module.config, "return_dict", True) if as_dict is None else as_dict
        # We find the outputs to watch by their names and shapes, which these two change.
        is_whole = isinstance(keep := arguments.get("logits_to_keep", 0), int) and not keep
        is_known = bool(code.is_stock and not code.is_observed and as_dict and is_whole)
        # TRL's fused head returns values at labelled places alone.
        loss_only = code.is_stock and not code.is_observed and (loss_only or bool(arguments.get("fused_lm_head")))
        reading = Reading(is_known=is_known, loss_only=loss_only)
        if not self._has_encoder and isinstance(ids := arguments.get("input_ids"), torch.Tensor):
            reading.ids = ids
            reading.is_text_only = code.is_stock and not code.is_observed and _is_text_only(arguments)
        if self.rule == "labels":
            may_skip = as_dict and is_whole and self._wants_no_logits(module, arguments, loss_only)
            skips = bool(may_skip and self._can_skip_logits(module, arguments))
            return (), self._by_labels(module, arguments, reading, skips)
        if not is_padding_mask(mask := arguments.get("attention_mask")):
            return args, _HeadCall(kwargs)
        arguments["attention_mask"] = reading.on(mask)
        if self.rule == "answers":
            # The stock softmax runs over padded places too, so its gradient cannot be had without computing them.
            reading.needs_padding, reading.is_known = self._method == "auto", reading.is_known and not self._has_encoder
            if reading.needs_padding:
                return (), _HeadCall(arguments)
            return (), _among_real_tokens(arguments, reading, as_dict)
        self._note_pooled_places(module, arguments, reading)
        return (), _HeadCall(arguments, reading)

    def _present_code(self) -> HeadCode:
        before = self._code
        if before is not None and not before.has_changed():
            return before
        code = self._code = HeadCode(self.module, self.rule, self.earlier)
        if before is not None and code.checked != before.checked:
            # A check on one rank alone would wait for ever.
            self._can_skip = dict.fromkeys(self._can_skip, False) if before.is_sharded else {}
        return code

    def _note_pooled_places(self, module: Any, arguments: Arguments, reading: Reading) -> None:
        ids = arguments.get("input_ids")
        pad_id = module.config.get_text_config().pad_token_id if self.rule == "last token" else None
        mask, *fetched = to_host(
            arguments["attention_mask"], *[] if ids is None or self.rule != "last token" else [ids]
        )
        reading.mask, reading.host_ids = mask != 0, next(iter(fetched), None)
        reading.remedy = "Pad on the right" if self.rule == "first token" else "Pad with the config's pad_token_id"
        places = reading.places = np.zeros_like(fetched[0] if fetched else mask, bool)
        if fetched and pad_id is not None:
            places[np.arange(len(places)), ((fetched[0] != pad_id) * np.arange(places.shape[1])).argmax(1)] = True
        else:
            places[:, -1 if self.rule == "last token" else 0] = True

    def _wants_no_logits(self, module: nn.Module, arguments: Arguments, loss_only: bool) -> bool:
        """The rule: only where the loss is known to need no more than the labelled places."""
        if any(arguments.get(name) is not None for name in ("support_ids", "score_ids")):  # More for TRL to score.
            return False
        is_asked = loss_only or (not self.keep_logits and module.training)
        has_labels = _are_token_labels(arguments.get("labels")) and arguments.get("shift_labels") is None
        mask = arguments.get("decoder_attention_mask" if self._has_encoder else "attention_mask")
        return self.has_vocabulary and is_asked and has_labels and (mask is None or isinstance(mask, torch.Tensor))

    def _by_labels(self, module: Any, arguments: Arguments, reading: Reading, skips: bool) -> _HeadCall:
        shifted, arguments = arguments.get("shift_labels"), dict(arguments)
        labels = arguments.get("labels") if shifted is None else shifted
        if labels is not None and not _are_token_labels(labels):
            return _HeadCall(arguments)
        reading.returns_places = not skips
        also = ", and also the first token after padding on the left, which a pad predicts" if self._shifts else ""
        reading.remedy = f"Give padded places the label {IGNORED_LABEL}{also}"
        name = "decoder_attention_mask" if self._has_encoder else "attention_mask"
        readings = {name: reading}
        if self._has_encoder:
            readings["attention_mask"] = Reading(
                is_known=reading.is_known, returns_places=True, loss_only=reading.loss_only
            )
        finish = picked = None
        if labels is not None:
            if (
                arguments.get(name) is None
                and (implied := self._implied_mask(module, arguments, labels, skips)) is not None
            ):
                arguments[name], reading.is_implied = implied, True
            fetched = [name for name in readings if is_padding_mask(arguments.get(name))]
            ids = [] if reading.ids is None else [reading.ids]
            on_host, *others = to_host(labels, *(arguments[name] for name in fetched), *ids)
            reading.places = places_read(on_host != IGNORED_LABEL, self._shifts and shifted is None)
            reading.host_ids = others.pop() if ids else None
            for name, mask in zip(fetched, others, strict=True):
                readings[name].mask = mask != 0
            if skips:
                if self._has_encoder and all(
                    arguments.get(f"decoder_{x}") is None for x in ("input_ids", "inputs_embeds")
                ):
                    arguments["decoder_input_ids"] = decoder_inputs(module, labels)
                only = LabelledOnly(labels, reading.places, self._shifts)
                arguments["labels"], reading.pick, finish, picked = only.labels, only.pick, only.finish, only.picked
        for name, told in readings.items():
            if isinstance(arguments.get(name), torch.Tensor):
                arguments[name] = told.on(arguments[name])
        return _HeadCall(arguments, reading, readings["attention_mask"] if self._has_encoder else None, finish, picked)

    def _implied_mask(
        self, module: Any, arguments: Arguments, labels: torch.Tensor, skips: bool
    ) -> torch.Tensor | None:
        """A decoder's rows end with their labels. Any other backbone needs a mask only to be told what to pick."""
        ids, embeds = arguments.get("decoder_input_ids"), arguments.get("decoder_inputs_embeds")
        if self._has_encoder and embeds is None and (ids is None or ids.shape == labels.shape):
            return implied_mask(labels, ids, getattr(module.config, "pad_token_id", None))
        return torch.ones_like(labels) if skips else None

    def _can_skip_logits(self, module: Any, arguments: Arguments) -> bool:
        options = {name: value for name, value in arguments.items() if is_plain(value)}
        kind = frozenset((name, value is not False) for name, value in options.items())
        if kind not in self._can_skip:
            with scratch(module, arguments["labels"].device) as model:
                self._can_skip[kind] = self._check_skipping(model, options, arguments)
            if not self._can_skip[kind] and not self.keep_logits:
                name = type(module).__name__
                self.warn_once(f"{name} keeps its logits, because its loss is not the same from the labels alone.")
        return self._can_skip[kind]

    def _check_skipping(self, model: Any, options: Arguments, given: Arguments) -> bool:
        """On made-up rows without padding."""
        device = given["labels"].device
        try:
            ids = made_up_ids(backbones_of(model)[-1], (2, _CHECKED_WIDTH)).to(device)
            labels = ids.flip(1).where(torch.arange(ids.numel(), device=device).view_as(ids) % 4 == 0, IGNORED_LABEL)
            arguments = options | {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
            if (main := model.main_input_name) != "input_ids":  # Speech or an image, which only a real row has.
                arguments = options | {main: given[main][:1], "labels": labels[:1]}
            if self._has_encoder:
                arguments["decoder_attention_mask"] = torch.ones_like(arguments["labels"])
            expected, call = self.stock(model, **arguments), self._by_labels(model, arguments, Reading(), skips=True)
            output = _finish(call, self.stock(model, **call.arguments))
            pairs = zip(tensors_in(output), tensors_in(expected, skip="logits"), strict=True)
            tolerance = max(1e-5, rounding_of(model, device))
            return "loss" in output and all(agree(a, b, tolerance) for (_, a), (_, b) in pairs)
        except (RuntimeError, ValueError, TypeError, IndexError, KeyError, AttributeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return False


def _is_text_only(arguments: Arguments) -> bool:
    return all(name in _OF_TEXT or value is None or is_plain(value) for name, value in arguments.items())


def _are_token_labels(labels: object) -> bool:
    return is_padding_mask(labels) and not labels.is_floating_point()


@uncompiled
def _finish(call: _HeadCall, output: Any) -> Any:
    if call.finish is not None:
        output = call.finish(output)
    for reading, of_encoder in ((call.reading, False), (call.encoder_reading, True)):
        if reading is not None and reading.look is not None:
            fields = {name: value for name, value in output.items() if name.startswith("encoder_") == of_encoder}
            output, reading.look = with_fields(output, **reading.look.watched(fields)), None
    return output


def _among_real_tokens(arguments: Arguments, reading: Reading, as_dict: bool) -> _HeadCall:
    """For question answering: each row's loss as it is alone."""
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
        return output if as_dict else output.to_tuple()

    unanswered = arguments | {"start_positions": None, "end_positions": None, "return_dict": True}
    return _HeadCall(unanswered, reading, finish=finish)
