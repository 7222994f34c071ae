"""What keeps packed rows apart in each family of models."""

import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fastbatch._core.arguments import optional_number, require_type
from fastbatch._core.buffers import MAX_LENGTH
from fastbatch._core.packs import MAX_CAPACITY
from fastbatch.collators.batch import Batch, Draft, wrapped
from fastbatch.collators.conventions import tokenizer_in
from fastbatch.collators.forms import Given, columns_of
from fastbatch.collators.kinds import CausalLMCollator, MaskedLMCollator, Parts, parts_of
from fastbatch.collators.packing import Head, Layout, Packer, in_one_line, in_packs
from fastbatch.collators.settings import Tokenizer
from fastbatch.models.known import upstream
from fastbatch.models.known.kinds import has_head, is_sharded, shifts_labels, unwrapped
from fastbatch.models.packing.verify import ALTERNATIVE, verify_packing

# Tests run each of these, so they are taken even where they cannot run yet to be verified.
DECODERS = frozenset(
    {"gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi", "phi3", "olmo2"}
)
_ROBERTAS = frozenset({"roberta", "xlm-roberta", "camembert"})
ENCODERS = _ROBERTAS | {"bert", "electra", "modernbert"}
_OPTIONS = "pad_token_id", "pad_values", "pad_to_multiple_of", "label_pad_token_id", "return_tensors", "per_token"
_MAX_MASK_ENTRIES = 1 << 31
# Before this, transformers' GPT-2 does not hand the rows' bounds on to flash attention.
_GPT2_TAKES_BOUNDS = 5, 3


@dataclass(frozen=True)
class _Masks:
    """How an encoder takes a mask over pairs of tokens."""

    dtype: torch.dtype
    additive: bool
    window: int | None

    def of(self, layout: Layout, as_torch: bool) -> object:
        if layout.packs * layout.width**2 > _MAX_MASK_ENTRIES:
            raise MemoryError(
                f"This model needs a mask of {layout.packs:,} x {layout.width:,} x {layout.width:,} entries. "
                "Pass a smaller capacity, or use smaller batches."
            )
        owner = torch.from_numpy(layout.owners())
        allowed = owner[:, :, None] == owner[:, None, :]
        if not self.additive:
            return allowed.to(torch.int8) if as_torch else allowed.to(torch.int8).numpy()
        if self.window is None:
            return self._scores(allowed, as_torch)
        places = torch.arange(layout.width)
        near = (places[:, None] - places).abs() <= self.window
        full, sliding = (self._scores(seen, as_torch) for seen in (allowed, allowed & near))
        return Batch(full_attention=full, sliding_attention=sliding)

    def _scores(self, allowed: torch.Tensor, as_torch: bool) -> object:
        # A bool mask would be added to the scores by eager attention, and leak.
        scores = torch.full(allowed.shape, torch.finfo(self.dtype).min, dtype=self.dtype).masked_fill_(allowed, 0)
        return scores[:, None] if as_torch else scores[:, None].numpy()


class PackingCollator:
    """Lays rows end to end: in lines of `capacity` tokens, or in one line without padding.

    Positions restart at each row, and a causal model's labels never cross from one row to the next.
    With `model=`, the batch has what keeps that model's rows from attending to each other, or the
    model is refused; it is verified at once. A mixture of experts gets one line, which has no filler, wherever a call
    may ask for its router's loss.
    Without it, the batch is a causal model's, with `cu_seq_lens` for flash attention, and labels that are one
    number a row stay so. `masking` takes a `MaskedLMCollator`. `return_seq_idx` numbers each token's row, for
    state-space models. It also takes `pad_token_id`, `pad_values`, `per_token`, `pad_to_multiple_of`,
    `label_pad_token_id` and `return_tensors`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None = None,
        *,
        model: nn.Module | None = None,
        capacity: int | None = None,
        masking: MaskedLMCollator | None = None,
        return_seq_idx: bool = False,
        **options: Any,
    ) -> None:
        require_type(isinstance(masking, MaskedLMCollator | None), "masking", "a fastbatch.MaskedLMCollator", masking)
        if unknown := options.keys() - _OPTIONS:
            raise TypeError(f"PackingCollator has no option {min(unknown)!r}. It takes {list(_OPTIONS)}.")
        self.tokenizer, self._adds_seq_idx = tokenizer_in(tokenizer), return_seq_idx
        self.capacity = optional_number("capacity", capacity, most=MAX_CAPACITY)
        if options.get("pad_token_id") is None and getattr(self.tokenizer, "pad_token_id", None) is None:
            options["pad_token_id"] = 0  # Padding is never attended to, so any id does.
        padder = parts_of(CausalLMCollator(tokenizer, **options)).padder
        assert padder is not None
        self._packer = Packer(padder, parts_of(masking).masker, Head())
        if self.capacity and self._packer.padder.settings.cost.width(self.capacity) > self.capacity:
            multiple = options["pad_to_multiple_of"]
            raise ValueError(f"capacity={capacity} is no multiple of pad_to_multiple_of={multiple}. Change one.")
        self._masks: _Masks | None = None
        self._needs_bounds, self._needs_types = True, False
        self._widest_line: int | None = None
        self._config, self._may_ask_for_router_loss = None, True
        if model is not None:
            self._adapt(model)
            if can_run_now(model):
                verify_packing(model, self)
            elif getattr(self._config, "model_type", None) not in DECODERS | ENCODERS:
                raise ValueError(
                    f"{type(unwrapped(model)).__name__} must show that it keeps packed rows apart, and cannot run "
                    "before it is prepared. Leave out model=; fb.attach then checks it before the first step."
                )

    def __call__(self, rows: Given) -> Batch:
        columns, numbers = columns_of(rows, has_choices=False)
        if not columns:
            return Batch()
        if self.has_router_loss:
            lay_out = partial(in_one_line, 1)
        elif self.capacity is None:
            lay_out = partial(in_one_line, self._packer.padder.settings.pad_to_multiple_of or 1)
        else:
            lay_out = partial(in_packs, self.capacity)
        batch, layout = self._packer.pack(columns, Draft(numbers, given=rows), lay_out)
        self._isolate(batch, layout, self._packer.padder.settings.as_torch)
        batch.row_lengths = layout.lengths
        return batch

    @property
    def has_router_loss(self) -> bool:
        """Whether a call may have a router's loss, which counts every place of a batch without a mask, also filler."""
        is_on = getattr(self._config, "output_router_logits", None)
        return is_on is not None and (is_on or self._may_ask_for_router_loss)

    def _unpacked(self, rows: Given) -> Batch:
        columns, numbers = columns_of(rows, has_choices=False)
        batch, layout = self._packer.by_row(columns, Draft(numbers, given=rows))
        if layout is not None:
            if self.has_router_loss and (layout.slots != layout.lengths).any():
                raise ValueError(
                    "Rows of several documents cannot be evaluated side by side, since their padding would enter the "
                    "router's loss. Evaluate with a batch size of 1."
                )
            self._isolate(batch, layout, self._packer.padder.settings.as_torch)
        return batch

    def _adapt(self, model: Any) -> None:
        """Makes its batches those that this model needs, or refuses the model. It does not verify them."""
        prompted = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
        model = unwrapped(model)
        config: Any = getattr(model, "config", None)
        name = type(model).__name__
        family = getattr(config, "model_type", None)
        # Only a pass shows whether a family that is not listed keeps rows apart as a decoder does.
        is_decoder = family not in ENCODERS
        attention = "eager" if config is None else upstream.attention_name(config)
        version = tuple(map(int, getattr(sys.modules.get("transformers"), "__version__", "0.0").split(".")[:2]))
        flash, version_5 = "flash" in attention, version >= (5,)
        is_bare = getattr(model, "base_model", model) is model
        per_token = has_head(model, "ForMaskedLM", "ForTokenClassification") or is_bare
        causal = shifts_labels(model) or (family not in DECODERS | ENCODERS and is_bare)
        both_ways = getattr(config, "use_bidirectional_attention", False) or getattr(config, "is_causal", None) is False
        obstacles = {
            "its head reads a line as one row": not (per_token or causal),
            "its virtual tokens stand only before the first row": prompted,
            "it is set up as a decoder": family in ENCODERS and (causal or getattr(config, "is_decoder", False)),
            "it attends in both directions": is_decoder and both_ways,
            "that needs transformers 5": family == "modernbert" and not version_5,
            f"it uses {attention}": attention not in ("sdpa", "eager") and not (flash and is_decoder),
            "flash attention needs transformers 5.3 there": flash and family == "gpt2" and version < _GPT2_TAKES_BOUNDS,
        }
        for reason, holds in obstacles.items():
            if holds:
                raise ValueError(f"Packed rows cannot be kept apart in {name}: {reason}. {ALTERNATIVE}.")
        if flash and self.capacity is not None:
            raise ValueError("Flash attention takes one flat line. Give capacity to PackingSampler only.")
        if causal and self._packer.masker is not None:
            raise ValueError(f"{name} predicts the next token, not masked ones. Leave out masking=.")

        first_position = config.pad_token_id + 1 if family in _ROBERTAS else 0
        head = Head(
            first_position, shifts_labels=causal, takes_row_labels=is_bare, reads_bounds_from_positions=is_decoder
        )
        self._packer.padder.meet(model)
        self._config = getattr(config, "text_config", config)
        self._packer = replace(self._packer, head=head)  # A copy of this collator has the same packer.
        self._needs_bounds = is_decoder and self.capacity is None
        # In transformers 4, these would slice a buffer that is only as wide as their longest row.
        self._needs_types = not version_5 and family in ENCODERS
        self._widest_line = config.n_positions if (family, attention, version_5) == ("gpt2", "eager", False) else None
        window = config.local_attention // 2 if family == "modernbert" else None
        self._masks = _Masks(model.dtype, version_5, window) if family in ENCODERS else None

    def _isolate(self, batch: Batch, layout: Layout, as_torch: bool) -> None:
        if self._widest_line is not None and layout.width > self._widest_line:
            raise ValueError(f"This model takes lines of at most {self._widest_line:,} tokens. Pass that as capacity.")
        if self._needs_types and "token_type_ids" not in batch:
            batch["token_type_ids"] = batch["input_ids"] * 0
        if self._adds_seq_idx:
            batch["seq_idx"] = wrapped(layout.owners().astype(np.int32), as_torch)
        if self._masks is not None:
            batch["attention_mask"] = self._masks.of(layout, as_torch)
            return
        if self._needs_bounds:  # What flash attention takes.
            if layout.packs * layout.width > MAX_LENGTH:
                raise ValueError(f"cu_seq_lens holds at most {MAX_LENGTH:,} tokens. Use smaller batches.")
            segments = layout.segments()
            bounds = np.zeros(len(segments) + 1, np.int32)
            bounds[1:] = np.add.accumulate(segments)
            batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = wrapped(bounds, as_torch)
            batch["max_length_q"] = batch["max_length_k"] = max(segments.tolist(), default=0)
        # With a cache, a decoder takes restarting positions for one long row.
        batch["use_cache"] = False


parts_of.register(
    PackingCollator,
    lambda collator: Parts(collator._packer.padder, collator._packer.masker, collator._packer, collator._unpacked),
)


def fit(collator: PackingCollator, model: nn.Module, may_ask_for_router_loss: bool) -> None:
    """Adapts it to a trainer's model, which has yet to be verified."""
    collator._may_ask_for_router_loss = may_ask_for_router_loss
    collator._adapt(model)


def can_run_now(model: nn.Module) -> bool:
    """Liger needs a GPU, and flash attention half precision too, which a trainer may bring. Shards need all ranks."""
    weight = next(model.parameters(), None)
    if weight is None or weight.is_meta or hasattr(weight, "ds_id") or is_sharded(model):
        return False
    if weight.is_cpu and any("liger_kernel" in str(getattr(x.forward, "__module__", "")) for x in model.modules()):
        return False
    config = getattr(unwrapped(model), "config", None)
    uses_flash = config is not None and "flash" in upstream.attention_name(config)
    return not uses_flash or (not weight.is_cpu and weight.dtype != torch.float32)
