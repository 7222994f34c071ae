"""The method "flat": all rows as one line, with attention kept inside each."""

from dataclasses import dataclass
from typing import Any

import torch

from fastbatch.models.call import Call, Unsupported
from fastbatch.models.kinds import has_pooler
from fastbatch.models.ladder import on_ladder
from fastbatch.models.layout import (
    ONE_GROUP,
    Costs,
    Group,
    Grouping,
    HostMask,
    Layout,
    group_rows,
    lay_out,
    slots_and_pairs,
)
from fastbatch.models.line_mask import flat_config
from fastbatch.models.method import Method, Passes, Setting
from fastbatch.models.outputs import with_fields
from fastbatch.models.view import View

# Copying the line into padded groups and back costs as much as so many groups, and so many pairs for each slot.
_COPY_IN_GROUPS, _SLOT_IN_PAIRS = 2, 64
# Rows of one length lie side by side in the line, so such groups need no copy.
_EQUAL_ROWS = Costs(group=1, slot=2, pair=0)


@dataclass(frozen=True)
class Flat(Method):
    name = "flat"
    # Whether variable-length kernels passed the check.
    use_kernel: bool
    # Without flash attention none takes dropout, or a row that is wider than a sliding window.
    trains_by_kernel: bool
    widest_by_kernel: int | None = None

    def lay_out(self, mask: HostMask, setting: Setting) -> Layout | None:
        prices, device = self.prices, setting.device
        # Elsewhere a call costs far more than the padding that a group would spare attention.
        has_groups = device.type == "cpu" and not setting.is_compiled and not self.use_kernel
        if (grouping := self._grouping(mask) if has_groups else group_rows(mask, self.margin, ONE_GROUP)) is None:
            return None
        if setting.is_compiled:
            return on_ladder(grouping, device)
        is_short = has_groups and self._is_short(grouping.shapes, setting.training)
        if setting.is_auto and not is_short and not self._has_kernel(grouping, setting.training):
            pairs, gathers = _attention_work(grouping.shapes) if has_groups else (mask.size * mask.shape[1], 1)
            if not prices.is_no_loss(prices.seconds(grouping.tokens, pairs, gathers=gathers), mask.shape):
                return None
        return lay_out(grouping, device, has_groups)

    def _has_kernel(self, grouping: Grouping, training: bool) -> bool:
        fits = self.widest_by_kernel is None or grouping.shapes[0].width <= self.widest_by_kernel
        return self.use_kernel and fits and not grouping.has_gaps and (self.trains_by_kernel or not training)

    def _grouping(self, mask: HostMask) -> Grouping | None:
        """The cheaper of a few padded groups, and one for each length."""
        pair = self.prices.pair
        padded = group_rows(mask, self.margin, Costs(self.prices.gather, _SLOT_IN_PAIRS * pair, pair))
        equal = padded and group_rows(mask, self.margin, _EQUAL_ROWS)
        return equal if padded and equal and self._cost(equal.shapes) < self._cost(padded.shapes) else padded

    def _cost(self, shapes: tuple[Group, ...]) -> float:
        """Of attention over these groups."""
        pairs, gathers = _attention_work(shapes)
        return gathers * self.prices.gather + pairs * self.prices.pair

    def _is_short(self, shapes: tuple[Group, ...], training: bool) -> bool:
        """Whether attention is cheapest over the whole line, under a mask.

        NaN gets through a mask. That is harmless only in training, where it spoils the whole step anyway.
        """
        is_cheaper = sum(group.tokens for group in shapes) ** 2 * self.prices.pair <= self._cost(shapes)
        return training and is_cheaper and all(group.real == group.tokens for group in shapes)

    def computed(self, layout: Layout) -> int:
        return len(layout.gather_index)

    def passes(self, backbone: Any, call: Call, layout: Layout, context_mask: HostMask | None = None) -> Passes:
        line = {name: layout.gather(value)[None] for name, value in self.padded_inputs(backbone, call).items()}
        arguments = Call(line, {}, call.options).arguments()
        config = flat_config(
            backbone.config,
            layout=layout,
            padded_mask=call.mask,
            use_kernel=self.use_kernel and not layout.has_gaps,
            as_one_row=layout.groups is not None and self._is_short(layout.groups.shapes, backbone.training),
            passed=tuple(arguments),
        )
        changes: dict[str, object] = {"config": config, "warn_if_padding_and_no_attention_mask": _say_nothing}
        if has_pooler(backbone):  # It would take the line for one row, so it runs afterwards.
            changes["pooler"] = None
        return Passes(View(backbone, **changes), [arguments])

    def scatter(self, layout: Layout, name: str, parts: list[torch.Tensor]) -> torch.Tensor:
        (line,), tokens = parts, len(layout.gather_index)
        if line.ndim > 2 and line.shape[:2] == (1, tokens):
            return layout.scatter(line.squeeze(0))
        if "router" in name and len(line) == tokens:
            return layout.scatter(line).flatten(0, 1)
        raise Unsupported(f"its output {name} has no entry for each token")

    def output(self, backbone: Any, layout: Layout, outputs: list[Any]) -> Any:
        output = super().output(backbone, layout, outputs)
        if not has_pooler(backbone):
            return output
        hidden, activation = output.last_hidden_state, getattr(backbone, "pooler_activation", None)
        pooled = backbone.pooler(hidden) if activation is None else activation(backbone.pooler(hidden[:, 0]))
        return with_fields(output, pooler_output=pooled)


def _attention_work(shapes: tuple[Group, ...]) -> tuple[int, int]:
    """The pairs and the gathers that attention over these groups costs."""
    slots, pairs = slots_and_pairs(shapes)
    copies = slots != sum(group.tokens for group in shapes)
    return pairs + copies * slots * _SLOT_IN_PAIRS, len(shapes) + copies * _COPY_IN_GROUPS


def _say_nothing(*_: object) -> None:
    """The line has no mask, so some models would wait for the device to search it for a pad, and warn of one."""
