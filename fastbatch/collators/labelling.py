"""Finding a batch's inputs, masks and labels, and making a language model's, before they are padded or packed."""

import os
from functools import partial

import numpy as np
import torch.distributed as distributed
from torch.utils.data import get_worker_info

from fastbatch._core.arguments import Int64s, seed_number, whole_number
from fastbatch._core.buffers import as_array
from fastbatch._core.cells import Cells
from fastbatch._core.fill import SPECIAL, mask_tokens
from fastbatch._core.lists import read_tokens
from fastbatch._core.passes import SharedEpoch
from fastbatch._core.plans import stream_key
from fastbatch.collators.batch import Batch, Draft
from fastbatch.collators.settings import Settings
from fastbatch.collators.words import word_traits
from fastbatch.table.row_source import Columns

LABELS = ("labels", "label", "label_ids")


def required_inputs(columns: Columns, rows: Int64s | None) -> Cells:
    if "input_ids" not in columns:
        raise ValueError(f"column 'input_ids' is missing from the rows, which have {list(columns)}. Tokenize first.")
    return read_tokens(columns["input_ids"], "input_ids", rows)


def token_mask(columns: Columns, name: str, inputs: Cells, rows: Int64s | None) -> Cells:
    """It stays in the columns as cells, so that it is read once."""
    cells = columns[name] = read_tokens(columns[name], name, rows)
    cells.check_aligned(inputs)
    return cells


def labels_in(columns: Columns) -> bool:
    """Renames them to `labels`, as models call them. A column of only None, as test sets have, is left out."""
    names = [name for name in LABELS if name in columns]
    for name in names:
        values = columns.pop(name)
        if isinstance(values, list) and all(value is None for value in values):
            continue
        if name != "labels" and "labels" in columns:
            raise ValueError(f"The rows have the columns {names}, which all mean labels. Remove all but one.")
        columns["labels"] = values
    return "labels" in columns


def label_next_tokens(label_pad: int, columns: Columns, draft: Draft) -> None:
    inputs = columns["input_ids"] = required_inputs(columns, draft.rows)
    columns["labels"] = read_tokens(columns["labels"], "labels", draft.rows) if labels_in(columns) else inputs
    if "attention_mask" in columns:
        draft.afterwards += (partial(_ignore_masked, label_pad),)


def _ignore_masked(label_pad: int, batch: Batch) -> None:
    np.putmask(as_array(batch["labels"]), as_array(batch["attention_mask"]) == 0, label_pad)


class Masker:
    """See `MaskedLMCollator`. `probabilities` are those of choosing, of replacing and of randomizing."""

    def __init__(
        self,
        settings: Settings,
        probabilities: tuple[float, float, float],
        whole_word_mask: bool,
        seed: int,
        mask_token_id: int | None,
        vocab_size: int | None,
    ) -> None:
        tokenizer, self._label_pad, self._probabilities = settings.tokenizer, settings.label_pad, probabilities
        if not all(0 <= p <= 1 for p in probabilities) or sum(probabilities[1:]) > 1 + 1e-9:
            raise ValueError(
                "mlm_probability, mask_replace_prob and random_replace_prob must lie between 0 and 1, and the "
                f"last two must add up to 1 at most, unlike {probabilities}."
            )
        if mask_token_id is None:
            mask_token_id = getattr(tokenizer, "mask_token_id", None)
        if mask_token_id is None or (tokenizer is None and (vocab_size is None or whole_word_mask)):
            raise ValueError(
                "Masking needs a tokenizer with a mask token, or else mask_token_id= and vocab_size=. "
                "Whole words always need the tokenizer. For a causal model use CausalLMCollator."
            )
        size = whole_number("vocab_size", len(tokenizer or ()) if vocab_size is None else vocab_size, most=2**26)
        self._mask_id = whole_number("mask_token_id", mask_token_id, 0, size - 1)
        self._traits = word_traits(tokenizer, size) if tokenizer and whole_word_mask else np.zeros(size, np.uint8)
        self._traits[[i for i in getattr(tokenizer, "all_special_ids", ()) if i < size]] = SPECIAL
        self._seed = seed_number(seed)
        self._passes = SharedEpoch()
        self._rank = 0
        # The process that `_stream` was chosen for, and its batches so far.
        self._process, self._stream, self._calls = 0, 0, 0

    def __getstate__(self) -> dict[str, object]:
        # A spawned worker is not in the process group, and could not ask for the rank.
        return {**self.__dict__, "_rank": self._current_rank()}

    def _current_rank(self) -> int:
        return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else self._rank

    def seek(self, stream: int) -> None:
        """Ties the next masks to a place in training, so that they do not depend on workers or restarts."""
        self._process, self._stream, self._calls = os.getpid(), stream, 0

    def _next_key(self) -> int:
        if self._process != os.getpid():
            worker = get_worker_info()
            place = () if worker is None else (self._passes.begin_pass(), worker.id)
            self.seek(stream_key(self._current_rank(), *place))
        self._calls += 1
        return stream_key(self._seed, self._stream, self._calls)

    def __call__(self, columns: Columns, draft: Draft) -> None:
        inputs, spared = required_inputs(columns, draft.rows), None
        if "attention_mask" in columns:
            spared = token_mask(columns, "attention_mask", inputs, draft.rows).flat() == 0
        if "special_tokens_mask" in columns:
            special = token_mask(columns, "special_tokens_mask", inputs, draft.rows).flat() != 0
            spared = special if spared is None else spared | special
        # Hugging Face's whole-word masking asks for offset_mapping, and no model takes it.
        for unused in ("special_tokens_mask", "offset_mapping", "label", "label_ids"):
            columns.pop(unused, None)
        masking = self._traits, self._mask_id, self._label_pad, self._probabilities
        columns["input_ids"], columns["labels"] = mask_tokens(inputs, spared, *masking, self._next_key())
