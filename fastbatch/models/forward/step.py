"""One pass of a backbone for several micro-batches, each of which keeps its own head, loss and backward call.

The first call runs the pass, and each call gets the part whose rows are equal to its own. All but the last micro-batch
get their parts from leaves, which collect gradients. The last one's backward call takes those through the backbone.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from fastbatch._core.arguments import Array
from fastbatch.common.nested import distinct_tensors, with_tensors
from fastbatch.models.forward.plan import Admitted, Plan, Rows, plan
from fastbatch.models.known.upstream import ADAPTER_SETTINGS
from fastbatch.models.layout.line import to_device, to_host
from fastbatch.models.running.method import BY_ROW, Line

# A text's inputs for each token, and the same text of each micro-batch. Texts that one backbone takes may share a list.
Text = Mapping[str, torch.Tensor]
Column = Sequence[Sequence[Text]]


class _Part(NamedTuple):
    """One text of one micro-batch, among a column's rows."""

    batch: int
    start: int
    stop: int
    width: int


class _Joined:
    """A column's rows on the host, padded on the right to one width, which changes no token's position."""

    def __init__(self, column: Column) -> None:
        texts = [(number, text) for number, batch in enumerate(column) for text in batch]
        names = sorted(set.intersection(*(set(text) for _, text in texts)))
        arrays = iter(to_host(*(text[name] for _, text in texts for name in names)))
        shapes = np.array([text["input_ids"].shape for _, text in texts])
        self.inputs = {name: np.zeros((shapes[:, 0].sum(), shapes[:, 1].max()), np.int64) for name in names}
        self.parts: list[_Part] = []
        for (number, _), (rows, width), stop in zip(
            texts, shapes.tolist(), shapes[:, 0].cumsum().tolist(), strict=True
        ):
            self.parts.append(_Part(number, stop - rows, stop, width))
            for name in names:
                self.inputs[name][stop - rows : stop, :width] = next(arrays)

    def has(self, start: int, rows: Rows) -> bool:
        """Whether these rows begin there."""
        (count, width), mask = rows.mask.shape, self.inputs["attention_mask"]
        place = np.s_[start : start + count, :width]
        if not np.array_equal(mask[place] != 0, rows.mask) or mask[place[0], width:].any():
            return False
        return all(
            name in self.inputs and np.array_equal(self.inputs[name][place], x) for name, x in rows.inputs.items()
        )

    def like(self, first: Admitted, parts: list[_Part]) -> Admitted:
        """Makes the call that the backbone would get if these parts were one batch. Its tensors come in `on_device`."""
        place = np.s_[parts[0].start : parts[-1].stop, : max(part.width for part in parts)]
        inputs = {name: np.ascontiguousarray(self.inputs[name][place]) for name in first.rows.inputs}
        call = replace(first.call, part_shapes=tuple((part.stop - part.start, part.width) for part in parts))
        rows, setting = Rows(self.inputs["attention_mask"][place] != 0, inputs), first.setting._replace(is_joined=True)
        return first._replace(call=call, rows=rows, setting=setting)


def _on_device(joined: Admitted) -> Admitted:
    (mask, inputs), like = joined.rows, joined.call.tokens
    stacked = to_device(np.stack([inputs.get(name, mask) for name in like], dtype=np.int64), joined.call.inputs.device)
    tokens = {name: values.to(like[name].dtype) for name, values in zip(like, stacked, strict=True)}
    return joined._replace(call=replace(joined.call, tokens=tokens))


class _WithEarlier(torch.autograd.Function):
    """Hands a line on as it is, and adds the gradients that the earlier micro-batches left."""

    @staticmethod
    def forward(ctx: Any, leaves: list[torch.Tensor], *line: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.leaves = leaves
        ctx.set_materialize_grads(False)
        return tuple(values.view_as(values) for values in line)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        sums = [
            own if x is None else x if own is None else own + x
            for own, x in zip(gradients, _taken(ctx.leaves), strict=True)
        ]
        return None, *sums


_with_earlier: Callable[..., Any] = _WithEarlier.apply


def _taken(leaves: list[torch.Tensor]) -> list[torch.Tensor | None]:
    gradients = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    return gradients


# An object, the name of an attribute, and a value for it.
_Switch = tuple[object, str, object]


def _switches_of(backbone: torch.nn.Module) -> list[_Switch]:
    """Notes what a backward pass depends on, and a user's loss may switch: modes, adapters, and which weights train."""
    names = "training", *ADAPTER_SETTINGS
    held = [(part, name, copy(vars(part)[name])) for part in backbone.modules() for name in names if name in vars(part)]
    return [*held, *((weight, "requires_grad", weight.requires_grad) for weight in backbone.parameters())]


def _set(switches: list[_Switch]) -> list[_Switch]:
    """Sets the switches, and returns those that undo it."""
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in switches]
    for owner, name, value in switches:
        setattr(owner, name, value)
    return before


class _Pass:
    """What a backbone gave for some parts, until the last of their micro-batches has ended."""

    def __init__(self, kind: Any, column: _Joined, parts: list[_Part], line: Line, tokens: Array | None) -> None:
        self.kind, self.column, self.parts, self._line, self._tokens = kind, column, parts, line, tokens
        self.trained = [values for values in distinct_tensors(line.output) if values.requires_grad]
        self._leaves = [values.detach().requires_grad_() for values in self.trained]
        self.is_handed_on, self.switches = False, list[_Switch]()

    def part(self, start: int, shape: tuple[int, ...], batch: int) -> tuple[Line, Array | None]:
        """Gives the line with the entries of these rows, and each of their places' token if rows share tokens."""
        values = self._leaves
        if values and batch == self.parts[-1].batch:
            values, self.is_handed_on = _with_earlier(self._leaves, *self.trained), True
        output = with_tensors(self._line.output, self.trained, values)
        place = np.s_[start - self.parts[0].start : start - self.parts[0].start + shape[0], : shape[1]]
        if BY_ROW in output:
            output[BY_ROW] = output[BY_ROW][place[0]]
        tokens = None if self._tokens is None else self._tokens[place]
        return self._line._replace(output=output, entries=self._line.entries[place]), tokens

    def has_gradients_left(self) -> bool:
        return any(leaf.grad is not None for leaf in self._leaves)

    def send_gradients(self) -> None:
        """Takes the gradients through the backbone, where the last micro-batch will not."""
        if pairs := [(x, y) for x, y in zip(self.trained, _taken(self._leaves), strict=True) if y is not None]:
            before = _set(self.switches)
            try:
                with torch.autocast(pairs[0][0].device.type, enabled=False):
                    torch.autograd.backward([values for values, _ in pairs], [gradient for _, gradient in pairs])
            finally:
                _set(before)


class Step:
    """The micro-batches that a trainer is about to run. With `is_forced`, a user's code may run between them."""

    def __init__(self, is_forced: bool) -> None:
        self._is_forced = is_forced
        # FSDP frees the weights that a head and its backbone keep together after each micro-batch. For each such
        # unit: what gathers it for a later micro-batch's head, and the hook that does so for the pass's backward.
        self.units: list[tuple[Callable[[], object], Callable[..., Any]]] | None = []
        self._columns: list[_Joined] = []
        self._passes: list[_Pass] = []
        self._served: set[tuple[object, _Joined, int]] = set()
        self._batch = self._left = self._bound = 0
        self._agreed: Callable[[int], int] | None = None
        # For the log: the bound for one pass a step, whether any call was found ahead, and what kept rows apart.
        self.wanted_bound, self.was_found, self.why_apart = 0, False, ""

    def expect(self, columns: list[Column], bound: int, agreed: Callable[[int], int] | None = None) -> None:
        """Begins a run of micro-batches, whose passes may hold `bound` tokens.

        Ranks that share weights must make the same passes. For those, `agreed` gives the least of their numbers.
        """
        self._columns, self._passes, self._served = list(map(_Joined, columns)), [], set()
        self._batch, self._left, self._bound, self._agreed = 0, len(columns[0]) if columns else 0, bound, agreed

    def __bool__(self) -> bool:
        """Whether a micro-batch that was expected is under way."""
        return self._batch < self._left

    def advance(self, may_send: bool, stops: bool) -> None:
        """Ends a micro-batch, or with `stops` all. `may_send` is False if ranks have averaged this step's gradients."""
        ended = [made for made in self._passes if stops or made.parts[-1].batch <= self._batch]
        self._passes, self._batch = [made for made in self._passes if made not in ended], self._batch + 1
        for made in filter(_Pass.has_gradients_left, ended):
            if not may_send:
                raise RuntimeError(
                    "The step's last micro-batch made no backward pass through the model, so the others' gradients "
                    "cannot reach all ranks. Keep the micro-batches apart by fb.attach(trainer, pass_tokens=0)."
                )
            made.send_gradients()

    def part_for(
        self, call: Admitted | None, kind_now: Callable[[], tuple[Any, ...]], run: Callable[[Admitted, Plan], Line]
    ) -> tuple[Line, Array | None] | None:
        """Gives a call its part of a pass, which it runs if need be. None for a call that must run by itself.

        A part is served only to a call of the kind that made it. That begins with the backbone's patch.
        """
        agreed, kind = self._agreed or int, kind_now()  # A rank that shares no weights agrees with itself.
        column, first = (call and self._find(call, kind)) or (None, None)
        stop = first.start + len(call.rows.mask) if call and first else 0
        made = next((x for x in self._passes if first in x.parts and (x.kind, x.column) == (kind, column)), None)
        if not agreed(made is not None):
            if self._agreed is None and torch.is_grad_enabled():
                self._send_ahead(kind[0])
            cuts = self._cuts(call, column, first) if call and column and first and made is None else None
            if not (batches := agreed(self._batches_that_fit(cuts, first) if cuts and first else 0)):
                return None
            assert cuts and column
            parts, joined, planned = cuts(batches)
            if planned is None or parts[-1].stop <= stop:
                return None
            line = run(_on_device(joined), planned)
            self._passes.append(made := _Pass(kind := kind_now(), column, parts, line, planned.tokens))
            for (_, hook), values in product(self.units or (), made.trained):
                values.register_hook(hook)
            if self._is_forced and torch.is_grad_enabled():
                made.switches = _switches_of(kind[0].module)
        elif torch.is_grad_enabled():
            for gather, _ in self.units or ():
                gather()
        assert made and call and first
        self._served.add((kind, made.column, first.start))
        return made.part(first.start, call.rows.mask.shape, self._batch)

    def _find(self, call: Admitted, kind: object) -> tuple[_Joined, _Part] | None:
        """Finds the part of this micro-batch at which the call's rows begin, unless it has been served."""
        names, (count, width) = call.call.tokens.keys() - {"attention_mask"}, call.rows.mask.shape
        if (
            call.call.context
            or call.call.ready_masks
            or call.method.margin.keeps_next
            or names != set(call.rows.inputs)
        ):
            return None
        for column in self._columns:
            parts = [part for part in column.parts if part.batch == self._batch]
            for part in parts:
                # NEFTune's noise goes by the width at which it sees a text.
                fits = not call.method.embeds_padded or (count, width) == (part.stop - part.start, part.width)
                fits = fits and part.start + count <= parts[-1].stop and (kind, column, part.start) not in self._served
                if fits and column.has(part.start, call.rows):
                    self.was_found = True
                    return column, part
        return None

    def _cuts(
        self, call: Admitted, column: _Joined, first: _Part
    ) -> Callable[[int], tuple[list[_Part], Admitted, Plan | None]]:
        @cache
        def cut(batches: int) -> tuple[list[_Part], Admitted, Plan | None]:
            parts = [part for part in column.parts if part.start >= first.start and part.batch < first.batch + batches]
            joined = column.like(call, parts)
            if joined.rows.mask.shape[1] > call.steady_width:
                self.why_apart = f"the model's rotary frequencies depend on the width past {call.steady_width:,.0f}"
                return parts, joined, None
            return parts, joined, plan(joined.rows, joined.method, joined.setting)

        return cut

    def _batches_that_fit(self, cuts: Callable[[int], tuple[object, object, Plan | None]], first: _Part) -> int:
        def is_too_large(batches: int) -> bool:
            return (planned := cuts(batches)[2]) is None or planned.held > self._bound

        left = self._left - self._batch
        if not first.start:
            if not is_too_large(left):
                return left
            self.wanted_bound = max(self.wanted_bound, getattr(cuts(left)[2], "held", 0))
        return bisect_left(range(1, left + 1), True, key=is_too_large)

    def _send_ahead(self, backbone: object) -> None:
        """Ends the passes that this micro-batch should have ended. Afterwards, DDP could not take their gradients."""
        for made in list(self._passes):
            is_due = made.parts[-1].batch == self._batch and not made.is_handed_on and made.has_gradients_left()
            if is_due and made.kind[0] is backbone:
                self._passes.remove(made)
                made.send_gradients()
