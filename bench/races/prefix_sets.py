"""Real rows that begin alike."""

from functools import cache
from typing import Any

import transformers
from sets import read_rows

# A prompt and its answer.
Row = tuple[str, str]


def _text_of(messages: list[dict[str, str]]) -> str:
    return "".join(f"{message['role']}: {message['content']}\n" for message in messages)


def pairs() -> list[list[Row]]:
    rows: list[Any] = read_rows("prefixes/oasst_pairs.jsonl")
    return [[(_text_of(row["prompt"]), _text_of(row[side])) for side in ("chosen", "rejected")] for row in rows]


def groups(examples: int = 0) -> list[list[Row]]:
    rows: list[Any] = read_rows("prefixes/gsm8k_groups.jsonl")
    worked = "".join(f"Question: {row['prompt']}\nAnswer: {row['completions'][-1]}\n\n" for row in rows[:examples])
    return [
        [(f"{worked}Question: {row['prompt']}\nAnswer:", f" {answer}") for answer in row["completions"]]
        for row in rows[examples:]
    ]


@cache
def tokenizer() -> Any:
    """GPT-2's kind, with 8,000 tokens that are learnt from these texts."""
    gpt2 = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")
    return gpt2.train_new_from_iterator(["".join(rows[-1]) for rows in pairs() + groups()], 8000, show_progress=False)
