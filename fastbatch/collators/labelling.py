"""Finding a batch's inputs, masks and labels, and making a causal model's."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastbatch._core.arguments import Array, Int64s
from fastbatch._core.buffers import as_array
from fastbatch._core.cells import Cells, place
from fastbatch._core.lists import rank_of, read_sequences, read_tokens
from fastbatch.collators import documents
from fastbatch.collators.batch import Batch, Draft
from fastbatch.collators.settings import Settings
from fastbatch.table.media import DETAILS, MEDIA
from fastbatch.table.row_source import Columns

LABELS = ("labels", "label", "label_ids")
# A token is learnt only where each of these that its row has is not zero.
LOSS_MASKS = frozenset(
    f"{kind}_mask{plural}"
    for kind in ("completion", "assistant", "assistant_tokens", "response", "loss", "label", "labels")
    for plural in ("", "s")
)
# A processor repeats a placeholder, and text seldom repeats a token so often.
SHORTEST_RUN = 4
_MEDIA = frozenset(MEDIA)
_BESIDE_PADDING = LOSS_MASKS | {"mm_token_type_ids"}
_SAY_WHAT_IS_LEARNT = _BESIDE_PADDING | {"attention_mask"}


def required_inputs(columns: Columns, rows: Int64s | None) -> Cells:
    if "input_ids" not in columns:
        raise ValueError(f"column 'input_ids' is missing from the rows, which have {list(columns)}. Tokenize first.")
    return read_tokens(columns["input_ids"], "input_ids", rows)


def token_mask(columns: Columns, name: str, inputs: Cells, rows: Int64s | None) -> Cells:
    """Reads a mask over the inputs. It stays in the columns as cells, so that it is read once."""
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


def ignore_unlearnt(
    settings: Settings, batch: Batch, draft: Draft, marked: frozenset[str] = _SAY_WHAT_IS_LEARNT
) -> None:
    """Takes the labels from padding, from what a row's masks leave out, and from the tokens that stand for media."""
    for name in marked.intersection(batch):
        labels, marks = as_array(batch["labels"]), batch[name]
        if getattr(marks, "shape", None) == labels.shape:
            marks = as_array(marks)
            np.putmask(labels, marks != 0 if name == "mm_token_type_ids" else marks == 0, settings.label_pad)
            # Nothing predicts a line's first token.
            if name in LOSS_MASKS and (labels[..., 1:] == settings.label_pad).all():
                raise ValueError(
                    f"{place(name, draft.rows, 0)} is all 0 where a token could be learnt, as in every row of its "
                    "batch, whose loss would be NaN. Filter out such rows, which truncation makes, or mend the chat "
                    "template."
                )
    if (tokens := placeholders(settings, batch)) is not None:
        for token in tokens:
            np.putmask(as_array(batch["labels"]), as_array(batch["input_ids"]) == token, settings.label_pad)
    elif not _MEDIA.isdisjoint(batch):
        is_all_learnt = not draft.has_own_labels and LOSS_MASKS.isdisjoint(batch)
        refuse_unknown_placeholders(settings, batch, as_array(batch["labels"]), is_all_learnt)


def refuse_unknown_placeholders(settings: Settings, names: Columns | Batch, learnt: Array, is_all_learnt: bool) -> None:
    """`learnt` has the tokens that may become labels, and the labels' padding for the others."""
    if settings.conventions.knows_media or "mm_token_type_ids" in names or _MEDIA.isdisjoint(names):
        return
    runs = sliding_window_view(np.append(learnt, [settings.label_pad] * SHORTEST_RUN), SHORTEST_RUN)
    has_run = ((runs == runs[:, :1]).all(1) & (runs[:, 0] != settings.label_pad)).any()
    # Only processors that put placeholders among the tokens give such details. A placeholder may then be short.
    if has_run or (not DETAILS.keys().isdisjoint(names) and is_all_learnt):
        raise ValueError(
            f"column {min(_MEDIA.intersection(names))!r} has media, and the tokens that stand for them would get "
            "labels. Give the collator the processor, or model=, so that it knows them."
        )


def next_tokens(settings: Settings, columns: Columns, draft: Draft) -> None:
    """Gives padded rows their labels, which the model shifts."""
    inputs = columns["input_ids"] = required_inputs(columns, draft.rows)
    draft.has_own_labels = labels_in(columns)
    columns["labels"] = read_tokens(columns["labels"], "labels", draft.rows) if draft.has_own_labels else inputs
    mask = columns.get("attention_mask")
    if isinstance(mask, list) and rank_of(mask) == 1:
        mask = columns["attention_mask"] = read_sequences(mask, "attention_mask", draft.rows)
    hides_nothing = mask is None or (isinstance(mask, Cells) and mask.is_all_ones())
    marked = _BESIDE_PADDING if hides_nothing else _SAY_WHAT_IS_LEARNT
    draft.afterwards += (lambda batch: ignore_unlearnt(settings, batch, draft, marked),)
    if not documents.BOUNDS.isdisjoint(columns) and len(inputs.shape) == 1:
        listed = documents.listed_in(columns, draft.rows)
        draft.afterwards += (lambda batch: _refuse_documents(batch, inputs, listed, draft),)


def _refuse_documents(batch: Batch, inputs: Cells, listed: dict[str, Cells], draft: Draft) -> None:
    shape = batch["labels"].shape
    real = (np.arange(shape[1]) < inputs.lengths()[:, None])[:, :: -1 if draft.left else 1]
    by_token: dict[str, Array] = {
        name: as_array(batch[name])
        for name in (*documents.MARKS, "attention_mask")
        if getattr(batch.get(name), "shape", None) == shape
    }
    real = real & (by_token.pop("attention_mask", 1) != 0)
    starts = documents.inner_starts(real.sum(1), listed, {name: marks[real] for name, marks in by_token.items()})
    if len(starts):
        row = int(np.flatnonzero(real)[starts[0]]) // shape[1]
        raise ValueError(
            f"{place(min([*listed, *by_token]), draft.rows, row)} marks several documents, which would attend to each "
            "other in a padded batch. fb.PackingCollator keeps them apart. If they may meet, remove the column."
        )
