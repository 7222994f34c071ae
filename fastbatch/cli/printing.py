"""Messages, in which a file's name or contents must not act on the terminal."""

import sys


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def tell(line: str) -> None:
    print(printable(f"fastbatch: {line}"), file=sys.stderr)
