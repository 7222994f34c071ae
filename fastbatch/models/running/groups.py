"""The method "groups": a few passes of the stock backbone, each over rows of like length."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastbatch.models.known.call import Call, Unsupported
from fastbatch.models.known.kinds import token_embeddings
from fastbatch.models.layout.line import (
    ONE_GROUP,
    Costs,
    Groups,
    HostMask,
    Layout,
    group_rows,
    lay_out,
    select,
    slots_and_pairs,
)
from fastbatch.models.running.method import BY_ROW, Method, Passes, Setting

# As a share of the batch, for a user who has asked for groups. The check's short row is then always trimmed.
_DEAREST_PASS = 1 / 8


@dataclass(frozen=True)
class Grouped(Method):
    name = "groups"
    # Looking tokens up once for all groups spares each a dense gradient for the whole vocabulary.
    embeds_once: bool

    def lay_out(self, mask: HostMask, setting: Setting) -> Layout | None:
        prices = self.prices
        of_pass = prices.host + prices.weights
        if not setting.is_auto:
            of_pass = min(of_pass, prices.token * mask.size * _DEAREST_PASS)
        # The cheapest cut by a sum can still lose on a device that waits for the host.
        for costs in [Costs(of_pass, prices.token, prices.pair), ONE_GROUP] if setting.may_cut else [ONE_GROUP]:
            if (grouping := group_rows(mask, self.margin, costs)) is None:
                return None
            seconds = prices.seconds(*slots_and_pairs(grouping.shapes), passes=len(grouping.shapes))
            if not setting.is_auto or setting.is_joined or prices.is_no_loss(seconds, mask.shape):
                return lay_out(grouping, setting.device, with_groups=True)
        return None

    def computed(self, layout: Layout) -> int:
        return len(_groups_of(layout).slot_places)

    def gather(self, backbone: Any, call: Call, layout: Layout, context_mask: HostMask | None = None) -> Passes:
        groups, padded = _groups_of(layout), self.padded_inputs(backbone, call)
        by_slot = {name: select(value.flatten(0, 1), groups.slot_places) for name, value in padded.items()}
        if self.embeds_once:
            by_slot["inputs_embeds"] = token_embeddings(backbone)(by_slot.pop("input_ids")[None]).squeeze(0)
        by_group = {name: groups.split(value) for name, value in by_slot.items()}
        if self.embeds_once:  # Some models scale them in place, which a split forbids.
            by_group["inputs_embeds"] = [part.clone() for part in by_group["inputs_embeds"]]
        arguments = [
            Call({name: parts[i] for name, parts in by_group.items()}, context, call.options).arguments()
            for i, context in enumerate(_contexts(call, groups, context_mask))
        ]
        return Passes(backbone, arguments)

    def entries(self, layout: Layout) -> torch.Tensor:
        return layout.scatter(_groups_of(layout).token_slots)

    def by_token(self, layout: Layout, name: str, parts: list[torch.Tensor]) -> torch.Tensor:
        groups = _groups_of(layout)
        pairs = list(zip(parts, groups.shapes, strict=True))
        if all(part.ndim > 2 and part.shape[:2] == (group.rows, group.width) for part, group in pairs):
            return torch.cat([part.flatten(0, 1) for part in parts])
        if "router" in name and all(len(part) == group.rows * group.width for part, group in pairs):
            return torch.cat(parts)
        if name == BY_ROW:
            return select(torch.cat(parts), groups.order.argsort())
        raise Unsupported(f"its output {name} has no entry for each token")


def _groups_of(layout: Layout) -> Groups:
    assert layout.groups is not None
    return layout.groups


def _contexts(call: Call, groups: Groups, context_mask: HostMask | None) -> list[dict[str, torch.Tensor]]:
    """Gives each group's rows of the encoder's outputs, up to the last real token among them."""
    sizes = [group.rows for group in groups.shapes]
    by_group = {name: select(value, groups.order).split(sizes) for name, value in call.context.items()}
    ends: list[int | None] = [None] * len(sizes)
    if context_mask is not None:
        row_ends = context_mask.shape[1] - context_mask[groups.order_on_host, ::-1].argmax(1)
        ends = np.maximum.reduceat(row_ends, np.cumsum([0, *sizes[:-1]])).tolist()
    return [{name: parts[i][:, :end].contiguous() for name, parts in by_group.items()} for i, end in enumerate(ends)]
