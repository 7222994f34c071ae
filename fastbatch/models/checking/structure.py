"""What a backbone is made of, and what the check has found for it. Both hold until its layers change."""

from collections.abc import Hashable, Iterator
from itertools import product, starmap

from torch import nn
from torch.utils.checkpoint import checkpoint

from fastbatch.models.attention import cudnn
from fastbatch.models.attention.attend import PatchedAttention, patch_attention
from fastbatch.models.attention.mixers import patch_mixers
from fastbatch.models.checking.support import Support, find_support
from fastbatch.models.known import table, upstream
from fastbatch.models.known.call import Call, Forward, autocast_of
from fastbatch.models.known.code import (
    Snapshot,
    is_known_class,
    is_listed,
    name_of,
    source_of,
    unknown_attention,
    unknown_layer,
)
from fastbatch.models.known.kinds import has_shards, is_sharded, layer_stack, steady_width, token_embeddings
from fastbatch.models.patching.patch import ForwardPatch, patches_in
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
        self._has_shards = has_shards(backbone)
        self.has_unknown_classes = not all(map(is_known_class, self.modules))
        self._embeddings, self._stack = token_embeddings(backbone), layer_stack(backbone)
        self._checkpointers = [part for part in self.modules if hasattr(part, "gradient_checkpointing")]
        self._rates = [(part, name) for part in self.modules for name in vars(part) if is_rate(part, name)]
        held = [*map(vars, self.modules), vars(backbone.config)]
        numbers = [(values, name) for values in held for name, x in values.items() if type(x) in (bool, int, float)]
        self._numbers = [values for values, _ in numbers], [name for _, name in numbers]
        # A layer has some of these only on its class until they are first set.
        adapted = [vars(part) for part in self.modules if hasattr(part, upstream.ADAPTER_SETTINGS[0])]
        self._adapters = list(product(adapted, upstream.ADAPTER_SETTINGS))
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

    def active_noise(self) -> Iterator[tuple[nn.Module, str]]:
        """Gives the rates of dropout or noise that a pass would now apply, each as a module and its attribute."""
        if self.adds_noise and self._embeddings.training:
            yield self._embeddings, "neftune_noise_alpha"
        for part, name in self._rates:
            rate = vars(part).get(name)
            if part.training and (any(rate.values()) if isinstance(rate, dict) else rate):
                yield part, name

    def settings(self) -> Hashable:
        """Gives what the modules' Python decides by: their modes, rates and other numbers, adapters, and hooks."""
        numbers, adapters = tuple(map(dict.get, *self._numbers)), list(starmap(dict.get, self._adapters))
        attention = upstream.attention_name(self.modules[0].config)
        return numbers, repr(adapters), attention, tuple(map(id, self.unknown_hooks()))

    def checkpoints_reentrantly(self) -> bool:
        functions = upstream.checkpoint_functions(self._checkpointers)
        return any(getattr(function, "keywords", {}).get("use_reentrant") is not False for function in functions)

    def replay_obstacle(self) -> str:
        """Names what a graph could not follow. Gradients make no difference: a cached loss needs equal passes."""
        if unknown := self.unknown():
            return f"fastbatch does not know {unknown}"
        if self._has_shards:
            return "its weights are sharded"
        hooks = {getattr(hook, "__code__", id(hook)): hook for hook in self.hooks()}  # TRL adds one again and again.
        if hook := next((x for x in hooks.values() if not is_listed(x, table.HOOKS_IN_GRAPHS)), None):
            return f"the hook {name_of(hook)} must run in every pass"
        if not self.modules[0].training:
            return ""
        if name := next((name for _, name in self.active_noise() if name.endswith(table.DRAWN_ON_HOST)), None):
            return f"its {'LayerDrop' if 'layerdrop' in name else name} draws on the host"
        functions = upstream.checkpoint_functions(self._checkpointers)
        if functions and self.checkpoints_reentrantly():
            return "its checkpointing is reentrant. Pass use_reentrant=False"
        return "" if all(getattr(x, "func", x) is checkpoint for x in functions) else "its checkpointing offloads"

    def has_compiled_layers(self, module: nn.Module) -> bool:
        """Looks at `module`, the backbone or the copy that accelerate makes when it compiles the layers one by one."""
        return self._stack is not None and upstream.is_compiled(module.get_submodule(f"{self._stack}.0"))

    def support(self, module: nn.Module, stock: Forward, call: Call, wanted: str) -> Support:
        """Gives the check's verdict on calls like this one. `module` is the backbone, or a replica of it."""
        device, (owner, name) = call.inputs.device, self._first_weight
        kind = (
            device,
            getattr(getattr(owner, name, None), "dtype", None),
            autocast_of(device),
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


def is_rate(module: object, name: str) -> bool:
    """Whether the attribute is a rate of dropout or noise. PEFT keeps some in a dict, by adapter."""
    if name in _OF_NOISE_LAYERS:
        is_named = _OF_NOISE_LAYERS[name] in type(module).__name__
    else:
        is_named = "drop" in name or "jitter" in name or "noise" in name
    return is_named and type(vars(module)[name]) in (float, int, dict)
