"""The method "flat": all rows as one line, with attention kept inside each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fastbatch.models.attention.line_mask import flat_config
from fastbatch.models.attention.mixers import Mixers
from fastbatch.models.known.call import Call, Unsupported, with_fields
from fastbatch.models.known.kinds import has_pooler
from fastbatch.models.layout.ladder import on_ladder
from fastbatch.models.layout.line import (
    ONE_GROUP,
    Costs,
    Group,
    HostMask,
    Layout,
    Tree,
    group_rows,
    lay_out,
    slots_and_pairs,
)
from fastbatch.models.layout.window import FULL
from fastbatch.models.patching.view import View
from fastbatch.models.running.method import Line, Method, Passes, Setting
from fastbatch.planning.prefixes import LEAST_SHARED

# Copying the line into padded groups and back costs as much as so many groups, and so many pairs for each slot.
_COPY_IN_GROUPS, _SLOT_IN_PAIRS = 2, 64
# A line is replayed if by the prices the device needs at most so many times the host's seconds for it.
# On an H100, BERT gained nothing at 0.95.
REPLAYED_OVER_HOST = 0.9


@dataclass(frozen=True)
class Flat(Method):
    name = "flat"
    # Whether variable-length kernels passed the check.
    use_kernel: bool
    # Without flash attention none takes dropout, or a row that is wider than a sliding window.
    trains_by_kernel: bool
    widest_by_kernel: int | None = None
    mixers: Mixers | None = None
    # Whether calls bring their own masks over pairs, which only attention over the padded rows can follow.
    has_ready_masks: bool = False

    def lay_out(self, mask: HostMask, setting: Setting) -> Layout | None:
        prices, device, may_group = self.prices, setting.device, self._has_groups(setting)
        costs = Costs(prices.gather, _SLOT_IN_PAIRS * prices.pair, prices.pair) if may_group else ONE_GROUP
        if (grouping := group_rows(mask, self.margin, costs, with_slots=may_group)) is None:
            return None
        is_replayed = not grouping.has_gaps and self._replays(grouping.tokens, grouping.shapes[0].width, setting)
        if setting.is_compiled or is_replayed:
            return on_ladder(grouping, len(mask), device, is_replayed)
        in_groups, padded = _attention_work(grouping.shapes), (mask.size * mask.shape[1], 1)
        # A joined pass keeps its groups, since padded rows would count against its bound.
        has_groups = may_group and (setting.is_joined or self._price(*in_groups) <= self._price(*padded))
        has_kernel = not grouping.has_gaps and self.has_kernel(grouping.shapes[0].width, setting.training)
        if setting.is_auto and not setting.is_joined and not has_kernel:
            pairs, gathers = in_groups if has_groups else padded
            if not prices.is_no_loss(prices.seconds(grouping.tokens, pairs, gathers=gathers), mask.shape):
                return None
        return self._with_whole_rows(lay_out(grouping, device, has_groups), mask, device)

    def lay_out_tree(self, tree: Tree, mask: HostMask, setting: Setting) -> Layout | None:
        is_replayed = self._replays(tree.tokens, mask.shape[1], setting)
        if setting.is_compiled or is_replayed:
            return on_ladder(tree, len(mask), setting.device, is_replayed)
        prices, lengths, branches, by_branch = self.prices, mask.sum(1), tree.branches, False
        # The pairs and the gathers of attention, on the plain line and on the tree.
        plain = shared = mask.size * mask.shape[1], 1
        if self.has_kernel(int(lengths.max()), setting.training):
            plain, shared = (0, 0), (0, 1)
        elif self._has_groups(setting):
            plain, padded = (int(lengths @ lengths), 1), (shared[0], 1 + _COPY_IN_GROUPS)
            one_by_one = sum(queries * keys for queries, keys in branches), len(branches)
            by_branch = setting.is_joined or self._price(*one_by_one) <= self._price(*padded)
            shared = one_by_one if by_branch else padded
        real = int(lengths.sum())
        spared = self.spared(real - tree.tokens)
        seconds = prices.seconds(real - spared, shared[0], gathers=shared[1])
        of_line = prices.seconds(real, plain[0], gathers=plain[1])
        pays = spared >= LEAST_SHARED * real and seconds <= of_line + prices.tie
        # In a joined pass, shared tokens also make room for more micro-batches.
        makes_room = setting.is_joined and plain == (0, 0) and spared >= LEAST_SHARED * real
        if setting.is_auto and not makes_room and not (pays and prices.is_no_loss(seconds, mask.shape)):
            return None
        return self._with_whole_rows(tree.lay_out(len(mask), setting.device, by_branch), mask, setting.device)

    def spared(self, repeats: int) -> int:
        return repeats if self.mixers is None else round(repeats * (1 - self.mixers.share))

    def _with_whole_rows(self, layout: Layout, mask: HostMask, device: torch.device) -> Layout:
        return layout if self.mixers is None else layout._replace(whole_rows=self.mixers.whole_rows(mask, device))

    def _has_groups(self, setting: Setting) -> bool:
        """Whether attention runs over groups. Off a CPU, a call costs far more than the padding that they spare."""
        return setting.device.type == "cpu" and not (setting.is_compiled or self.use_kernel or self.has_ready_masks)

    def has_kernel(self, longest: int, training: bool) -> bool:
        fits = self.widest_by_kernel is None or longest <= self.widest_by_kernel
        return self.use_kernel and fits and (self.trains_by_kernel or not training)

    def is_set_by_host(self, tokens: float) -> bool:
        """Whether the host would set the pace of a pass over so many tokens."""
        return tokens * self.prices.token <= REPLAYED_OVER_HOST * self.prices.host

    def _replays(self, tokens: int, longest: int, setting: Setting) -> bool:
        """Whether a graph runs the line. A longer one would gain nothing, and would make the pools large."""
        return setting.may_replay and self.is_set_by_host(tokens) and self.has_kernel(longest, setting.training)

    def _price(self, pairs: int, gathers: int) -> float:
        return gathers * self.prices.gather + pairs * self.prices.pair

    def computed(self, layout: Layout) -> int:
        return len(layout.gather_index) if self.mixers is None else self.mixers.computed(layout)

    def held(self, layout: Layout, setting: Setting) -> int:
        has_kernel = not layout.has_gaps and self.has_kernel(layout.max_seqlen_k, setting.training)
        attends_padded = not (has_kernel or layout.groups or layout.branches)
        mixes_padded = self.mixers is not None and layout.whole_rows is None
        return layout.scatter_index.numel() if attends_padded or mixes_padded else self.computed(layout)

    def gather(self, backbone: Any, call: Call, layout: Layout, context_mask: HostMask | None = None) -> Passes:
        line = {name: layout.gather(value)[None] for name, value in self.padded_inputs(backbone, call).items()}
        arguments = Call(line, {}, call.options).arguments()
        config = flat_config(
            backbone.config,
            layout=layout,
            padded_mask=call.mask,
            use_kernel=self.use_kernel and not layout.has_gaps,
            passed=tuple(arguments),
        )
        if call.ready_masks:
            arguments["attention_mask"] = {
                name: config.line_mask(window=FULL, group_masks={}, kernels={}, ready=mask)
                for name, mask in call.ready_masks.items()
            }
        changes: dict[str, object] = {"config": config, "warn_if_padding_and_no_attention_mask": _say_nothing}
        if self.mixers is not None:
            changes |= self.mixers.layers_with_rows(backbone, layout, call.mask)
        if has_pooler(backbone):  # It would take the line for one row, so it runs afterwards.
            changes["pooler"] = None
        return Passes(View(backbone, **changes), [arguments])

    def by_token(self, layout: Layout, name: str, parts: list[torch.Tensor]) -> torch.Tensor:
        (line,), tokens = parts, len(layout.gather_index)
        if line.ndim > 2 and line.shape[:2] == (1, tokens):
            return line.squeeze(0)
        if "router" in name and len(line) == tokens:
            return line
        raise Unsupported(f"its output {name} has no entry for each token")

    def scatter(self, backbone: Any, line: Line, guard: Callable[[torch.Tensor], None] | None = None) -> Any:
        output = super().scatter(backbone, line, guard)
        if not has_pooler(backbone):
            return output
        hidden, activation = output.last_hidden_state, getattr(backbone, "pooler_activation", None)
        pooled = backbone.pooler(hidden) if activation is None else activation(backbone.pooler(hidden[:, 0]))
        return with_fields(output, pooler_output=pooled)


def _attention_work(shapes: tuple[Group, ...]) -> tuple[int, int]:
    """Counts the pairs and the gathers that attention over these groups costs."""
    slots, pairs = slots_and_pairs(shapes)
    copies = slots != sum(group.tokens for group in shapes)
    return pairs + copies * slots * _SLOT_IN_PAIRS, len(shapes) + copies * _COPY_IN_GROUPS


def _say_nothing(*_: object) -> None:
    """Replaces the search of a line for a pad, which would wait for the device."""
