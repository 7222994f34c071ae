from collections.abc import Callable
from typing import Any

from fastbatch._core.arguments import Array, DType, Int64s
from fastbatch._core.cells import Cells

VALUES: int
ONES: int
POSITIONS: int
SPECIAL: int
CONTINUES_WORD: int
OPEN_ENDED: int

def fill(cells: Cells, width: int, pad_bits: int, dtype: DType, left: bool, slots: Int64s | None = None) -> Array: ...
def fill_block(
    fields: list[tuple[str, Cells, int, int, int, bool]], slots: Int64s | None = None, first_position: int = 0
) -> tuple[Int64s, list[Any]]: ...
def mask_tokens(
    cells: Cells,
    marks: Array | None,
    traits: Array,
    mask_id: int,
    ignored_label: int,
    probabilities: tuple[float, float, float],
    key: int,
) -> tuple[Cells, Cells]: ...
def fill_apart(
    fields: list[tuple[str, Cells, int, int, int, bool]], batch: dict[str, object], wrap: Callable[[Array], object]
) -> None: ...
