"""What the two ways to run a backbone without its padding share. They are in `flat.py` and `groups.py`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch.nn import functional

from fastbatch.common.nested import mapped_by_name, merged, tensors_in
from fastbatch.models.known.call import Arguments, Call
from fastbatch.models.known.kinds import token_embeddings
from fastbatch.models.layout.line import HostMask, Layout, Margin, Tree, select
from fastbatch.models.layout.prices import Prices

# The one field of an output that has an entry for each row.
BY_ROW = "pooler_output"


def _columns(call: Call, pad: int) -> torch.Tensor:
    return torch.arange(call.mask.shape[1], device=call.inputs.device).expand(call.mask.shape)


def _real_tokens(call: Call, pad: int) -> torch.Tensor:
    return (call.mask.ne(0).cumsum(1) - 1).clamp(min=0)


def _after_pad_id(call: Call, pad: int) -> torch.Tensor:
    if "input_ids" not in call.tokens:
        return _columns(call, pad) + pad + 1
    counted = call.inputs.ne(pad)
    return counted.cumsum(1) * counted + pad


# What models count when they are given no positions: BERT and Llama, OPT, and RoBERTa.
POSITIONS = {"columns": _columns, "real tokens": _real_tokens, "after the pad id": _after_pad_id}


class Passes(NamedTuple):
    """The stock `forward` is called on `module` with each of `arguments`."""

    module: Any
    arguments: list[Arguments]


class Line(NamedTuple):
    """A backbone's output with an entry for each token that was computed, and the (rows, width) entry of each place."""

    output: Any
    entries: torch.Tensor
    # The fields whose rows and columns share one axis, as most routers' logits do.
    flattened: frozenset[str] = frozenset()


class Setting(NamedTuple):
    """What decides a batch's layout, beside its mask."""

    device: torch.device
    training: bool = False
    # A method that the user has named takes every batch in which it skips a token.
    is_auto: bool = False
    is_compiled: bool = False
    # Whether the backbone may run more than once.
    may_cut: bool = True
    may_share: bool = False
    # Whether the batch joins micro-batches, or a graph could run it. Both pay even if no token is saved.
    is_joined: bool = False
    may_replay: bool = False


@dataclass(frozen=True)
class Method(ABC):
    name: ClassVar[str]
    # A key of POSITIONS, or None to leave them to the caller or the model.
    positions: str | None
    margin: Margin
    # Whether ids are looked up in the padded batch. NEFTune scales its noise by the width that it sees.
    embeds_padded: bool
    prices: Prices

    @abstractmethod
    def lay_out(self, mask: HostMask, setting: Setting) -> Layout | None:
        """Lays a batch out. None for one that has a row without a token, or under "auto" would be slower."""

    def lay_out_tree(self, tree: Tree, mask: HostMask, setting: Setting) -> Layout | None:
        """Lays a tree out. None if the method cannot share prefixes, or under "auto" if that would not pay."""
        return None

    def spared(self, repeats: int) -> int:
        """Gives the work, in tokens, that sharing so many saves."""
        return repeats

    @abstractmethod
    def computed(self, layout: Layout) -> int:
        """Counts the tokens that go through the backbone."""

    def held(self, layout: Layout, setting: Setting) -> int:
        """Counts the tokens whose activations take memory."""
        return self.computed(layout)

    @abstractmethod
    def gather(self, backbone: Any, call: Call, layout: Layout, context_mask: HostMask | None = None) -> Passes:
        """Makes the stock backbone's arguments of the padded ones."""

    @abstractmethod
    def by_token(self, layout: Layout, name: str, parts: list[torch.Tensor]) -> torch.Tensor:
        """Joins what each pass gave for one field of the output, with the tokens on the first axis."""

    def entries(self, layout: Layout) -> torch.Tensor:
        return layout.scatter_index

    def line(self, layout: Layout, outputs: list[Any]) -> Line:
        done: dict[int, torch.Tensor] = {}  # The last hidden state stands in an output twice, and stays one tensor.

        def once(name: str, parts: list[torch.Tensor]) -> torch.Tensor:
            if id(parts[0]) not in done:
                done[id(parts[0])] = self.by_token(layout, name, parts)
            return done[id(parts[0])]

        flattened = frozenset(name for name, x in tensors_in(outputs[0]) if "router" in name and x.ndim == 2)
        return Line(merged(outputs, once), self.entries(layout), flattened)

    def scatter(self, backbone: Any, line: Line, guard: Callable[[torch.Tensor], None] | None = None) -> Any:
        """Gives the backbone's output for the padded batch. `guard` is given each padded tensor's gradient."""
        done: dict[int, torch.Tensor] = {}

        def once(name: str, values: torch.Tensor) -> torch.Tensor:
            if id(values) not in done and name != BY_ROW:
                padded = select(values, line.entries)
                if guard is not None and padded.requires_grad:
                    padded.register_hook(guard)
                done[id(values)] = padded.flatten(0, 1) if name in line.flattened else padded
            return done.get(id(values), values)

        return mapped_by_name(line.output, once)

    def padded_inputs(self, backbone: Any, call: Call) -> dict[str, torch.Tensor]:
        """Gives the inputs for each token, with what the model would have worked out from the padded shape."""
        tokens = dict(call.tokens)
        if self.positions is not None:
            pad = getattr(backbone.config, "pad_token_id", None) or 0
            tokens["position_ids"] = POSITIONS[self.positions](call, pad)
        if self.embeds_padded:
            ids, embed, width = tokens.pop("input_ids"), token_embeddings(backbone), call.mask.shape[1]
            rows, widths = zip(*call.part_shapes or [ids.shape], strict=True)
            parts = [embed(part[:, :own]) for part, own in zip(ids.split(list(rows)), widths, strict=True)]
            tokens["inputs_embeds"] = torch.cat([functional.pad(x, (0, 0, 0, width - x.shape[1])) for x in parts])
        return tokens
