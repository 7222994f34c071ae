"""The method "flat": all rows as one line, with attention kept inside each."""

from dataclasses import dataclass
from typing import Any

import torch

from fastbatch.models.attention import flat_config
from fastbatch.models.call import Call, Unsupported
from fastbatch.models.kinds import has_pooler
from fastbatch.models.layout import Costs, HostMask, Layout
from fastbatch.models.method import Method, Passes
from fastbatch.models.outputs import with_fields
from fastbatch.models.patch import View


@dataclass(frozen=True)
class Flat(Method):
    name = "flat"
    use_kernel: bool

    def costs(self, device: torch.device, dearest_pass: float) -> Costs:
        # In pairs of tokens. Each group is one call of SDPA, where no variable-length kernel serves.
        return Costs(8e3 if device.type == "cpu" else 1e6, 32, 1)

    def computed(self, layout: Layout) -> int:
        return len(layout.gather_index)

    def passes(self, backbone: Any, call: Call, layout: Layout, context_mask: HostMask | None = None) -> Passes:
        line = {name: layout.gather(value)[None] for name, value in self.padded_inputs(backbone, call).items()}
        arguments = Call(line, {}, call.options).arguments()
        has_gaps = layout.groups is not None and any(group.real != group.tokens for group in layout.groups.shapes)
        config = flat_config(
            backbone.config,
            layout=layout,
            padded_mask=call.mask,
            has_gaps=has_gaps,
            use_kernel=self.use_kernel and not has_gaps,
            passed=tuple(arguments),
        )
        # A pooler would take the line for one row, so it runs afterwards.
        return Passes(View(backbone, config=config, **{"pooler": None} if has_pooler(backbone) else {}), [arguments])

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
