"""Finding a batch's inputs, masks and labels, and making a causal model's."""

import numpy as np

from fastbatch._core.arguments import Array, Int64s
from fastbatch._core.buffers import as_array
from fastbatch._core.cells import Cells
from fastbatch._core.lists import rank_of, read_sequences, read_tokens
from fastbatch.collators import documents
from fastbatch.collators.batch import Batch, Draft, wrapped
from fastbatch.collators.settings import Settings
from fastbatch.common.log import warn
from fastbatch.table.media import MEDIA
from fastbatch.table.row_source import Columns

LABELS = ("labels", "label", "label_ids")
# A token is learnt only where each of these that its row has is not zero.
LOSS_MASKS = frozenset(
    f"{kind}_mask{plural}"
    for kind in ("completion", "assistant", "assistant_tokens", "response", "loss", "label", "labels")
    for plural in ("", "s")
)
_BESIDE_PADDING = LOSS_MASKS | {"mm_token_type_ids"}
_SAY_WHAT_IS_LEARNT = _BESIDE_PADDING | {"attention_mask"}


def required_inputs(columns: Columns, rows: Int64s | None) -> Cells:
    if "input_ids" not in columns:
        raise ValueError(f"column 'input_ids' is missing from the rows, which have {list(columns)}. Tokenize first.")
    return read_tokens(columns["input_ids"], "input_ids", rows)


def token_mask(columns: Columns, name: str, inputs: Cells, rows: Int64s | None) -> Cells:
    """It stays in the columns as cells, so that it is read once."""
    cells = columns[name] = read_tokens(columns[name], name, rows)
    cells.check_aligned(inputs)
    return cells


def labels_in(columns: Columns) -> bool:
    """Renames them to `labels`, as models call them. A column of only None, as test sets have, is left out."""
    if "label" not in columns and "label_ids" not in columns:
        values = columns.get("labels")
        if values is None or isinstance(values, Cells) or values[0] is not None:
            return values is not None
    names = [name for name in LABELS if name in columns]
    for name in names:
        values = columns.pop(name)
        if isinstance(values, list) and all(value is None for value in values):
            continue
        if name != "labels" and "labels" in columns:
            raise ValueError(f"The rows have the columns {names}, which all mean labels. Remove all but one.")
        columns["labels"] = values
    return "labels" in columns


def placeholders(settings: Settings, names: Columns | Batch) -> tuple[int, ...] | None:
    known = settings.conventions
    if known.placeholders or not known.likely_placeholders or names.keys().isdisjoint(MEDIA):
        return known.placeholders
    return known.likely_placeholders


def ignore_unlearnt(settings: Settings, batch: Batch, marked: frozenset[str] = _SAY_WHAT_IS_LEARNT) -> None:
    """Takes the labels from padding, from what a row's masks leave out, and from the tokens that stand for media."""
    for name in marked.intersection(batch):
        labels, marks = as_array(batch["labels"]), batch[name]
        if getattr(marks, "shape", None) == labels.shape:
            marks = as_array(marks)
            np.putmask(labels, marks != 0 if name == "mm_token_type_ids" else marks == 0, settings.label_pad)
            if name in LOSS_MASKS and not marks.any():
                warn(f"column {name!r} is 0 in a whole batch, which so has no labels. Check the chat template.")
    for token in placeholders(settings, batch) or ():
        np.putmask(as_array(batch["labels"]), as_array(batch["input_ids"]) == token, settings.label_pad)


class NextTokens:
    """Gives padded rows their labels, which the model shifts."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._warned = settings, False

    def __call__(self, columns: Columns, draft: Draft) -> None:
        inputs = columns["input_ids"] = required_inputs(columns, draft.rows)
        columns["labels"] = read_tokens(columns["labels"], "labels", draft.rows) if labels_in(columns) else inputs
        mask = columns.get("attention_mask")
        if isinstance(mask, list) and rank_of(mask) == 1:
            mask = columns["attention_mask"] = read_sequences(mask, "attention_mask", draft.rows)
        hides_nothing = mask is None or (isinstance(mask, Cells) and mask.is_all_ones())
        marked = _BESIDE_PADDING if hides_nothing else _SAY_WHAT_IS_LEARNT
        draft.afterwards += (lambda batch: ignore_unlearnt(self._settings, batch, marked),)
        if not documents.BOUNDS.isdisjoint(columns) and len(inputs.shape) == 1:
            listed = documents.listed_in(columns, draft.rows)
            draft.afterwards += (
                lambda batch: self._restart(batch, inputs, listed, draft.left, "position_ids" in columns),
            )

    def _restart(self, batch: Batch, inputs: Cells, listed: dict[str, Cells], left: bool, has_positions: bool) -> None:
        """No document predicts the next, and each has its own positions."""
        labels = as_array(batch["labels"])
        real = (np.arange(labels.shape[1]) < inputs.lengths()[:, None])[:, :: -1 if left else 1]
        by_token: dict[str, Array] = {
            name: as_array(batch[name])
            for name in (*documents.MARKS, "attention_mask")
            if getattr(batch.get(name), "shape", None) == labels.shape
        }
        real = real & (by_token.pop("attention_mask", 1) != 0)
        starts = documents.inner_starts(real.sum(1), listed, {name: own[real] for name, own in by_token.items()})
        if not len(starts):
            return
        labels.put(np.flatnonzero(real)[starts], self._settings.label_pad)
        if not has_positions:
            lengths, positions = documents.cut(real.sum(1), starts)[0], np.zeros_like(labels)
            positions[real] = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
            batch["position_ids"] = wrapped(positions, self._settings.as_torch)
        if not self._warned:
            self._warned = True
            warn(
                "rows hold several documents, which attend to each other when padded. PackingCollator keeps them apart."
            )
