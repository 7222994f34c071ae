"""A backbone's `Support` for each kind of call, kept for as long as its modules, their `forward`s and hooks are."""

from collections import deque
from functools import partial

import torch
from torch import nn

from fastbatch.models import cudnn, upstream
from fastbatch.models.attention import PatchedAttention, patch_attention
from fastbatch.models.call import Call
from fastbatch.models.groups import Grouped
from fastbatch.models.kinds import is_sharded, layer_stack, package_of, steady_width, token_embeddings
from fastbatch.models.mixers import patch_mixers
from fastbatch.models.patch import patches_in
from fastbatch.models.snapshot import Snapshot, user_hooks
from fastbatch.models.support import Support, find_support
from fastbatch.models.upstream import Forward
from fastbatch.models.user_code import user_layers

# A hook that comes and goes costs one check.
_STRUCTURES_KEPT = 4
# The rates of torch's layers that draw random numbers, each with a part of those layers' names.
_OF_NOISE_LAYERS = {"p": "Drop", "upper": "RReLU"}


class Structure(Snapshot):
    """What a check is true of. The backbone's own `forward` and hooks are no part of it: they see the padded batch."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__(list(backbone.modules()))
        inner = self.modules[1:]
        hooks = user_hooks(inner)
        # Beside the modules, all that could change what a check finds.
        of_classes = [type(part).forward for part in self.modules]
        self.code = of_classes, [getattr(part.forward, "__func__", part.forward) for part in inner], hooks
        self.has_user_layers = bool(user_layers(backbone))
        # So PEFT hands its layers an adapter's name, or an offset, for each row of the call that is under way.
        self.has_row_arguments = any(isinstance(hook, partial) and package_of(hook) == "peft" for _, hook in hooks)
        self.is_sharded = is_sharded(backbone)
        embeddings = token_embeddings(backbone)
        self.adds_noise = hasattr(embeddings, "neftune_noise_alpha")
        self.has_user_code = self.has_user_layers or bool(hooks)
        self.has_embedding_hook = any(part is embeddings for part, _ in hooks)
        self.steady_width = steady_width(backbone.config)
        # Where each pass finds what can change at any time, without a walk.
        self._stack = layer_stack(backbone)
        self._checkpointers = [part for part in self.modules if hasattr(part, "gradient_checkpointing")]
        self._rates = [(part, name) for part in self.modules for name in vars(part) if _is_rate(part, name)]
        weights = ((part, name) for part in self.modules for name, _ in part.named_parameters(recurse=False))
        self._first_weight = next(weights, (None, ""))

    @property
    def dtype(self) -> torch.dtype | None:
        module, name = self._first_weight
        return getattr(getattr(module, name, None), "dtype", None)

    def active_noise(self) -> str | None:
        """The name of a rate of dropout or noise that a pass would now apply."""
        for part, name in self._rates:
            rate = vars(part).get(name)
            if part.training and (any(rate.values()) if isinstance(rate, dict) else rate):
                return type(part).__name__ if name in _OF_NOISE_LAYERS else name
        return None

    def checkpoints_reentrantly(self) -> bool:
        return upstream.checkpoints_reentrantly(self._checkpointers)

    def has_compiled_layers(self, module: nn.Module) -> bool:
        """`module` is the backbone, or the copy that accelerate makes when it compiles the layers one by one."""
        return self._stack is not None and upstream.is_compiled(module.get_submodule(f"{self._stack}.0"))


def _is_rate(module: nn.Module, name: str) -> bool:
    """PEFT keeps some in a dict, by adapter."""
    if name in _OF_NOISE_LAYERS:
        is_named = _OF_NOISE_LAYERS[name] in type(module).__name__
    else:
        is_named = "drop" in name or "jitter" in name or "noise" in name
    return is_named and type(vars(module)[name]) in (float, int, dict)


class SupportCache:
    def __init__(self, wanted: str) -> None:
        self._wanted = wanted
        self._structure: Structure | None = None
        self._supports: deque[tuple[object, dict[object, Support]]] = deque(maxlen=_STRUCTURES_KEPT)
        # Those of the present structure, or why a call cannot have any.
        self._present: dict[object, Support] | str = {}

    def refresh(self, backbone: nn.Module, on_every_rank: bool = False) -> Structure:
        """`backbone` is the patched module itself, and no replica of it."""
        before = self._structure
        if before is not None and not before.has_changed() and not on_every_rank:
            return before
        patch_attention(backbone)
        patch_mixers(backbone)
        structure = Structure(backbone)
        if before is None or (before.modules, before.is_sharded) != (structure.modules, structure.is_sharded):
            self._supports.clear()
            was_checked_sharded = before is not None and before.is_sharded and self._present != {}
        else:
            was_checked_sharded = structure.is_sharded and any(supports for _, supports in self._supports)
        known = next((supports for code, supports in self._supports if code == structure.code), None)
        if structure.has_row_arguments:
            self._present = "in calls that give its layers an argument for each row"
        elif known is not None:
            self._present = known
        elif was_checked_sharded and not on_every_rank:  # A check on one rank alone would wait for ever.
            self._present = "since its layers or hooks have changed. Call fb.unpad again on every rank"
        else:
            self._present = {}
            self._supports.append((structure.code, self._present))
        self._structure = structure
        return structure

    def support(self, module: nn.Module, stock: Forward, call: Call, as_tuple: bool) -> Support | str:
        """After `refresh`, for the backbone or the replica that is called. A text says why there is no check."""
        structure, supports = self._structure, self._present
        assert structure is not None
        if isinstance(supports, str):
            return supports
        device = call.inputs.device
        kind = (
            device,
            structure.dtype,
            torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
            upstream.attention_name(module.config),
            structure.adds_noise,
            structure.has_user_layers and module.training,
            as_tuple,
            call.kind,
        )
        if kind not in supports:
            supports[kind] = find_support(module, stock, call, self._wanted, as_tuple, structure.adds_noise)
            if isinstance(supports[kind].method, Grouped) and device.type in cudnn.DEVICES:
                for patch in patches_in(module, PatchedAttention):
                    patch.avoids_cudnn = True
        return supports[kind]
