"""How one column is read and laid out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fastbatch._core.cells import Cells
from fastbatch.collators.arrays import Arrays
from fastbatch.collators.batch import Draft
from fastbatch.table.row_source import Columns

if TYPE_CHECKING:
    from fastbatch.collators.padder import Padder


class Rule(ABC):
    """It is made once for a set of columns, `names`, and settles then all that does not depend on a batch."""

    # Rules with a lower turn measure first, and those with the same one in the order of their columns.
    turn = 3
    # Other columns that this rule lays out, such as its mask.
    companions: Sequence[str] = ()
    # None if it would be the pad token, and there is none.
    pad: float | None

    def __init__(self, name: str, names: tuple[str, ...], padder: "Padder") -> None:
        self.name, self.names, self.padder, self.settings = name, names, padder, padder.settings
        self.settle()

    @abstractmethod
    def settle(self) -> None: ...

    @abstractmethod
    def measure(self, columns: Columns, draft: Draft) -> None:
        """Reads the column, and adds to the draft what is to be written for it."""

    def per_token(self, columns: Columns, draft: Draft) -> Cells | Arrays | None:
        """The column, if packing must lay them out with the tokens. Otherwise it is padded by row."""
        return None
