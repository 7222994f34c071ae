"""What a backbone is made of, and what the check has found for it. Both hold until its layers change."""

import torch
from torch import nn

from fastbatch.models.attention import cudnn
from fastbatch.models.attention.attend import PatchedAttention, patch_attention
from fastbatch.models.attention.mixers import patch_mixers
from fastbatch.models.checking.support import Support, find_support
from fastbatch.models.known import table, upstream
from fastbatch.models.known.call import Call
from fastbatch.models.known.code import is_known_class, is_listed, source_of, unknown_attention, unknown_layer
from fastbatch.models.known.kinds import is_sharded, layer_stack, steady_width, token_embeddings
from fastbatch.models.known.upstream import Forward
from fastbatch.models.patching.patch import ForwardPatch, patches_in
from fastbatch.models.patching.snapshot import Snapshot
from fastbatch.models.running.groups import Grouped

# The rates of torch's layers that draw random numbers, each with a part of those layers' names.
_OF_NOISE_LAYERS = {"p": "Drop", "upper": "RReLU"}


class Structure(Snapshot):
    """Making it patches the backbone's attention. Each pass then finds what can change at any time without a walk."""

    def __init__(self, backbone: nn.Module, before: "Structure | None") -> None:
        patch_attention(backbone)
        patch_mixers(backbone)
        super().__init__((part, unknown_layer(part)) for part in backbone.modules())
        self.inner_patches = [patch for patch in patches_in(backbone, ForwardPatch) if patch.module is not backbone]
        self.is_sharded, self.steady_width = is_sharded(backbone), steady_width(backbone.config)
        self.has_unknown_classes = not all(map(is_known_class, self.modules))
        self._embeddings, self._stack = token_embeddings(backbone), layer_stack(backbone)
        self._checkpointers = [part for part in self.modules if hasattr(part, "gradient_checkpointing")]
        self._rates = [(part, name) for part in self.modules for name in vars(part) if _is_rate(part, name)]
        weights = ((part, name) for part in self.modules for name, _ in part.named_parameters(recurse=False))
        self._first_weight = next(weights, (None, ""))
        # A `forward` may have been wrapped on one rank alone, where a new check would wait for ever.
        keeps_verdicts = before is not None and before.is_sharded and before.modules == self.modules
        self._supports: dict[object, Support] = before._supports if before and keeps_verdicts else {}

    def unknown(self) -> str:
        return super().unknown() or unknown_attention(self.modules[0].config)

    def has_row_hooks(self) -> bool:
        return any(is_listed(hook, table.ROW_HOOKS) for hook in self.unknown_hooks())

    @property
    def adds_noise(self) -> bool:
        return hasattr(self._embeddings, "neftune_noise_alpha")

    def active_noise(self) -> str | None:
        """Names a rate of dropout or noise that a pass would now apply."""
        if self.adds_noise and self._embeddings.training:
            return "neftune_noise_alpha"
        for part, name in self._rates:
            rate = vars(part).get(name)
            if part.training and (any(rate.values()) if isinstance(rate, dict) else rate):
                return type(part).__name__ if name in _OF_NOISE_LAYERS else name
        return None

    def checkpoints_reentrantly(self) -> bool:
        return upstream.checkpoints_reentrantly(self._checkpointers)

    def has_compiled_layers(self, module: nn.Module) -> bool:
        """Looks at `module`, the backbone or the copy that accelerate makes when it compiles the layers one by one."""
        return self._stack is not None and upstream.is_compiled(module.get_submodule(f"{self._stack}.0"))

    def support(self, module: nn.Module, stock: Forward, call: Call, wanted: str) -> Support:
        """Gives the check's verdict on calls like this one. `module` is the backbone, or a replica of it."""
        device, (owner, name) = call.inputs.device, self._first_weight
        kind = (
            device,
            getattr(getattr(owner, name, None), "dtype", None),
            torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
            upstream.attention_name(module.config),
            self.adds_noise,
            () if self.is_sharded else tuple(map(source_of, self.unknown_hooks())),
            call.kind,
        )
        if kind not in self._supports:
            self._supports[kind] = find_support(module, stock, call, wanted, self.adds_noise)
            if isinstance(self._supports[kind].method, Grouped) and device.type in cudnn.DEVICES:
                for patch in patches_in(module, PatchedAttention):
                    patch.avoids_cudnn = True
        return self._supports[kind]


def _is_rate(module: nn.Module, name: str) -> bool:
    """Whether the attribute is a rate of dropout or noise. PEFT keeps some in a dict, by adapter."""
    if name in _OF_NOISE_LAYERS:
        is_named = _OF_NOISE_LAYERS[name] in type(module).__name__
    else:
        is_named = "drop" in name or "jitter" in name or "noise" in name
    return is_named and type(vars(module)[name]) in (float, int, dict)
