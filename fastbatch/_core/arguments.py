"""Checks for the arguments that every layer takes."""

import math
import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
Int32s = NDArray[np.int32]
Int64s = NDArray[np.int64]
# What errors call the rows of a batch: their numbers in the dataset, where those are known.
Numbers = Sequence[int] | Int64s | None
Size = TypeVar("Size", int, Int32s, Int64s)
Choice = TypeVar("Choice")

_LARGEST = 2**63 - 1


def whole_number(name: str, value: object, least: int = 1, most: int = _LARGEST) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ValueError(f"{name} must be a whole number, not {value!r}.")
    number = operator.index(value)
    if not least <= number <= most:
        bound = f"at least {least:,}" if number < least else f"at most {most:,}"
        raise ValueError(f"{name} must be {bound}, not {number:,}.")
    return number


def optional_number(name: str, value: object, least: int = 1, most: int = _LARGEST) -> int | None:
    return None if value is None else whole_number(name, value, least, most)


def token_limit(name: str, value: object, most: int = _LARGEST) -> int:
    """Also 60.0, as a limit in seconds is often written."""
    return whole_number(name, int(value) if isinstance(value, float) and value.is_integer() else value, most=most)


def real_number(name: str, value: object, *, zero: bool = True) -> float:
    is_finite = isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf
    if not (isinstance(value, Real) and is_finite and (value or zero)):
        raise ValueError(f"{name} must be a finite number {'of at least' if zero else 'above'} 0, not {value!r}.")
    return float(value)


def seed_number(value: object) -> int:
    return whole_number("seed", value, -_LARGEST, 2**64 - 1)


def rank_among(rank: object, world_size: object) -> tuple[int, int]:
    ranks = whole_number("world_size", world_size, most=2**20)
    return whole_number(f"rank, with world_size={ranks},", rank, 0, ranks - 1), ranks


def one_of(name: str, value: Choice, *choices: object) -> Choice:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def require_type(is_right: bool, name: str, wanted: str, value: object) -> None:
    if not is_right:
        raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}.")


def round_up(size: Size, multiple: int) -> Size:
    return -(-size // multiple) * multiple
