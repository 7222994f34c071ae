"""Seeded rows as BERT's tokenizer gives them, and a tokenizer that is made without a download."""

from functools import cache
from typing import Any

import datasets
import numpy as np
import tokenizers
import transformers
from lengths import lengths_like

VOCABULARY = 30522
_SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
_SPECIAL |= {"mask_token": "[MASK]"}


@cache
def tokenizer() -> Any:
    words = [*_SPECIAL.values(), *map(str, range(len(_SPECIAL), VOCABULARY))]
    model = tokenizers.models.WordLevel({word: number for number, word in enumerate(words)}, "[UNK]")
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), model_input_names=names, **_SPECIAL
    )


@cache
def dataset_like(name: str, rows: int) -> datasets.Dataset:
    """With masks, type ids and a label, in the types that `datasets` stores them in."""
    generator, lengths = np.random.default_rng(0), lengths_like(name, rows).tolist()
    ids = [[2, *generator.integers(len(_SPECIAL), VOCABULARY, n - 2).tolist(), 3] for n in lengths]
    marks = {"token_type_ids": [[0] * n for n in lengths], "attention_mask": [[1] * n for n in lengths]}
    return datasets.Dataset.from_dict({"input_ids": ids, **marks, "label": generator.integers(0, 2, rows)})
