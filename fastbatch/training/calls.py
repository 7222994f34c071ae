"""Watching what a loss asks of torch, for what its values on a few rows cannot show."""

from typing import Any

import torch
from torch.nn.functional import cross_entropy, nll_loss
from torch.overrides import TorchFunctionMode


class Calls(TorchFunctionMode):
    # Whether they have torch's own class-weighted mean, whichever classes the rows happen to have.
    weigh_classes = False

    def __init__(self) -> None:
        super().__init__()
        self._gathered: set[torch.Size] = set()
        self._gather_sizes = False

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if func in (cross_entropy, nll_loss) and kwargs.get("weight") is not None:
            self.weigh_classes |= kwargs.get("reduction") == "mean"
        if getattr(func, "__name__", "").startswith("all_gather") and isinstance([*args, 0, 0][1], torch.Tensor):
            self._gathered.add(args[1].shape)
            self._gather_sizes |= args[1].numel() == 1 and not args[1].is_floating_point()
        return func(*args, **kwargs)

    def gather_rows_beside(self, fewer_rows: "Calls") -> bool:
        """Code that gathers sizes first pads by itself. A sharded model's first pass may gather more weights."""
        ours, theirs = self._gathered, fewer_rows._gathered
        return bool(ours - theirs and theirs - ours) and not self._gather_sizes
