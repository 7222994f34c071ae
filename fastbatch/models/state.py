"""What is known of one backbone, and telling the user of it."""

import warnings
from dataclasses import dataclass, field

from fastbatch.models.call import Arguments
from fastbatch.models.choosing import Verdict
from fastbatch.models.methods import Method


@dataclass(eq=False)
class State:
    """A backbone's copies under nn.DataParallel share this."""

    name: str
    wanted: str
    verdicts: dict[tuple[object, ...], Verdict] = field(default_factory=dict)
    latest: Verdict | None = None
    # Why it takes the stock path from now on.
    given_up: str = ""
    # Whether a batch in the last trial of a loss had to take the stock path.
    stock_in_trial: bool = False
    watched_passes: int = 0
    told: set[str] = field(default_factory=set)

    def __getstate__(self) -> Arguments:
        """A pickle may be opened under other libraries, so it is checked again."""
        return vars(self) | {"verdicts": {}, "latest": None}

    @property
    def method(self) -> Method | None:
        return None if self.latest is None or self.given_up else self.latest.method

    def tell(self, message: str) -> None:
        if message not in self.told:
            self.told.add(message)
            warnings.warn(f"fastbatch: {message}", stacklevel=1)

    def refuse(self, reason: str) -> None:
        if self.wanted != "auto":
            raise ValueError(f'method="{self.wanted}" cannot serve {self.name}: {reason}. Use method="auto".')
        self.tell(f"{self.name} keeps its padding, because {reason}.")
