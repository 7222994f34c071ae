"""What a forward and backward pass costs. It is worked out and not timed, so that a run repeats exactly."""

import math
from typing import Any, NamedTuple

import torch
from torch import nn

from fastbatch.models.known.kinds import dtype_of_products, global_setting


class _Seconds(NamedTuple):
    """A pass reads each weight, adds to its gradient, and calls each module. Each token meets each weight."""

    weight: float
    module: float
    weight_and_token: float


# Fitted to bench/races/passes.py, on two threads and on an H100. More threads are taken to speed up the tokens alone.
_ON_CPU, _ON_ACCELERATOR = _Seconds(1.6e-9, 4e-5, 8e-11), _Seconds(4e-11, 1.2e-4, 2.2e-14)
# In a weight's products with a token: what else is done to each value that a layer gives, and to each attention score.
_OUTPUT, _SCORE = 60, 100
# Moving a layer's line into rows and back takes the host as long as this many modules.
_GATHER = 5
# A loss of fewer seconds than this is within the error of the prices, and unpadding still saves memory.
_TIE_ON_CPU, _TIE_ON_ACCELERATOR = 2e-3, 5e-4
_H100_MULTIPROCESSORS = 132


class Prices(NamedTuple):
    """In seconds, for all layers of one backbone on one device."""

    # For each pass: Python and dispatch, and going through the weights and their gradients.
    host: float
    weights: float
    # For each token, and each pair of a query and a key.
    token: float
    pair: float
    # For each group of rows that attention takes out of a line.
    gather: float
    # Whether the device works while the host does.
    overlaps: bool

    def seconds(self, tokens: int, pairs: int, passes: int = 1, gathers: int = 0) -> float:
        host = passes * self.host + gathers * self.gather
        device = passes * self.weights + tokens * self.token + pairs * self.pair
        return max(host, device) if self.overlaps else host + device

    def is_no_loss(self, seconds: float, padded: tuple[int, ...]) -> bool:
        """Against a stock pass over so many rows and columns."""
        rows, width = padded
        return seconds <= self.seconds(rows * width, rows * width * width) + self.tie

    @property
    def tie(self) -> float:
        return _TIE_ON_ACCELERATOR if self.overlaps else _TIE_ON_CPU


def prices_of(backbone: nn.Module, device: torch.device, part: nn.Module | None = None) -> Prices:
    """With `part`, of a pass through those of its layers alone."""
    seconds, (modules, touched, multiplied, outputs) = _seconds_on(device), _sizes_of(part or backbone)
    config = backbone.config
    layers, heads, hidden = (
        value if isinstance(value := global_setting(config, name), int) else 1
        for name in ("num_hidden_layers", "num_attention_heads", "hidden_size")
    )
    product = seconds.weight_and_token * _slowness(device, dtype_of_products(backbone, device))
    return Prices(
        host=modules * seconds.module,
        weights=touched * seconds.weight,
        token=max(multiplied + _OUTPUT * outputs, 1) * product,
        pair=layers * (2 * hidden + _SCORE * heads) * product,
        gather=layers * _GATHER * seconds.module,
        overlaps=device.type != "cpu",
    )


def pass_cost(model: nn.Module, device: torch.device) -> int:
    """One more pass, in tokens, for plans. They are the same on any accelerator, and in any precision."""
    seconds, (modules, touched, multiplied, _) = _seconds_on(device), _sizes_of(model)
    fixed = touched * seconds.weight + modules * seconds.module
    threads = _threads() if device.type == "cpu" else 1
    return math.ceil(fixed * threads / (max(multiplied, 1) * seconds.weight_and_token))


def _seconds_on(device: torch.device) -> _Seconds:
    return _ON_CPU if device.type == "cpu" else _ON_ACCELERATOR


def _threads() -> int:
    return max(torch.get_num_threads(), 2)


def _slowness(device: torch.device, dtype: torch.dtype) -> float:
    """Of an accelerator, beside an H100 in half precision. Too low a figure loses a gain, but too high a one time."""
    if device.type == "cpu":
        return 1 / _threads()
    if device.type != "cuda":
        return 8
    has_tf32 = getattr(torch.backends.cuda.matmul, "fp32_precision", "tf32") == "tf32"  # It is new in torch 2.9.
    precision = 1 if dtype.itemsize == 2 else 1.5 if has_tf32 else 4
    return precision * _H100_MULTIPROCESSORS / torch.cuda.get_device_properties(device).multi_processor_count


def _sizes_of(model: nn.Module) -> tuple[int, int, int, int]:
    """Its modules, the weights that a pass touches, those that a token is multiplied by, and the values they give."""
    modules: list[Any] = list(model.modules())
    touched = multiplied = outputs = 0
    for module in modules:
        for weight in module.parameters(recurse=False):
            size = getattr(weight, "ds_numel", weight.numel())  # ZeRO-3 leaves a weight itself empty.
            if getattr(weight, "quant_state", None) is not None:  # Two weights of 4 bits share a byte.
                size = module.in_features * module.out_features
            is_looked_up = isinstance(module, nn.Embedding)
            touched += size if weight.requires_grad or not is_looked_up else 0
            multiplied += 0 if is_looked_up else size
        outputs += getattr(module, "out_features", 0) if isinstance(module, nn.Linear) else 0
    return len(modules), touched, multiplied, outputs
