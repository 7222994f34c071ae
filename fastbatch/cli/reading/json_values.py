"""Going through a JSON document a value at a time, since the standard library would read it whole."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from fastbatch.cli.reading.blocks import BLOCK_BYTES, LONGEST_ROW, too_deep, too_long

_SPACE, _WHOLE_NUMBERS = re.compile(r"\s*"), re.compile(r"[0-9][0-9, \n]*,")
# A value that ends, or fails, this near to the end of what has been read may be cut short.
_MARGIN = 16


def not_json(line: int, reason: str) -> ValueError:
    return ValueError(f"line {line} is not JSON ({reason}). Mend it, or pass --skip-lines for a title above the rows.")


class JsonValues:
    def __init__(self, file: TextIO, line: int) -> None:
        """`line` is the number of the line that the file stands at."""
        self._file, self._line, self._text, self._at = file, line, "", 0
        self._decode = json.JSONDecoder().raw_decode

    def coming(self) -> str:
        """The next character that is no space, or none at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def value(self) -> tuple[Any, int]:
        """The next one, and its characters."""
        self.coming()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
                is_whole = end + _MARGIN < len(self._text)
                if end - self._at > LONGEST_ROW:
                    raise too_long(f"the value at line {self.line()}")
                if is_whole or not self._read_more():
                    size, self._at = end - self._at, end
                    return value, size
            except RecursionError:
                raise too_deep(f"the value at line {self.line()}") from None
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos + _MARGIN >= len(self._text)
                if may_go_on and len(self._text) - self._at > LONGEST_ROW:
                    raise too_long(f"the value at line {self.line()}") from None
                if not (may_go_on and self._read_more()):
                    raise not_json(self._line + error.lineno - 1, error.msg) from None

    def whole_numbers(self) -> list[int]:
        """Inside an array: those that come next and are not its last, which is far quicker than one at a time."""
        if not self.coming().isdigit() or not (run := _WHOLE_NUMBERS.match(self._text, self._at)):
            return []
        try:
            numbers: list[int] = json.loads(f"[{run[0][:-1]}]")
        except json.JSONDecodeError as error:
            raise not_json(self.line() + error.lineno - 1, error.msg) from None
        self._at = run.end()
        return numbers

    def inside(self) -> Iterator[str | None]:
        """Stops before each value of the array or object that comes next, with its key. The caller must take it."""
        closing = "]" if self._take("[{") == "[" else "}"
        if self.coming() == closing:
            self._take(closing)
            return
        while True:
            key = str(self.value()[0]) if closing == "}" else None
            if key is not None:
                self._take(":")
            yield key
            if self._take(f",{closing}") == closing:
                return

    def line(self) -> int:
        return self._line + self._text.count("\n", 0, self._at)

    def _take(self, marks: str) -> str:
        if not (mark := self.coming()) or mark not in marks:
            raise not_json(self.line(), f"Expecting {' or '.join(map(repr, marks))}")
        self._at += 1
        return mark

    def _read_more(self) -> bool:
        """As much again as is waiting, so that a long value is parsed only a few times."""
        waiting = len(self._text) - self._at
        if more := self._file.read(max(min(waiting, LONGEST_ROW + 1 - waiting), BLOCK_BYTES)):
            self._line, self._text, self._at = self.line(), self._text[self._at :] + more, 0
        return bool(more)
