"""What each layer of a flat pass gets in its attention mask's place.

A layer that gradient checkpointing runs again thus gets the layout of its own pass, and an attention function other
than ours fails on it, where it would otherwise mix the rows.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import AttentionMaskInterface

from fastbatch.models.attention.varlen import Kernel
from fastbatch.models.known import upstream
from fastbatch.models.known.call import Forward
from fastbatch.models.layout.line import Layout
from fastbatch.models.layout.window import Window, window_of

# Of our attention, in transformers' registries.
NAME = "fastbatch"


class LineMask(NamedTuple):
    layout: Layout
    window: Window
    padded_mask: torch.Tensor
    # The name of the attention that the stock model has.
    stock: str
    # Whether a variable-length kernel may run the line.
    use_kernel: bool
    # The arguments of the backbone, which it may hand on to attention without meaning them for it.
    passed: tuple[str, ...]
    # Each group's mask over pairs, once a layer has needed it.
    group_masks: dict[object, torch.Tensor]
    # The kernel for each kind of layer, likewise.
    kernels: dict[object, Kernel | None]
    # The caller's own mask over the pairs of the padded batch, which then stands for the window too.
    ready: torch.Tensor | None = None


def flat_config(config: object, **fields: Any) -> Any:
    """A backbone that makes its masks by this config gets `LineMask`s with these fields, each with its own window."""
    return upstream.with_attention(
        config, NAME, line_mask=partial(LineMask, stock=upstream.attention_name(config), **fields)
    )


def _make_mask(mask_function: Forward, config: Any, local_size: int | None = None, **_: object) -> object:
    """transformers calls this for each kind of mask. One that we cannot follow fails only if a layer uses it."""
    if (window := window_of(mask_function, local_size)) is None:
        return NAME
    return config.line_mask(window=window, group_masks={}, kernels={})


AttentionMaskInterface.register(NAME, _make_mask)
