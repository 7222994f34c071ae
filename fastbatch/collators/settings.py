"""A collator's options, checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Protocol

import numpy as np

from fastbatch._core.arguments import one_of, optional_number, whole_number
from fastbatch._core.buffers import MAX_LENGTH
from fastbatch._core.cells import Cells, place
from fastbatch.collators.conventions import of_model, of_processor, tokenizer_in
from fastbatch.planning.cost import Padded

IGNORED_LABEL = -100
_LOWEST = -(2**63)
# A tokenizer without a limit has 1e30 as its model_max_length.
_NO_MODEL_LIMIT = 10**12


class Tokenizer(Protocol):
    """What masking asks of one. Its special ids, side and limit are read by Hugging Face's names, if it has them."""

    def __len__(self) -> int: ...

    def get_vocab(self) -> dict[str, int]: ...


@dataclass
class Settings:
    """See `Collator`."""

    tokenizer: Tokenizer | None = None
    pad_token_id: int | None = None
    pad_values: Mapping[str, float] | None = None
    pad_to_multiple_of: int | None = None
    label_pad: int = IGNORED_LABEL
    return_tensors: str = "pt"
    label_padding: str = "inputs"
    adds_positions: bool = False
    padding: object = True
    max_length: int | None = None
    model: Any = None
    per_token: Mapping[str, bool] = field(default_factory=dict)
    pad_choices: bool = False
    # Whether its labels are the next tokens.
    is_causal: bool = False

    def __post_init__(self) -> None:
        self.conventions = of_processor(self.tokenizer) | of_model(self.model)
        self.tokenizer = tokenizer = tokenizer_in(self.tokenizer)
        self.pads = dict(self.pad_values or {})
        if not isinstance(self.per_token, Mapping) or not all(type(value) is bool for value in self.per_token.values()):
            raise ValueError(f"per_token must map column names to True or False, not {self.per_token!r}.")
        self.token_names = tuple(getattr(tokenizer, "model_input_names", ()))
        self.pad_box = getattr(tokenizer, "pad_token_box", None)
        for name, value in self.pads.items():
            if not isinstance(value, Real) or (isinstance(value, int) and not _LOWEST <= value < -_LOWEST):
                raise ValueError(f"pad_values[{name!r}] must be a number that fits 64 bits, not {value!r}.")
        pad_id = getattr(tokenizer, "pad_token_id", None) if self.pad_token_id is None else self.pad_token_id
        self.pad_token_id = optional_number("pad_token_id", self.pads.get("input_ids", pad_id), _LOWEST)
        if tokenizer is not None and self.pad_token_id is None:
            raise no_pad_token("input_ids")
        self.pad_type_id = int(getattr(tokenizer, "pad_token_type_id", 0))
        self.adds_mask = "attention_mask" in getattr(tokenizer, "model_input_names", ["attention_mask"])
        one_of("label_padding", self.label_padding, "auto", "none", "longest", "inputs")
        self.label_pad = whole_number("label_pad_token_id", self.label_pad, _LOWEST)
        self.as_torch = one_of("return_tensors", self.return_tensors, "pt", "np") == "pt"
        self.has_model = self.model is not None
        self.model = self.model if hasattr(self.model, "prepare_decoder_input_ids_from_labels") else None

        self.pad_to_multiple_of = optional_number("pad_to_multiple_of", self.pad_to_multiple_of, most=MAX_LENGTH)
        self.max_length = optional_number("max_length", self.max_length, most=MAX_LENGTH)
        padding = getattr(self.padding, "value", self.padding)
        one_of("padding", padding, True, False, "longest", "max_length", "do_not_pad")
        self.padding = padding not in (False, "do_not_pad")
        self.cost = Padded(self.pad_to_multiple_of if self.padding else None)
        if padding == "max_length":
            limit = int(self.max_length or getattr(tokenizer, "model_max_length", _NO_MODEL_LIMIT))
            if limit >= _NO_MODEL_LIMIT:
                raise ValueError('padding="max_length" needs max_length.')
            self.cost = replace(self.cost, fixed=self.cost.width(limit))

    def check_choices(self, ids: Cells, given: object) -> None:
        """Refuses unequally many choices. transformers' heads have no mask for them, so filler would be an answer."""
        if self.pad_choices or ids.shortest or not isinstance(given, list):
            return
        if (fewest := min(counts := [*map(len, given)])) < max(counts):
            raise ValueError(
                f"{place(ids.name, ids.rows, counts.index(fewest))} has {fewest:,} choices and another row of its "
                f"batch {max(counts):,}, so filler choices would enter the softmax. Batch rows that have equally "
                f'many, with fb.ShapeSampler([(len(row["{ids.name}"]), 1) for row in rows], batch_size), or one row '
                "at a time. If your loss leaves out choices whose attention_mask is all 0, pass pad_choices=True."
            )

    def width(self, cells: Cells, cost: Padded) -> int:
        if not self.padding:
            return common_length(cells, "Pass padding=True")
        if 0 < cost.fixed < cells.longest:
            raise ValueError(
                f"{cells.place(int(cells.lengths().argmax()))} has {cells.longest:,} values, more than "
                f"max_length={cost.fixed:,}. Collators never truncate: do that when tokenizing, or raise max_length."
            )
        return cost.width(cells.longest)


def common_length(cells: Cells, remedy: str) -> int:
    if cells.shortest != cells.longest:
        lengths = cells.lengths()
        line = int(np.argmax(lengths != lengths[0]))
        raise ValueError(
            f"{cells.place(line)} has {lengths[line]:,} values and the first has {lengths[0]:,}. {remedy}."
        )
    return cells.longest


def no_pad_token(name: str) -> ValueError:
    remedy = "Set tokenizer.pad_token = tokenizer.eos_token, or pass pad_token_id=."
    return ValueError(f"There is no pad token for column {name!r}. {remedy}")
