"""What keeps packed rows apart in each family of models."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastbatch.collators.batch import Batch
from fastbatch.collators.language import MaskedLMCollator
from fastbatch.collators.packing import Head, Layout, Packer
from fastbatch.models.kinds import has_head, shifts_labels, unwrapped
from fastbatch.models.verify import verify_packing

# These build their own masks from positions that restart, given no mask and no cache. Tests run each.
DECODERS = frozenset(
    {"gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi", "phi3", "olmo2"}
)
_ROBERTAS = frozenset({"roberta", "xlm-roberta", "camembert"})
ENCODERS = _ROBERTAS | {"bert", "electra", "modernbert"}
_MAX_MASK_ENTRIES = 1 << 31
_ALTERNATIVE = "Use fb.Collator with fb.BatchSampler, which removes most padding and needs no isolation"


class _UnknownFamily(ValueError):
    pass


@dataclass(frozen=True)
class _Masks:
    """How an encoder takes a mask over pairs of tokens."""

    dtype: torch.dtype
    additive: bool
    window: int | None

    def of(self, layout: Layout) -> Any:
        if layout.packs * layout.width**2 > _MAX_MASK_ENTRIES:
            raise MemoryError(
                f"This model needs a mask of {layout.packs:,} x {layout.width:,} x {layout.width:,} entries. "
                "Pass a smaller capacity, or use smaller batches."
            )
        segments = layout.segments()
        owner = torch.from_numpy(np.repeat(np.arange(len(segments)), segments)).view(layout.packs, layout.width)
        allowed = owner[:, :, None] == owner[:, None, :]
        if not self.additive:
            return allowed.to(torch.int8)
        if self.window is None:
            return self._scores(allowed)
        places = torch.arange(layout.width)
        near = (places[:, None] - places).abs() <= self.window
        return Batch(full_attention=self._scores(allowed), sliding_attention=self._scores(allowed & near))

    def _scores(self, allowed: torch.Tensor) -> torch.Tensor:
        # A bool mask would be added to the scores by eager attention, and leak.
        return torch.full(allowed.shape, torch.finfo(self.dtype).min, dtype=self.dtype).masked_fill_(allowed, 0)[
            :, None
        ]


class PackingCollator(Packer):
    """Lays rows end to end: in lines of `capacity` tokens, or in one line without padding.

    Positions restart at each row, and a causal model's labels never cross from one row to the next.
    With `model=`, the batch has what keeps that model's rows from attending to each other, or the
    model is refused. Without it, the batch is a causal model's, with `cu_seq_lens` for flash attention,
    and labels that are one number a row stay so. `masking` takes a `MaskedLMCollator`.
    It also takes `pad_token_id`, `pad_values`, `pad_to_multiple_of`, `label_pad_token_id` and `return_tensors`.
    """

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        model: Any = None,
        capacity: int | None = None,
        masking: MaskedLMCollator | None = None,
        **options: Any,
    ) -> None:
        super().__init__(tokenizer, Head(), capacity, masking, **options)
        self._masks: _Masks | None = None
        self._needs_bounds, self._needs_types = True, False
        self._widest_line: int | None = None
        if model is not None:
            self._adapt(model)

    def _fit_to(self, model: Any) -> None:
        """Adapts to a trainer's model. One of an unknown family has to show that it does not leak."""
        try:
            self._adapt(model)
        except _UnknownFamily:
            verify_packing(model, self)

    def _adapt(self, model: Any) -> None:
        prompted = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
        model = unwrapped(model)
        config, name = getattr(model, "config", None), type(model).__name__
        family = getattr(config, "model_type", None)
        if config is None or family not in DECODERS | ENCODERS:
            raise _UnknownFamily(
                f"fastbatch does not know how to keep packed rows apart in {name}. {_ALTERNATIVE}; "
                "or leave out model= and check yours with fb.verify_packing."
            )
        attention = str(config._attn_implementation)
        flash, version_5 = "flash" in attention, int(sys.modules["transformers"].__version__.split(".")[0]) >= 5
        per_token = has_head(model, "ForMaskedLM", "ForTokenClassification") or model.base_model is model
        causal = shifts_labels(model)
        obstacles = {
            "its head reads a line as one row": not (per_token or causal),
            "its virtual tokens stand only before the first row": prompted,
            "it is set up as a decoder": family in ENCODERS and (causal or getattr(config, "is_decoder", False)),
            "it attends in both directions": family in DECODERS
            and getattr(config, "use_bidirectional_attention", False),
            "that needs transformers 5": family == "modernbert" and not version_5,
            f"it uses {attention}": attention not in ("sdpa", "eager") and not (flash and family in DECODERS),
        }
        for reason, holds in obstacles.items():
            if holds:
                raise ValueError(f"Packed rows cannot be kept apart in {name}: {reason}. {_ALTERNATIVE}.")
        if flash and self.capacity is not None:
            raise ValueError("Flash attention takes one flat line. Give capacity to PackingSampler only.")
        if causal and self._masking is not None:
            raise ValueError(f"{name} predicts the next token, not masked ones. Leave out masking=.")

        first_position = config.pad_token_id + 1 if family in _ROBERTAS else 0
        self._head = Head(first_position, shifts_labels=causal, takes_row_labels=model.base_model is model)
        self._needs_bounds = family in DECODERS and self.capacity is None
        # In transformers 4, these would slice a buffer that is only as wide as their longest row.
        self._needs_types = not version_5 and family in ENCODERS
        self._widest_line = config.n_positions if (family, attention, version_5) == ("gpt2", "eager", False) else None
        window = config.local_attention // 2 if family == "modernbert" else None
        self._masks = _Masks(model.dtype, version_5, window) if family in ENCODERS else None

    def _isolate(self, batch: Batch, layout: Layout) -> None:
        if self._widest_line is not None and layout.width > self._widest_line:
            raise ValueError(f"This model takes lines of at most {self._widest_line:,} tokens. Pass that as capacity.")
        if self._needs_types and "token_type_ids" not in batch:
            batch["token_type_ids"] = batch["input_ids"] * 0
        if self._masks is not None:
            masks = self._masks.of(layout)
            if not self._padder._as_torch:
                masks = (
                    {name: mask.numpy() for name, mask in masks.items()} if isinstance(masks, dict) else masks.numpy()
                )
            batch["attention_mask"] = masks
            return
        if self._needs_bounds:
            super()._isolate(batch, layout)
        # With a cache, a decoder takes restarting positions for one long row.
        batch["use_cache"] = False
