"""What one more forward and backward pass costs, whatever its size."""

import math
from typing import NamedTuple

import torch
from torch import nn


class _Seconds(NamedTuple):
    """A pass reads each weight, adds to its gradient, and calls each module. Each token meets each weight."""

    weight: float
    module: float
    weight_and_token: float


# Fitted to bench/passes.py, on two threads and on an H100. More threads are taken to speed up the tokens alone.
_ON_CPU, _ON_ACCELERATOR = _Seconds(1.6e-9, 4e-5, 8e-11), _Seconds(4e-11, 1.2e-4, 2.2e-14)


def pass_cost(model: nn.Module, device: torch.device) -> int:
    """In tokens. It is worked out and not timed, so that a run repeats exactly."""
    seconds, modules = _ON_CPU if device.type == "cpu" else _ON_ACCELERATOR, list(model.modules())
    touched = multiplied = 0
    for module in modules:
        for weight in module.parameters(recurse=False):
            size = getattr(weight, "ds_numel", weight.numel())  # ZeRO-3 leaves a weight itself empty.
            is_looked_up = isinstance(module, nn.Embedding)
            touched += size if weight.requires_grad or not is_looked_up else 0
            multiplied += 0 if is_looked_up else size
    fixed = touched * seconds.weight + len(modules) * seconds.module
    threads = max(torch.get_num_threads(), 2) if device.type == "cpu" else 1
    return math.ceil(fixed * threads / (max(multiplied, 1) * seconds.weight_and_token))
