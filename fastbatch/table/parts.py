"""The parts of a row: the columns that are padded each to its own width, and what is real in them."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from fastbatch._core.arguments import Array, Int64s
from fastbatch._core.cells import Cells
from fastbatch._core.lists import read_sequences
from fastbatch.table.columns import blocks, has_choices, has_items, is_sequence
from fastbatch.table.row_source import Row, RowSource, no_column, row_length
from fastbatch.table.sources import numbered_rows, numbers_of

# A row that is read whole may hold a decoded image, or a book.
_SAMPLED_ROWS, _SAMPLED_MASKS, _MASKS_AT_ONCE = 32, 1024, 256
# A row's length in one part, and the real tokens in each of its lines.
Measured = tuple[float, Sequence[float]]


class Part(NamedTuple):
    """Row i takes `lines[i]` lines of one tensor, or one line, and needs the width `lengths[i]`.

    `real` has each line's tokens, without any padding that the row was stored with.
    """

    lengths: Array
    real: Array
    lines: Int64s | None = None

    @staticmethod
    def of(rows: Sequence[Measured]) -> "Part":
        lengths = numbers_of([length for length, _ in rows])
        real = numbers_of([width for _, widths in rows for width in widths])
        lines = np.array([len(widths) for _, widths in rows], np.int64)
        return Part(lengths, real, None if (lines == 1).all() else lines)

    def by_row(self, join: np.ufunc) -> Array:
        """The real tokens of each row's lines, joined."""
        return self.real if self.lines is None else join.reduceat(self.real, self.lines.cumsum() - self.lines)

    def of_lines(self, rows: Int64s) -> Array:
        """The real tokens in each line of these rows, with empty lines for a row that has fewer than the others."""
        if self.lines is None:
            return self.real[rows]
        line = np.arange(self.lines[rows].max(initial=0))
        places = np.minimum((self.lines.cumsum() - self.lines)[rows, None] + line, len(self.real) - 1)
        return np.where(line < self.lines[rows, None], self.real[places], 0).ravel()

    def padded(self, indices: Int64s, offsets: Int64s, widths: Callable[[Array], Array]) -> float:
        """The places in this part's tensors, over those batches. `widths` rounds as the collator does."""
        places = np.diff(offsets) * widths(np.maximum.reduceat(self.lengths[indices], offsets[:-1]))
        lines = 1 if self.lines is None else np.maximum.reduceat(self.lines[indices], offsets[:-1])
        total: float = (places * lines).sum().item()
        return total

    @property
    def has_padding(self) -> bool:
        return not np.array_equal(self.lengths, self.by_row(np.maximum))

    @property
    def most_lines(self) -> int:
        return 1 if self.lines is None else int(self.lines.max())

    def within(self, limit: int) -> "Part":
        return Part(np.minimum(self.lengths, limit), np.minimum(self.real, limit), self.lines)

    @property
    def trimmed(self) -> "Part":
        return Part(self.by_row(np.maximum), self.real, self.lines)


def padded_sizes(parts: Sequence[Part]) -> Array:
    """For a planner: a size for each line. A batch has the lines of its fullest row, so all count as the fullest."""
    return _joined([part.lengths for part in parts for _ in range(part.most_lines)])


def real_sizes(parts: Sequence[Part]) -> Array:
    every = np.arange(len(parts[0].lengths))
    return _joined(
        [part.real if part.lines is None else part.of_lines(every).reshape(len(every), -1) for part in parts]
    )


def _joined(columns: list[Array]) -> Array:
    return columns[0] if len(columns) == 1 else np.column_stack(columns)


def mask_of(name: str) -> str | None:
    return name.removesuffix("input_ids") + "attention_mask" if name.endswith("input_ids") else None


def real_tokens(mask: Cells, least: int | None = None) -> Int64s:
    """How many values of each line are not zero, or else are `least` at least."""
    values = mask.flat(mask.dtype)
    real = values.astype(bool) if least is None else values >= least
    before: Int64s = np.append(0, real.cumsum())[np.append(0, mask.lengths().cumsum())]
    return np.diff(before)


def measured(row: Row, name: str, number: int) -> Measured:
    """Ids are real where their mask says so, and labels where they are not negative."""
    length, columns = row_length(row, name, number), row if isinstance(row, Mapping) else {name: row}
    value: Any = columns[name]
    mask: Any = columns.get(mask_of(name) or "")
    if not has_items(value) or not length:
        return length, [length]
    if name == "labels" and not is_sequence(value[0]):
        return length, [int(np.count_nonzero(np.asarray(value) >= 0))]
    nested = has_choices(name) and is_sequence(value[0])
    if not has_items(mask) or len(mask) != len(value) or is_sequence(mask[0]) != nested:
        return length, [*map(len, value)] if nested else [length]
    return length, [*map(_kept, mask)] if nested else [_kept(mask)]


def lines_in(row: Row, name: str) -> int:
    """A row's choices, or 1."""
    value = row[name] if isinstance(row, Mapping) else row
    return len(value) if has_choices(name) and len(value) and is_sequence(value[0]) else 1


def token_lines(row: Row) -> list[Array]:
    """The ids that a row's mask keeps, for each of its choices or for itself."""
    columns = row if isinstance(row, Mapping) else {"input_ids": row}
    ids, mask = columns["input_ids"], columns.get("attention_mask", ())
    is_masked = has_items(mask) and len(mask) == len(ids)
    if len(ids) and is_sequence(ids[0]):
        choices = zip(ids, mask if is_masked else [()] * len(ids), strict=True)
        return [line for ids, kept in choices for line in token_lines({"input_ids": ids, "attention_mask": kept})]
    return [np.asarray(ids)[np.asarray(mask) != 0] if is_masked and np.ndim(mask) == 1 else np.asarray(ids)]


def _kept(mask: Any) -> int:
    return len(mask) - mask.count(0) if isinstance(mask, list) else int(np.count_nonzero(np.asarray(mask)))


def parts_in_rows(rows: Iterable[tuple[int, Row]], names: Sequence[str]) -> list[Part]:
    """Of rows with their numbers, each of which is read once."""
    by_row = [[measured(row, name, number) for name in names] for number, row in rows]
    return [Part.of([of_row[i] for of_row in by_row]) for i in range(len(names))]


def parts_in(source: RowSource, names: Sequence[str]) -> list[Part]:
    """From offsets, unless a sample shows choices, or there are no buffers."""
    if len(source) and source.names is not None and (missing := [name for name in names if name not in source.names]):
        raise no_column(missing[0], source.names, 0)
    chosen = source.select({*names, *filter(None, map(mask_of, names))})
    sample = parts_in_rows(sampled_rows(chosen), names)
    if any(part.lines is not None for part in sample) or (chosen.names is None and _has_several(chosen, names)):
        return parts_in_rows(numbered_rows(chosen), names)
    lengths = [source.sizes(name) for name in names]
    return [Part(of_column, _real(chosen, name, of_column)) for name, of_column in zip(names, lengths, strict=True)]


def _has_several(source: RowSource, names: Sequence[str]) -> bool:
    """Whether rows have more to count than one length. Only some of a list's may have a mask."""
    return len(names) > 1 or any(isinstance(row, Mapping) for _, row in sampled_rows(source))


def sampled_rows(source: RowSource) -> list[tuple[int, Row]]:
    return list(numbered_rows(source, _evenly(len(source), _SAMPLED_ROWS)))


def _evenly(rows: int, most: int) -> Int64s:
    return np.arange(0, rows, rows // (most + 1) + 1, dtype=np.int64)


def _real(source: RowSource, name: str, lengths: Array) -> Array:
    """A pass over every token is made only if a sample has padding."""
    marks = name if name == "labels" else mask_of(name)
    if marks is None or marks not in (source.names or ()) or not len(source):
        return lengths
    column = source.select([marks])

    def count(rows: Int64s) -> Array:
        """A column that is null, or is no flag for each token, says nothing of padding."""
        try:
            values = column.cells(rows, rows)[marks]
            cells = values if isinstance(values, Cells) else read_sequences(values, marks, rows)
        except ValueError:
            return lengths[rows]
        if cells.scalar or len(cells.shape) > 1 or not np.array_equal(cells.lengths(), lengths[rows]):
            return lengths[rows]
        return real_tokens(cells, 0 if marks == name else None)

    # Rows that were padded beforehand are likely to be the longest.
    longest = np.flatnonzero(lengths == lengths.max())
    sample = np.append(_evenly(len(source), _SAMPLED_MASKS), longest[_evenly(len(longest), _SAMPLED_ROWS)])
    if all(
        np.array_equal(count(rows), lengths[rows]) for rows in np.array_split(sample, len(sample) // _SAMPLED_ROWS + 1)
    ):
        return lengths
    progress = tqdm(list(blocks(len(source), _MASKS_AT_ONCE)), desc="Reading masks", delay=1, leave=False)
    return np.concatenate([count(rows) for rows in progress])


def token_columns(source: RowSource, wanted: Container[str] | None = None, is_seq2seq: bool = False) -> list[str]:
    """The columns of ids, with `input_ids` first, and labels if they are a sequence of their own. Maybe none."""
    if not len(source):
        return ["input_ids"]
    first = dict.fromkeys(source.names) if source.names is not None else source.rows(np.zeros(1, np.int64))[0]
    if not isinstance(first, Mapping):
        return ["input_ids"] if has_items(first) and not any(map(_is_no_id, first[:1])) else []
    present = [name for name in first if name == "input_ids" or wanted is None or name in wanted]
    names = sorted((name for name in present if str(name).endswith("input_ids")), key="input_ids".__ne__)
    if names and "labels" in present and _are_own_sequence(source.select([names[0], "labels"]), names[0], is_seq2seq):
        return [*(name for name in names if name != "decoder_input_ids"), "labels"]
    return names


def _is_no_id(value: object) -> bool:
    return isinstance(value, (str, Mapping)) or is_sequence(value)


def _are_own_sequence(source: RowSource, ids: str, is_seq2seq: bool) -> bool:
    """A tagger's labels are as long as its ids, and a vector of classes is always equally long."""
    rows = [row for _, row in sampled_rows(source)]
    labels = [row.get("labels") for row in rows]
    if not all(has_items(row) and not any(map(_is_no_id, row[:1])) for row in labels):
        return False
    lengths = [*map(len, labels)]
    differ = any(has_items(row.get(ids)) and len(row[ids]) != length for row, length in zip(rows, lengths, strict=True))
    return is_seq2seq or (differ and len(set(lengths)) > 1)
