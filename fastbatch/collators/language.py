"""Collators that add a language model's labels."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch.distributed as distributed
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from fastbatch._core.arguments import Int64s, seed_number, whole_number
from fastbatch._core.buffers import as_array
from fastbatch._core.cells import Cells
from fastbatch._core.fill import SPECIAL, mask_tokens
from fastbatch._core.passes import SharedEpoch
from fastbatch._core.plans import stream_key
from fastbatch.collators.batch import Batch
from fastbatch.collators.padding import Collator
from fastbatch.collators.reading import check_aligned, read_tokens, rename_labels
from fastbatch.collators.words import word_traits
from fastbatch.table.rows import columns_of


def token_flags(columns: dict[str, Any], name: str, inputs: Cells, rows: Int64s | None) -> NDArray[np.bool_]:
    """A mask column as one flag for each token, end to end."""
    cells = columns[name] = read_tokens(columns[name], name, rows)
    check_aligned(cells, inputs)
    return cells.flat().astype(bool)


class CausalLMCollator(Collator):
    """Pads like `Collator`, and adds unshifted `labels` unless the rows have them.

    Only padding is ignored, so an end-of-text token keeps its label when it is also the pad token.
    """

    def __init__(self, tokenizer: Any = None, **options: Any) -> None:
        super().__init__(tokenizer, label_padding="inputs", **options)

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        columns, numbers = columns_of(rows)
        if not columns:
            return Batch()
        inputs = columns["input_ids"] = required_inputs(columns, numbers)
        rename_labels(columns)
        if "labels" in columns:
            columns["labels"] = read_tokens(columns["labels"], "labels", numbers)
        columns.setdefault("labels", inputs)
        masked = "attention_mask" in columns
        batch = self._pad(columns, numbers)
        if masked:
            np.putmask(as_array(batch["labels"]), as_array(batch["attention_mask"]) == 0, self._label_pad)
        return batch


class MaskedLMCollator(Collator):
    """Pads like `Collator`, hides `mlm_probability` of the tokens or whole words, and adds their `labels`.

    Of those, `mask_replace_prob` become the mask token and `random_replace_prob` a random one. Masks
    follow from `seed`, and differ between batches, epochs, workers and ranks. Without a tokenizer,
    pass `pad_token_id`, `mask_token_id` and `vocab_size`, and mark special tokens in `special_tokens_mask`.
    """

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        mlm_probability: float = 0.15,
        mask_replace_prob: float = 0.8,
        random_replace_prob: float = 0.1,
        whole_word_mask: bool = False,
        seed: int = 0,
        mask_token_id: int | None = None,
        vocab_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(tokenizer, label_padding="inputs", **options)
        self._probabilities = mlm_probability, mask_replace_prob, random_replace_prob
        if not all(0 <= p <= 1 for p in self._probabilities) or mask_replace_prob + random_replace_prob > 1 + 1e-9:
            raise ValueError(
                "mlm_probability, mask_replace_prob and random_replace_prob must lie between 0 and 1, and the "
                f"last two must add up to 1 at most, unlike {self._probabilities}."
            )
        if mask_token_id is None:
            mask_token_id = getattr(tokenizer, "mask_token_id", None)
        if mask_token_id is None or (tokenizer is None and (vocab_size is None or whole_word_mask)):
            raise ValueError(
                "Masking needs a tokenizer with a mask token, or else mask_token_id= and vocab_size=. "
                "Whole words always need the tokenizer. For a causal model use CausalLMCollator."
            )
        size = whole_number("vocab_size", len(tokenizer) if vocab_size is None else vocab_size, most=2**26)
        self._mask_id = whole_number("mask_token_id", mask_token_id, 0, size - 1)
        self._traits = word_traits(tokenizer, size) if whole_word_mask else np.zeros(size, np.uint8)
        self._traits[[i for i in getattr(tokenizer, "all_special_ids", ()) if i < size]] = SPECIAL
        self._seed = seed_number(seed)
        self._passes = SharedEpoch()
        self._rank = 0
        # The process that `_stream` was chosen for, and its batches so far.
        self._process, self._stream, self._calls = 0, 0, 0

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        columns, numbers = columns_of(rows)
        if columns:
            self._mask(columns, numbers)
        return self._pad(columns, numbers)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is not in the process group, and could not ask for the rank.
        return {**self.__dict__, "_rank": self._current_rank()}

    def _current_rank(self) -> int:
        return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else self._rank

    def _seek(self, stream: int) -> None:
        """Ties the next masks to a place in training, so that they do not depend on workers or restarts."""
        self._process, self._stream, self._calls = os.getpid(), stream, 0

    def _next_key(self) -> int:
        if self._process != os.getpid():
            worker = get_worker_info()
            place = () if worker is None else (self._passes.begin_pass(), worker.id)
            self._seek(stream_key(self._current_rank(), *place))
        self._calls += 1
        return stream_key(self._seed, self._stream, self._calls)

    def _mask(self, columns: dict[str, Any], rows: Int64s | None) -> None:
        """Replaces `input_ids` and `labels` in the columns, before they are padded or packed."""
        inputs = required_inputs(columns, rows)
        spared = None
        if "attention_mask" in columns:
            spared = ~token_flags(columns, "attention_mask", inputs, rows)
        if "special_tokens_mask" in columns:
            special = token_flags(columns, "special_tokens_mask", inputs, rows)
            spared = special if spared is None else spared | special
        # Hugging Face's whole-word masking asks for offset_mapping, and no model takes it.
        for unused in ("special_tokens_mask", "offset_mapping", "label", "label_ids"):
            columns.pop(unused, None)
        columns["input_ids"], columns["labels"] = mask_tokens(
            inputs, spared, self._traits, self._mask_id, self._label_pad, self._probabilities, self._next_key()
        )


def required_inputs(columns: dict[str, Any], rows: Int64s | None) -> Cells:
    if "input_ids" not in columns:
        raise ValueError(f"column 'input_ids' is missing from the rows, which have {list(columns)}. Tokenize first.")
    return read_tokens(columns["input_ids"], "input_ids", rows)
