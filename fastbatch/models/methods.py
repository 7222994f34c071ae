"""The two ways to run a backbone without its padding."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from fastbatch.models import attention, upstream
from fastbatch.models.call import Arguments, Call
from fastbatch.models.kinds import has_pooler, token_embeddings
from fastbatch.models.layout import Costs, HostMask, Layout, Margin, chosen
from fastbatch.models.masks import LINE, Line, Unsupported
from fastbatch.models.outputs import merged, with_fields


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


class Job(NamedTuple):
    """Passes through the stock backbone, what must hold around them, and how their outputs become one."""

    passes: list[Arguments]
    setting: AbstractContextManager[None]
    finish: Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Method(ABC):
    name: ClassVar[str]
    # A key of POSITIONS, or None to leave them to the caller or the model.
    positions: str | None
    margin: Margin

    @abstractmethod
    def layout(self, mask: HostMask, device: torch.device, worthwhile_share: float) -> Layout:
        """A cut into another pass is made where it pays, or saves `worthwhile_share` of the batch's tokens."""

    @abstractmethod
    def computed(self, layout: Layout) -> int:
        """How many tokens go through the backbone."""

    @abstractmethod
    def job(self, backbone: Any, call: Call, layout: Layout, context_mask: HostMask | None = None) -> Job: ...

    @abstractmethod
    def restored(self, layout: Layout, name: str, parts: list[torch.Tensor]) -> torch.Tensor:
        """One output in its padded shape, from what each pass gave."""

    def _tokens(self, backbone: Any, call: Call) -> dict[str, torch.Tensor]:
        if self.positions is None:
            return dict(call.tokens)
        pad = getattr(backbone.config, "pad_token_id", None) or 0
        return call.tokens | {"position_ids": POSITIONS[self.positions](call, pad)}

    def _merged(self, layout: Layout, outputs: list[Any]) -> Any:
        done: dict[int, torch.Tensor] = {}

        def once(name: str, parts: list[torch.Tensor]) -> torch.Tensor:
            """The last hidden state stands in an output twice, and stays one tensor."""
            if id(parts[0]) not in done:
                done[id(parts[0])] = self.restored(layout, name, parts)
            return done[id(parts[0])]

        return merged(outputs, once)


@dataclass(frozen=True)
class Flat(Method):
    """All rows as one line, with attention kept inside each."""

    name = "flat"
    use_kernel: bool
    configs: Sequence[Any] = field(repr=False)

    def layout(self, mask: HostMask, device: torch.device, worthwhile_share: float) -> Layout:
        # In pairs of tokens. Each group is one call of SDPA, where no variable-length kernel serves.
        return Layout(mask, self.margin, Costs(8e3 if device.type == "cpu" else 1e6, 32, 1), device)

    def computed(self, layout: Layout) -> int:
        return layout.tokens

    def job(self, backbone: Any, call: Call, layout: Layout, context_mask: HostMask | None = None) -> Job:
        tokens = {name: layout.line(value) for name, value in self._tokens(backbone, call).items()}
        arguments = Call(tokens, {}, call.options).arguments()
        line = Line(layout, call.mask, upstream.attention_name(backbone.config), self.use_kernel, frozenset(arguments))
        return Job([arguments], self._setting(backbone, line), partial(self._finish, backbone, layout))

    @contextmanager
    def _setting(self, backbone: Any, line: Line) -> Iterator[None]:
        token = LINE.set(line)
        try:
            unpooled = upstream.without_child(backbone, "pooler") if has_pooler(backbone) else nullcontext()
            with upstream.attention_named(attention.NAME, self.configs), unpooled:
                yield
        finally:
            LINE.reset(token)

    def _finish(self, backbone: Any, layout: Layout, outputs: list[Any]) -> Any:
        output = self._merged(layout, outputs)
        if not has_pooler(backbone):
            return output
        hidden, activation = output.last_hidden_state, getattr(backbone, "pooler_activation", None)
        pooled = backbone.pooler(hidden) if activation is None else activation(backbone.pooler(hidden[:, 0]))
        return with_fields(output, pooler_output=pooled)

    def restored(self, layout: Layout, name: str, parts: list[torch.Tensor]) -> torch.Tensor:
        (line,) = parts
        if line.ndim > 2 and line.shape[:2] == (1, layout.tokens):
            return layout.padded(line.squeeze(0))
        if "router" in name and len(line) == layout.tokens:
            return layout.padded(line).flatten(0, 1)
        raise Unsupported(f"its output {name} has no entry for each token")


@dataclass(frozen=True)
class Groups(Method):
    """A few passes, each over rows of like length."""

    name = "groups"
    # Looking tokens up once for all groups spares each a dense gradient for the whole vocabulary.
    embeds_once: bool

    def layout(self, mask: HostMask, device: torch.device, worthwhile_share: float) -> Layout:
        # In tokens: each pass reads all weights, and writes all their gradients.
        cost = 64 if device.type == "cpu" else 2000
        return Layout(mask, self.margin, Costs(min(cost, mask.size * worthwhile_share), 1, 5e-4), device)

    def computed(self, layout: Layout) -> int:
        return layout.slots

    def job(self, backbone: Any, call: Call, layout: Layout, context_mask: HostMask | None = None) -> Job:
        tokens = self._tokens(backbone, call)
        tokens = {name: chosen(value.flatten(0, 1), layout.indices.sources) for name, value in tokens.items()}
        if self.embeds_once:
            with upstream.noise_as_if_padded(token_embeddings(backbone), layout.slots, layout.width):
                tokens["inputs_embeds"] = token_embeddings(backbone)(tokens.pop("input_ids")[None]).squeeze(0)
        grouped = {name: layout.grouped(value) for name, value in tokens.items()}
        passes = [
            Call({name: parts[i] for name, parts in grouped.items()}, context, call.options).arguments()
            for i, context in enumerate(_contexts(call, layout, context_mask))
        ]
        return Job(passes, nullcontext(), partial(self._merged, layout))

    def restored(self, layout: Layout, name: str, parts: list[torch.Tensor]) -> torch.Tensor:
        pairs = list(zip(parts, layout.groups, strict=True))
        if all(part.ndim > 2 and part.shape[:2] == (group.rows, group.width) for part, group in pairs):
            return layout.padded(layout.ungrouped([part.flatten(0, 1) for part in parts]))
        if "router" in name and all(len(part) == group.rows * group.width for part, group in pairs):
            return layout.padded(layout.ungrouped(parts)).flatten(0, 1)
        if name == "pooler_output":
            return chosen(torch.cat(parts), layout.indices.order.argsort())
        raise Unsupported(f"its output {name} has no entry for each token")


def _contexts(call: Call, layout: Layout, context_mask: HostMask | None) -> list[dict[str, torch.Tensor]]:
    """Each group's rows of the encoder's outputs, up to the last real token among them."""
    sizes = [group.rows for group in layout.groups]
    parts = {name: chosen(value, layout.indices.order).split(sizes) for name, value in call.context.items()}
    ends: list[int | None] = [None] * len(sizes)
    if context_mask is not None:
        row_ends = context_mask.shape[1] - context_mask[layout.host.order.numpy(), ::-1].argmax(1)
        ends = np.maximum.reduceat(row_ends, [group.of_rows.start for group in layout.groups]).tolist()
    return [{name: own[i][:, :end].contiguous() for name, own in parts.items()} for i, end in enumerate(ends)]
