"""Made-up rows with the lengths of real sets, and a tokenizer for them.

Only lengths are taken from the sets: QNLI (Wang et al., 2018, from SQuAD by Rajpurkar et al., 2016), IMDb reviews
(Maas et al., 2011, in the subset of Kaushik et al., 2020), Dolly (Databricks, 2023), and preference pairs from
OpenAssistant (Köpf, Kilcher et al., 2023, and its volunteers). `bench/lengths.py` has the first three.
"""

from typing import Any

import numpy as np
from lengths import lengths_like
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_PERCENTILES = 0, 1, 5, 10, 25, 50, 75, 90, 95, 99, 99.9, 100
_QUANTILES = {
    # OpenAssistant, in GPT-2's tokens.
    "prompt": (3, 7, 8, 12, 22, 73, 234, 454, 602, 1134, 1724, 1736),
    "chosen": (8, 13, 25, 34, 84, 190, 328, 453, 548, 905, 1446, 1581),
    "rejected": (4, 5, 11, 15, 32, 82, 178, 356, 430, 879, 1482, 1604),
    # QNLI's questions and sentences, in BERT's tokens.
    "anchor": (6, 7, 9, 10, 12, 14, 17, 20, 22, 27, 34, 39),
    "positive": (4, 12, 16, 19, 25, 34, 46, 60, 73, 102, 144, 242),
}
# The rank correlation between the lengths of a real pair's two replies.
_REPLIES_CORRELATION = 0.55
_SPECIAL_TOKENS = "<pad>", "<eos>", "<unk>"
VOCABULARY = 1000
MAX_LENGTH = 2048


def make_tokenizer() -> PreTrainedTokenizerFast:
    """Makes a tokenizer in which the word `w7` is token 7."""
    words = [*_SPECIAL_TOKENS, *(f"w{number}" for number in range(len(_SPECIAL_TOKENS), VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "eos_token", "unk_token"), _SPECIAL_TOKENS, strict=True))
    inputs = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_input_names=inputs, **special)


def lengths_of_columns(name: str, rows: int, tiny: bool) -> dict[str, Any]:
    """Draws the length of each row, for each column of a set."""
    draw = np.random.default_rng(0)
    if name in ("preferences", "pairs"):
        columns = ("anchor", "positive") if name == "pairs" else ("prompt", "chosen", "rejected")
        ranks = {column: 100 * draw.random(rows) for column in columns}
        if name == "preferences":
            ranks["rejected"] = np.where(draw.random(rows) < _REPLIES_CORRELATION, ranks["chosen"], ranks["rejected"])
        lengths = {column: np.interp(ranks[column], _PERCENTILES, _QUANTILES[column]).round() for column in columns}
    else:
        lengths = {"input_ids": lengths_like(name, rows)}
    return {column: (2 + drawn // 8 if tiny else drawn).astype(int) for column, drawn in lengths.items()}


def real_tokens(lengths: dict[str, Any]) -> int:
    """Counts the tokens that a stock run needs. A prompt counts once for each reply, and a reply ends with <eos>."""
    if "prompt" not in lengths:
        return int(sum(column.sum() for column in lengths.values()))
    rows = [lengths["prompt"] + lengths[reply] + 1 for reply in ("chosen", "rejected")]
    return int(np.minimum(rows, MAX_LENGTH).sum())


def token_columns(lengths: dict[str, Any]) -> dict[str, list[list[int]]]:
    draw = np.random.default_rng(1)
    return {
        name: [draw.integers(len(_SPECIAL_TOKENS), VOCABULARY, length).tolist() for length in column]
        for name, column in lengths.items()
    }


def text_columns(lengths: dict[str, Any]) -> dict[str, list[str]]:
    columns = token_columns(lengths)
    return {name: ["".join(f" w{token}" for token in row) for row in rows] for name, rows in columns.items()}
