"""Which planner, with which options."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from fastbatch._core.arguments import one_of, seed_number
from fastbatch.planning.cost import Cost

if TYPE_CHECKING:
    from fastbatch.planning.planner import Planner

# Saved state names its version, and finishes its run under that one. Add one if the batches for a seed ever change.
PLAN_VERSIONS = 1, 2


@dataclass(frozen=True, kw_only=True)
class Spec(ABC):
    """With the sizes, the ranks and the epoch, all that a plan depends on. Its fields are checked, plain values.

    A field that is added after a release must default to None, which is what a state that lacks it is taken to say.
    """

    drop_last: bool = False
    seed: int = 0
    version: int = PLAN_VERSIONS[-1]

    def __post_init__(self) -> None:
        vars(self).update(drop_last=bool(one_of("drop_last", self.drop_last, False, True)), seed=seed_number(self.seed))

    @property
    @abstractmethod
    def cost(self) -> Cost: ...

    @abstractmethod
    def planner(self, sizes: object, world_size: int = 1) -> "Planner": ...

    def to_json(self) -> dict[str, Any]:
        names = [field.name for field in fields(self) if field.compare and field.name != "version"]
        return {"plan_version": self.version, "options": {name: getattr(self, name) for name in names}}
