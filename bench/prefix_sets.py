"""Real rows that begin alike, as texts and as batches of tokens."""

import json
import random
from functools import cache, partial
from typing import Any

import transformers
from sets import read_rows

# A prompt and its answer.
Row = tuple[str, str]
RERANKING = "Judge whether the document answers the query. Reply with yes or no.\nQuery: {}\nDocument: {}\nAnswer:"


def text_of(messages: list[dict[str, Any]]) -> str:
    calls = (json.dumps(message["tool_calls"]) if "tool_calls" in message else "" for message in messages)
    return "".join(f"{own['role']}: {own['content']}{call}\n" for own, call in zip(messages, calls, strict=True))


def pairs() -> list[list[Row]]:
    rows = read_rows("prefixes/oasst_pairs.jsonl")
    return [[(text_of(row["prompt"]), text_of(row[side])) for side in ("chosen", "rejected")] for row in rows]


def groups(examples: int = 0) -> list[list[Row]]:
    rows: list[Any] = read_rows("prefixes/gsm8k_groups.jsonl")
    worked = "".join(f"Question: {row['prompt']}\nAnswer: {row['completions'][-1]}\n\n" for row in rows[:examples])
    return [
        [(f"{worked}Question: {row['prompt']}\nAnswer:", f" {own}") for own in row["completions"]]
        for row in rows[examples:]
    ]


def passages() -> list[list[Row]]:
    rows: list[Any] = read_rows("prefixes/selqa_rerank.jsonl")
    return [[(RERANKING.format(row["query"], own), " yes") for own in row["documents"]] for row in rows]


def turns(chats: int | None = None) -> list[list[Row]]:
    """For each chat, a row for each of the assistant's turns."""
    rows: list[Any] = read_rows("prefixes/tau_airline_chats.jsonl")[:chats]
    return [
        [(text_of(chat[:i]), text_of([own])) for i, own in enumerate(chat) if own["role"] == "assistant"]
        for chat in (row["messages"] for row in rows)
    ]


@cache
def tokenizer() -> Any:
    """GPT-2's kind, with 8,000 tokens that are learnt from these texts."""
    gpt2 = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")
    texts = ["".join(group[-1]) for kind in (pairs(), groups(), passages(), turns()) for group in kind]
    return gpt2.train_new_from_iterator(texts, 8000, show_progress=False)


def batches(kind: str, count: int) -> list[list[tuple[list[int], list[int]]]]:
    """Random ones, each of a few of the sets of rows that belong together."""
    together, size = {
        "pairs": lambda: (pairs(), 4),
        "groups": lambda: (groups(), 2),
        "groups after examples": lambda: (groups(4), 1),
        "passages": lambda: (passages(), 1),
        "tool chats": lambda: ([chat[-1:] for chat in turns()], 4),
        "turns of tool chats": lambda: ([[row] for chat in turns(16) for row in chat], 4),
    }[kind]()
    chosen = random.Random(0).sample(together, count * size)
    encode = partial(tokenizer().encode, verbose=False)
    by_batch = ([row for rows in chosen[i : i + size] for row in rows] for i in range(0, len(chosen), size))
    return [[(encode(prompt), encode(answer)) for prompt, answer in rows] for rows in by_batch]
