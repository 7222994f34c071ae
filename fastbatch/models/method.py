"""What the two ways to run a backbone without its padding share. They are in `flat.py` and `groups.py`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from fastbatch.common.nested import merged
from fastbatch.models.call import Arguments, Call
from fastbatch.models.kinds import token_embeddings
from fastbatch.models.layout import HostMask, Layout, Margin
from fastbatch.models.prices import Prices
from fastbatch.models.tree import Tree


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


class Setting(NamedTuple):
    """What decides a batch's layout, beside its mask."""

    device: torch.device
    training: bool = False
    # A method that the user has named takes every batch in which it skips a token.
    is_auto: bool = False
    is_compiled: bool = False
    # Whether the backbone may run more than once.
    may_cut: bool = True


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
        """None for a batch that has a row without a token, or under "auto" for one that would be slower."""

    def lay_out_tree(self, tree: Tree, mask: HostMask, setting: Setting) -> Layout | None:
        """None if the method cannot share prefixes, or under "auto" if that would not pay."""
        return None

    def spared(self, repeats: int) -> int:
        """The work, in tokens, that sharing so many saves."""
        return repeats

    @abstractmethod
    def computed(self, layout: Layout) -> int:
        """How many tokens go through the backbone."""

    @abstractmethod
    def passes(self, backbone: Any, call: Call, layout: Layout, context_mask: HostMask | None = None) -> Passes: ...

    @abstractmethod
    def scatter(self, layout: Layout, name: str, parts: list[torch.Tensor]) -> torch.Tensor:
        """One tensor of the output in its padded shape, from what each pass gave."""

    def output(self, backbone: Any, layout: Layout, outputs: list[Any]) -> Any:
        """The backbone's output for the padded batch, from those of the passes."""
        done: dict[int, torch.Tensor] = {}

        def once(name: str, parts: list[torch.Tensor]) -> torch.Tensor:
            """The last hidden state stands in an output twice, and stays one tensor."""
            if id(parts[0]) not in done:
                done[id(parts[0])] = self.scatter(layout, name, parts)
            return done[id(parts[0])]

        return merged(outputs, once)

    def padded_inputs(self, backbone: Any, call: Call) -> dict[str, torch.Tensor]:
        """All that has an entry for each token, with what the model would have worked out from the padded shape."""
        tokens = dict(call.tokens)
        if self.positions is not None:
            pad = getattr(backbone.config, "pad_token_id", None) or 0
            tokens["position_ids"] = POSITIONS[self.positions](call, pad)
        if self.embeds_padded:
            tokens["inputs_embeds"] = token_embeddings(backbone)(tokens.pop("input_ids"))
        return tokens
