"""Layers that mix tokens outside attention, as linear attention, short convolutions and Mamba do.

While all else runs on the line, such a *mixer* is given whole rows, with their mask and their padding on the left.
"""

from typing import Any, NamedTuple

import torch
from torch import nn

from fastbatch._core.layout import KEEP_LEFT
from fastbatch.models.attention.line_mask import LineMask
from fastbatch.models.known.call import Forward
from fastbatch.models.known.kinds import has_shards, layer_stack, parameters_of
from fastbatch.models.layout.line import Costs, Groups, HostMask, Layout, Margin, group_rows, lay_out, select
from fastbatch.models.layout.prices import prices_of
from fastbatch.models.patching.patch import ForwardPatch, needs_patch
from fastbatch.models.patching.view import View

# A mixer's convolution and scan take about as long again as its weights.
_WITH_SCAN = 2


class WholeRows(NamedTuple):
    """What a mixer gets in its mask's place. `groups` has the line's own tokens and slots."""

    layout: Layout
    padded_mask: torch.Tensor
    groups: Groups | None

    def mixed(self, mix: Forward, line: torch.Tensor) -> torch.Tensor:
        """`mix` takes hidden states and a mask. The line has the shape (1, tokens, size)."""
        layout, mask, groups = self
        if groups is None:
            return layout.gather(mix(layout.scatter(line.squeeze(0)), mask))[None]
        states, masks = select(line.squeeze(0), groups.slot_tokens), select(mask.flatten(), groups.slot_places)
        parts = [mix(*group).flatten(0, 1) for group in zip(groups.split(states), groups.split(masks), strict=True)]
        return select(torch.cat(parts), groups.token_slots)[None]


class Mixers(NamedTuple):
    """A backbone's list of layers, those in it that hold a mixer, and what a group of rows costs them."""

    stack: str
    layers: frozenset[int]
    # None if each call of a mixer gathers weights from other ranks, which must then make as many.
    costs: Costs | None
    # Their share of a token's work.
    share: float

    def computed(self, layout: Layout) -> int:
        """The line's tokens and the mixers' own, each by its share of the work."""
        groups = layout.whole_rows and layout.whole_rows.groups
        slots = len(groups.slot_places) if groups else layout.scatter_index.numel()
        return round((1 - self.share) * len(layout.gather_index) + self.share * slots)

    def whole_rows(self, mask: HostMask, device: torch.device) -> Layout | None:
        grouping = self.costs and group_rows(mask, Margin(KEEP_LEFT), self.costs)
        return lay_out(grouping, device, with_groups=True) if grouping and len(grouping.shapes) > 1 else None

    def layers_with_rows(self, backbone: nn.Module, layout: Layout, padded_mask: torch.Tensor) -> dict[str, object]:
        """Gives the backbone's layers for one pass, by the name of their list."""
        groups = None
        if (rows := layout.whole_rows) is not None and rows.groups is not None:
            shapes, order, order_on_host, token_slots, _, places = rows.groups
            token_slots = token_slots.take(rows.scatter_index.take(layout.gather_index))
            groups = Groups(shapes, order, order_on_host, token_slots, layout.scatter_index.take(places), places)
        whole, layers = WholeRows(layout, padded_mask, groups), enumerate(getattr(backbone, self.stack))
        return {self.stack: [_WithRows(x, whole_rows=whole) if i in self.layers else x for i, x in layers]}


class _WithRows(View):
    """A layer that gets `WholeRows` in its mask's place. As an argument, they also reach a checkpoint's second run."""

    def __call__(self, *args: object, **kwargs: object) -> Any:
        for name, value in kwargs.items():
            if name.endswith("attention_mask") and type(value) is not LineMask:
                kwargs[name] = self.whole_rows
        return self.viewed(*args, **kwargs)


class PatchedMixer(ForwardPatch):
    """The stock module for any call that has no `WholeRows`."""

    role = "mixer"

    def make_forward(self, stock: Forward) -> Forward:
        inherits = "forward" not in vars(self.module)

        def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            function = module.__class__.forward if inherits else stock  # torch.compile can trace this.
            if type(rows := kwargs.get("attention_mask")) is not WholeRows:
                return function(module, *args, **kwargs)
            line, *others = args or [kwargs["hidden_states"]]
            options = {name: x for name, x in kwargs.items() if name not in ("hidden_states", "attention_mask")}
            return rows.mixed(lambda x, mask: function(module, x, *others, attention_mask=mask, **options), line)

        return forward


def _is_mixer(module: nn.Module) -> bool:
    """Whether it has a convolution over each channel, as all of transformers' do. The check shows any others."""
    has_convolution = any(isinstance(part, nn.Conv1d) and part.groups == part.in_channels for part in module.children())
    return has_convolution and "attention_mask" in parameters_of(module)


def patch_mixers(backbone: nn.Module) -> None:
    for module in backbone.modules():
        if _is_mixer(module) and needs_patch(module):
            PatchedMixer(module)


def mixers_of(backbone: nn.Module, device: torch.device) -> Mixers | None:
    if (stack := layer_stack(backbone)) is None or "." in stack:
        return None
    by_layer = [list(filter(_is_mixer, layer.modules())) for layer in getattr(backbone, stack)]
    if not (mixers := nn.ModuleList(mixer for held in by_layer for mixer in held)):
        return None
    prices = prices_of(backbone, device, mixers)
    costs = None if any(map(has_shards, mixers)) else Costs(prices.host + prices.weights, _WITH_SCAN * prices.token, 0)
    layers = frozenset(i for i, held in enumerate(by_layer) if held)
    return Mixers(stack, layers, costs, prices.token / prices_of(backbone, device).token)
