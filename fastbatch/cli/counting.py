"""Columns of text or of chats, as words or as a tokenizer's tokens."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastbatch._core.arguments import Array, Int64s
from fastbatch.cli.reading.blocks import Block
from fastbatch.reporting.savings import Measured
from fastbatch.table.parts import Part

Chat = list[dict[str, Any]]
# CSV can only hold a chat as text.
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
# In characters. The tokenizer takes about a hundred bytes for each, so a very long row is cut before spaces.
_TOKENIZED_AT_ONCE, _LONGEST_TOKENIZED = 1 << 18, 1 << 21
_PIECE = re.compile(rf".{{1,{_TOKENIZED_AT_ONCE}}}(?= |$)|.{{1,{_TOKENIZED_AT_ONCE}}}", re.DOTALL)


class Texts:
    """A row has one sequence of the columns `names`, or one for each of its answers, which goes on from them."""

    def __init__(self, first: Block, names: Sequence[str], answers: Sequence[str], tokenizer: Any) -> None:
        """The first block decides for all which columns hold chats."""
        self._names, self._tokenizer = names, tokenizer
        self._of_chats = {name for name in names if _are_chats(first.filled(name, "--text"))}
        # For each column of answers, the columns of its sequences.
        self._answers = {name: [*names, name] for name in answers}
        for name in answers:
            expanded, _ = _with_answers(first, name)
            if _are_chats(cells := expanded.filled(name, "--answers")):
                self._of_chats.add(name)
                chat = _chat(cells[0], expanded, name, 0)
                if chat and chat[0]["role"] in ("system", "user"):  # It holds its own prompt.
                    self._answers[name] = [name]

    def measured(self, block: Block) -> Measured:
        def read(rows: Int64s) -> list[list[Array]]:
            return self._by_row(block.taken(rows.tolist()), self._numbered)

        if self._answers:
            return Measured([Part.of([(max(lengths), lengths) for lengths in self._by_row(block, len)])], read)
        lengths = np.fromiter(map(len, self._sequences(block, self._names)), np.int64)
        return Measured([Part(lengths, lengths)], read)

    def _by_row(self, block: Block, keep: Callable[[list[Any]], Any]) -> list[list[Any]]:
        if not self._answers:
            return [[keep(tokens)] for tokens in self._sequences(block, self._names)]
        kept: list[list[Any]] = [[] for _ in block.places]
        for name, columns in self._answers.items():
            expanded, rows = _with_answers(block, name)
            for row, tokens in zip(rows, self._sequences(expanded, columns), strict=True):
                kept[row].append(keep(tokens))
        return kept

    def _sequences(self, block: Block, names: Sequence[str]) -> Iterator[list[Any]]:
        """Gives the tokens of each row, when these columns are read as one sequence. Without a tokenizer, its words."""
        tokenizer = self._tokenizer
        if self._of_chats.isdisjoint(names):
            texts = [block.texts(name) for name in names]
            words = map(str.split, map(" ".join, zip(*texts, strict=True)))
            return words if tokenizer is None else tokenized(tokenizer, texts)
        chats: list[Chat] = [[] for _ in block.places]
        for number, name in enumerate(names):
            is_chat, role = name in self._of_chats, "assistant" if number else "user"
            for row, cell in enumerate(block.filled(name, "--text") if is_chat else block.texts(name)):
                chats[row] += _chat(cell, block, name, row) if is_chat else [{"role": role, "content": cell}]
        if tokenizer is None:
            return (" ".join(map(_text_of, chat)).split() for chat in chats)
        return tokenized(tokenizer, [_templated(chats, tokenizer, block, names[0])], add_special_tokens=False)

    def _numbered(self, tokens: list[Any]) -> Array:
        return np.fromiter(map(hash, tokens) if self._tokenizer is None else tokens, np.int64)


def named_tokenizer(name: str) -> Any:
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(
            f"The tokenizer {name!r} could not be loaded: {reason} Give a model's name or folder."
        ) from None


def tokenized(tokenizer: Any, texts: list[list[str]], **options: bool) -> Iterator[list[int]]:
    """Before any truncation. Two columns are pairs."""
    tokenize = partial(tokenizer, verbose=False, return_attention_mask=False)
    sizes = [sum(map(len, row)) for row in zip(*texts, strict=True)]
    start, total = 0, 0
    for row, size in enumerate([*sizes, _TOKENIZED_AT_ONCE + 1]):
        if (total := total + size) > _TOKENIZED_AT_ONCE:
            yield from tokenize(*(column[start:row] for column in texts), **options)["input_ids"] if row > start else ()
            start, total = row, size
        if size > _LONGEST_TOKENIZED:
            pieces = (piece for column in texts for piece in _PIECE.findall(column[row]))
            ids = [token for piece in pieces for token in tokenize(piece, add_special_tokens=False)["input_ids"]]
            yield tokenize(*([""] for _ in texts), **options)["input_ids"][0] + ids
            start, total = row + 1, 0


def _with_answers(block: Block, name: str) -> tuple[Block, list[int]]:
    """A row for each answer in this column, and the row that each is from. A cell has one answer, or a list."""
    answers, rows = list[Any](), list[int]()
    for row, value in enumerate(block.filled(name, "--answers")):
        is_several = isinstance(value, list) and not (value and _is_message(value[0]))
        if is_several and not value:
            raise ValueError(f"{block.place(name, row)} has no answer. Fill or remove that row.")
        answers += value if is_several else [value]
        rows += [row] * (len(answers) - len(rows))
    return block.taken(rows, {name: answers}), rows


def _is_message(value: object) -> bool:
    return isinstance(value, dict) or (isinstance(value, str) and bool(_WRITTEN_CHAT.match(f"[{value[:99]}")))


def _are_chats(cells: list[Any]) -> bool:
    """A text may begin as a chat does, so all of them must."""
    return isinstance(cells[0], list) or all(isinstance(cell, str) and _WRITTEN_CHAT.match(cell) for cell in cells)


def _chat(value: Any, block: Block, name: str, row: int) -> Chat:
    try:
        messages = json.loads(value) if isinstance(value, str) else value
        if not isinstance(messages, list):
            raise TypeError
        chat = [_message(json.loads(message) if isinstance(message, str) else message) for message in messages]
        [*map(_text_of, chat)]  # It raises for content of another kind.
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ValueError(
            f"{block.place(name, row)} holds {str(value)[:40]!r}, which is no chat. Give every row plain text, "
            'or every row a JSON list of messages, such as [{"role": "user", "content": "Hello"}], '
            "each with its content."
        ) from None
    return chat


def _message(given: dict[str, Any]) -> dict[str, Any]:
    if "role" not in given:
        return {"role": _SHAREGPT_ROLES.get(given["from"], given["from"]), "content": given["value"]}
    if len(given) == 2 and type(given["role"]) is str and type(given.get("content")) is str:  # As nearly all are.
        return given
    if given.get("content") is None and given.get("tool_calls") is None:
        raise KeyError("content")
    return {"content": "", **_without_nulls(given)}


def _without_nulls(value: Any) -> Any:
    """Arrow gives every message the fields that any has, and a template would take those for given."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _text_of(message: dict[str, Any]) -> str:
    content = message["content"]
    return content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)


def _templated(chats: list[Chat], tokenizer: Any, block: Block, name: str) -> list[str]:
    if tokenizer.chat_template is None:
        raise ValueError(
            f"Column {name!r} holds chats, and the tokenizer {tokenizer.name_or_path!r} has no chat template. "
            "Give that of a chat model, or leave out --tokenizer to count words."
        )
    texts, tools = [], block.column("tools", "--text") if block.has("tools") else [None] * len(chats)
    for row, (chat, offered) in enumerate(zip(chats, tools, strict=True)):
        try:
            given = json.loads(offered) if isinstance(offered, str) and offered else offered
            listed = _without_nulls(given) if isinstance(given, list) and given else None
            texts.append(tokenizer.apply_chat_template(chat, tools=listed, tokenize=False))
        except Exception as error:  # A template may raise anything.
            raise ValueError(
                f"{block.place(name, row)}: the chat template refuses it ({error}). Mend or remove that row."
            ) from None
    return texts
