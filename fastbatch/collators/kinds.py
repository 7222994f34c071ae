"""The padding collators. Each puts a padder together with a way to make labels."""

import copy
from collections.abc import Callable, Mapping
from functools import partial, singledispatch
from typing import Any, Literal, NamedTuple

from fastbatch._core.arguments import one_of
from fastbatch.collators.batch import Batch, Draft
from fastbatch.collators.documents import BOUNDS
from fastbatch.collators.forms import Given, columns_of
from fastbatch.collators.labelling import LOSS_MASKS, next_tokens
from fastbatch.collators.masking import CONSUMED, Masker
from fastbatch.collators.packing import Packer
from fastbatch.collators.padder import Padder
from fastbatch.collators.settings import Settings, Tokenizer
from fastbatch.table.row_source import Collate, Columns


class Collator:
    """Pads rows into a batch, for classification, token labels, seq2seq, multiple choice, images and audio.

    Integers become int64 and Python floats float32; arrays with several axes, images and audio keep
    their dtype. Text and other objects come through as lists. `label` becomes `labels`, and
    `label_padding` says how those are padded: "none", "longest" (seq2seq), "inputs" (token labels), or
    "auto", which pads only sequences of integers. `pad_values` maps column names to pad values.
    What has an entry for each token is padded as its tokens are; `per_token` maps column names to whether they
    do, for the rare case that the rows do not show it. `tokenizer` may be a processor. `pad_choices` allows rows
    with unequally many choices, for a loss that leaves out those whose `attention_mask` is all 0.
    The other arguments mean what they do in Hugging Face's collators.

    >>> Collator(pad_token_id=0)([{"input_ids": [5]}, {"input_ids": [6, 7]}])["input_ids"].tolist()
    [[5, 0], [6, 7]]
    """

    _is_causal = False

    def __init__(
        self,
        tokenizer: Tokenizer | None = None,
        *,
        pad_token_id: int | None = None,
        padding_side: Literal["left", "right"] | None = None,
        pad_values: Mapping[str, float] | None = None,
        label_padding: Literal["auto", "none", "longest", "inputs"] = "auto",
        return_position_ids: bool = False,
        padding: bool | str = True,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        label_pad_token_id: int = -100,
        return_tensors: Literal["pt", "np"] = "pt",
        model: object = None,
        per_token: Mapping[str, bool] | None = None,
        pad_choices: bool = False,
    ) -> None:
        self._side = one_of("padding_side", padding_side, None, "left", "right")
        settings = Settings(
            tokenizer=tokenizer,
            pad_token_id=pad_token_id,
            pad_values=pad_values,
            pad_to_multiple_of=pad_to_multiple_of,
            label_pad=label_pad_token_id,
            return_tensors=return_tensors,
            label_padding=label_padding,
            adds_positions=return_position_ids,
            padding=padding,
            max_length=max_length,
            model=model,
            per_token=per_token or {},
            pad_choices=pad_choices,
            is_causal=self._is_causal,
        )
        self.tokenizer = settings.tokenizer  # Trainer saves it with each checkpoint.
        self.pad_to_multiple_of, self.batch_cost = settings.pad_to_multiple_of, settings.cost
        self._padder = Padder(settings)
        self._labeller: Callable[[Columns, Draft], None] | None = None

    def __call__(self, rows: Given) -> Batch:
        columns, numbers = columns_of(rows, not self._is_causal)
        # Users switch a tokenizer's side between training and generation.
        draft = Draft(numbers, (self._side or getattr(self.tokenizer, "padding_side", None)) == "left", rows)
        if self._labeller is not None and columns:
            self._labeller(columns, draft)
        return self._padder.pad(columns, draft)


class CausalLMCollator(Collator):
    """Pads like `Collator`, and adds unshifted `labels` unless the rows have them.

    Padding is ignored by its place, so an end-of-text token keeps its label when it is also the pad token. So are
    the tokens that a row's `completion_mask` or `assistant_masks` leave out, and those that stand for images or sound.
    """

    _is_causal = True

    def __init__(self, tokenizer: Tokenizer | None = None, **options: Any) -> None:
        super().__init__(tokenizer, label_padding="inputs", **options)
        self._labeller = partial(next_tokens, self._padder.settings)


class MaskedLMCollator(Collator):
    """Pads like `Collator`, hides `mlm_probability` of the tokens or whole words, and adds their `labels`.

    Of those, `mask_replace_prob` become the mask token and `random_replace_prob` a random one. Masks
    follow from `seed`, and differ between batches, epochs, workers, ranks and copies. Without a tokenizer,
    pass `pad_token_id`, `mask_token_id` and `vocab_size`, and mark special tokens in `special_tokens_mask`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None = None,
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
        probabilities = mlm_probability, mask_replace_prob, random_replace_prob
        self._labeller = Masker(self._padder.settings, probabilities, whole_word_mask, seed, mask_token_id, vocab_size)

    def __copy__(self) -> "MaskedLMCollator":
        """Makes a copy that has its own masks."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _labeller=copy.copy(self._labeller))
        return twin


class Parts(NamedTuple):
    """What a collator of ours is made of, for loaders and checks. Another library's has none of them."""

    padder: Padder | None = None
    masker: Masker | None = None
    packer: Packer | None = None
    # For a packer: the same rows one to a line, where predictions must stay one to a row.
    unpacked: Collate | None = None

    @property
    def columns_read(self) -> frozenset[str]:
        """The columns that decide its labels, and so must not be removed as unused."""
        if self.masker is not None:
            return LOSS_MASKS.union(CONSUMED, ["word_ids", "mm_token_type_ids"], BOUNDS if self.packer else ())
        is_causal = self.padder is not None and self.padder.settings.is_causal
        return LOSS_MASKS.union(BOUNDS, ["mm_token_type_ids"]) if is_causal else frozenset()


@singledispatch
def parts_of(collator: object) -> Parts:
    return Parts()


parts_of.register(
    Collator,
    lambda collator: Parts(collator._padder, collator._labeller if isinstance(collator._labeller, Masker) else None),
)
