"""CoNLL and its kin: a word with its tags on each line, and a blank line after each sentence."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, zip_longest

from fastbatch.cli.printing import tell
from fastbatch.cli.reading.blocks import Block, Sought, chunks, numbered_names
from fastbatch.cli.reading.lines import TextFile, suffix_of

CONLL = ".conll", ".conllu", ".conllx", ".iob", ".iob2", ".bio"
# The start of a document, or a comment. A word may begin with "#" too.
_NO_WORD = re.compile(r"-DOCSTART-|# [a-z]|#.*=")
_CHARACTERS_LOOKED_AT = 1 << 16


def has_a_word_a_line(text: TextFile, sought: Sought) -> bool:
    """A file of another name has if it begins with runs of lines that all have equally many words, and no header."""
    if suffix_of(text.path) in CONLL:
        return True
    with text.opened() as file:
        top = [words for _, words in _sentences(file.read(_CHARACTERS_LOOKED_AT).split("\n")[:-1], 1)]
    widths = [len(" ".join(fields).split()) for fields in chain(*top)]
    if not 2 < 2 * len(top) <= len(widths) or not 1 < min(widths) == max(widths) or sought.is_among(top[0][0]):
        return False
    tell(f"{text.path} is read as CoNLL, with a word on each line. If each line is a row, pass --no-conll.")
    return True


def read_sentences(text: TextFile) -> Iterator[Block]:
    """Gives a row for each sentence. The column of its words is called "text", and the others have their numbers."""
    sentences = _sentences(text.lines(), text.skipped + 1)
    if (first := next(sentences, None)) is None:
        return iter(())
    numbers, names = [word[0] for word in first[1] if word[0].isdecimal()], numbered_names(len(first[1][0]))
    is_numbered = len(names) > 2 and first[1][-1][0][:1].isdecimal() and numbers == numbered_names(len(numbers) or 1)
    names[is_numbered] = "text"

    def columns(words: list[list[str]]) -> list[str]:
        # A word stands for its number. Contractions and empty nodes have numbers such as 1-2 and 2.1, and are no words.
        kept = ([*word[1:2], *word[1:]] for word in words if word[0].isdecimal()) if is_numbered else words
        return [" ".join(column) for _, *column in zip_longest(names, *kept, fillvalue="")]

    records = ((line, columns(words), sum(map(len, chain(*words)))) for line, words in chain([first], sentences))
    return (Block.of_lists(text.path, names, places, rows, "line") for places, rows in chunks(records))


def _sentences(lines: Iterable[str], start: int) -> Iterator[tuple[int, list[list[str]]]]:
    """Gives each sentence's first line, and the fields of its words."""
    for _, run in groupby(enumerate(map(str.strip, lines), start), lambda line: not line[1]):
        if words := [(number, line) for number, line in run if line and not _NO_WORD.match(line)]:
            yield words[0][0], [line.split("\t" if "\t" in line else None) for _, line in words]
