"""What a user asked of `attach`."""

from dataclasses import dataclass
from typing import Any

from fastbatch.planning.planner import Planner
from fastbatch.table.lengths import Measure

# Every refusal of other batches ends with this.
KEEP_BATCHES = 'fb.attach(trainer) with no option, which is strategy="unpadded", keeps the trainer\'s own batches.'


@dataclass(frozen=True)
class Choice:
    """`planner` is that of the user's sampler."""

    options: dict[str, Any]
    planner: Planner | None = None
    column: Measure = "input_ids"
    balance_ranks: bool = False
    force: bool = False
    pass_tokens: int | None = None
    cuda_graphs: bool = False
    loss_mean: str | None = None

    @property
    def is_default(self) -> bool:
        return self.names_only_unpadding and not self.balance_ranks

    @property
    def names_only_unpadding(self) -> bool:
        has_no_option = self.options in ({}, {"strategy": "unpadded"})
        return has_no_option and self.planner is None and self.column == "input_ids"

    @property
    def strategy(self) -> str | None:
        return self._settings.get("strategy")

    @property
    def cuts_unevenly(self) -> bool:
        """Whether a step's gradient rests on the weights of batches that differ in size."""
        return self.strategy == "split" or self._settings.get("max_tokens") is not None

    @property
    def deals_rows(self) -> bool:
        """Whether a random step's rows are dealt anew among its batches."""
        return self.balance_ranks or (self.planner is not None and self.strategy == "unpadded")

    @property
    def _settings(self) -> dict[str, Any]:
        return self.options if self.planner is None else vars(self.planner.spec)
