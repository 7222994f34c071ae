"""Running a model for a trial, and leaving no trace of it."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from fastbatch.models.compiling import eagerly


@contextmanager
def traceless(model: nn.Module, device: torch.device, in_eval: Iterable[nn.Module] = ()) -> Iterator[None]:
    """Runs without gradients. Modes, buffers and random state are put back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(module, name, buffer) for module, _ in modes for name, buffer in module.named_buffers(recurse=False)]
    values = [buffer.clone() for _, _, buffer in buffers]
    states, caches_casts = (random.getstate(), np.random.get_state()), torch.is_autocast_cache_enabled()
    # A weight that autocast cast without a gradient would get none in the real pass either.
    torch.set_autocast_cache_enabled(False)
    for module in in_eval:
        module.training = False
    try:
        devices = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(devices, device_type=device.type), torch.no_grad(), eagerly():
            yield
    finally:
        torch.set_autocast_cache_enabled(caches_casts)
        random.setstate(states[0])
        np.random.set_state(states[1])
        for module, training in modes:
            module.training = training
        for (module, name, buffer), value in zip(buffers, values, strict=True):
            if getattr(module, name) is buffer and not buffer.is_inference():
                buffer.data.copy_(value)  # Through `data`, or a backward pass that is still due would object.


@contextmanager
def own_graph() -> Iterator[None]:
    """Records gradients, also inside the caller's `no_grad`, `inference_mode` or checkpoint, and apart from them."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
    ):
        yield
