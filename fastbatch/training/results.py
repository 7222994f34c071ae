"""What a function gives for each batch, taken apart by row and joined in the dataset's order."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fastbatch._core.arguments import Array, Int64s
from fastbatch._core.buffers import as_array
from fastbatch.collators.settings import IGNORED_LABEL
from fastbatch.common.log import warn
from fastbatch.common.nested import mapped


class Result(NamedTuple):
    """`real` says which places are no padding, for each kind of tokens that the batch has."""

    rows: Int64s
    value: Any
    real: dict[str, Array]


def real_in(batch: object) -> dict[str, Array]:
    """Of the inputs, of the next tokens that they predict, and of labels that are not the inputs' own."""
    columns = batch if isinstance(batch, Mapping) else {}
    mask, labels = (
        as_array(column) if getattr(column, "ndim", 0) == 2 else None
        for column in map(columns.get, ("attention_mask", "labels"))
    )
    if mask is None and (lengths := getattr(batch, "row_lengths", None)) is not None:  # Documents, kept apart.
        mask = np.arange(columns["input_ids"].shape[1]) < lengths[:, None]
    real = {} if mask is None else {"inputs": mask != 0, "next tokens": (mask[:, 1:] != 0) & (mask[:, :-1] != 0)}
    return real if labels is None or labels.dtype.kind != "i" else real | {"labels": labels != IGNORED_LABEL}


def result_of(rows: Int64s, value: object, real: dict[str, Array]) -> Result:
    return Result(rows, _checked(value, len(rows), "fn's result"), real)


def _checked(value: Any, rows: int, name: str) -> object:
    """On the CPU. A tuple is several results, and a list has one for each row."""
    if isinstance(value, Mapping):
        return {key: _checked(item, rows, f"{name}[{key!r}]") for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_checked(item, rows, f"{name}[{i}]") for i, item in enumerate(value))
    if isinstance(value, (torch.Tensor, np.ndarray)):
        if value.shape[:1] != (rows,):
            raise ValueError(
                f"{name} has the shape {tuple(value.shape)} for a batch of {rows:,} rows. Return only what has an "
                "entry for each row along its first axis, and shape several a row as (rows, several, ...)."
            )
        # A copy, since a view would keep all that it is cut from, and a buffer may be used again.
        return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value.copy()
    if not isinstance(value, list) or len(value) != rows:
        given = f"a list of {len(value):,}" if isinstance(value, list) else type(value).__name__
        raise ValueError(
            f"{name} is {given} for a batch of {rows:,} rows. "
            "Return a tensor, an array or a list with an entry for each row, or a dict or tuple of those."
        )
    return [mapped(item, lambda tensor: tensor.detach().to("cpu", copy=True)) for item in value]


def joined(results: Sequence[Result], per_token: bool | Collection[object] | None) -> Any:
    """Of batches that have every row once. It has the form of each batch's value."""
    first = results[0].value
    for result in results:
        if _form(result.value) != _form(first):
            raise ValueError(
                f"fn gave {_form(result.value)} for the batch of row {result.rows[0]}, and {_form(first)} for that of "
                f"row {results[0].rows[0]}. Return the same form for every batch."
            )
    if isinstance(first, (dict, tuple)):
        keys = first if isinstance(first, dict) else range(len(first))
        parts = {}
        for key in keys:
            of_part = [result._replace(value=result.value[key]) for result in results]
            parts[key] = joined(of_part, _per_token_of(key, first[key], per_token))
        return parts if isinstance(first, dict) else tuple(parts.values())
    places = np.concatenate([result.rows for result in results]).argsort()
    if not isinstance(first, list) and (tokens := _tokens_followed(results, per_token)):
        by_row = [item for result in results for item in _without_padding(result.value, result.real[tokens])]
    elif not isinstance(first, list) and len({result.value.shape[1:] for result in results}) == 1:
        values = [result.value for result in results]
        return (torch.cat(values) if isinstance(first, torch.Tensor) else np.concatenate(values))[places]
    else:
        by_row = [item for result in results for item in result.value]
    return [by_row[place] for place in places.tolist()]


def _per_token_of(key: object, value: Any, per_token: bool | Collection[object] | None) -> bool | None:
    """Says what `per_token` means for one of several results. One that may be an embedding is cut only by its key."""
    if isinstance(per_token, Collection):
        return key in per_token
    may_be_embedding = getattr(value, "ndim", 0) == 2 and "float" in str(value.dtype)
    return None if per_token and may_be_embedding else per_token


def _form(value: object) -> str:
    if isinstance(value, dict):
        return f"a dict of {sorted(map(str, value))}"
    return f"a tuple of {len(value)}" if isinstance(value, tuple) else f"a {type(value).__name__}"


def _without_padding(value: Any, real: Any) -> list[object]:
    return [item[kept] for item, kept in zip(value, real, strict=True)]


def _tokens_followed(results: Sequence[Result], per_token: object) -> str | None:
    """The kind of tokens that the value has an entry for. In doubt it is left whole, which loses nothing."""
    fitting = [
        kind
        for kind in results[0].real
        if all(kind in result.real and result.value.shape[:2] == result.real[kind].shape for result in results)
    ]
    if per_token is False or not fitting:
        return None
    if "labels" in fitting[1:] and all((result.real["labels"] <= result.real[fitting[0]]).all() for result in results):
        fitting.pop()  # They are labels of the inputs.
    if per_token or (len(fitting) == 1 and len({result.value.shape[1] for result in results}) > 1):
        return fitting[0]
    if not all(result.real[kind].all() for result in results for kind in fitting):
        warn(
            f"a result is as wide as the {' and the '.join(fitting)}, but the batches do not show whether it has an "
            "entry for each of those. It is left whole, with any padding. Pass per_token=True or False to apply, or "
            "for several results a list of the keys of those that have."
        )
    return None
