"""The planner for a loop, from a user's options or from their sampler, and whether the collator agrees with it."""

from dataclasses import dataclass, fields, replace
from typing import Any

from fastbatch._core.arguments import Array, whole_number
from fastbatch.collators.kinds import parts_of
from fastbatch.planning.batches import USUAL_PIECES, BatchSpec, InOrderSpec
from fastbatch.planning.cost import padding_of
from fastbatch.planning.packs import PackSpec
from fastbatch.planning.planner import PLAN_VERSIONS, Planner, Spec

OPTIONS = [field.name for field in fields(BatchSpec) if field.compare and field.name not in ("pieces", "version")]
_OF_PACKS = [field.name for field in fields(PackSpec)]


@dataclass(frozen=True)
class LoopSettings:
    """Each of `world_size` ranks makes a step of `accumulated` batches of this collator.

    A pass of its model costs as much as `pass_cost` tokens, if that is known. `version` is that of its plans.
    """

    collator: object
    world_size: int = 1
    accumulated: int = 1
    drop_last: bool = False
    pass_cost: int | None = None
    version: int = PLAN_VERSIONS[-1]

    def planner(self, lengths: Array, given: dict[str, Any]) -> Planner:
        """For `BatchSampler`'s options. A collator with a capacity gets packs, unless they ask for something else."""
        options, strategy = {"drop_last": self.drop_last, "version": self.version, **given}, given.get("strategy")
        if (capacity := capacity_of(self.collator)) and not {"strategy", "max_tokens", "micro_batches"} & set(given):
            if unknown := [name for name in given if name not in _OF_PACKS and options.pop(name) is not None]:
                raise ValueError(f"The collator's lines are always capacity={capacity:,} wide. Leave out {unknown[0]}.")
            return self._checked(PackSpec(capacity, **options).planner(lengths, self.world_size))
        if lengths.dtype.kind != "f":  # The collator does not round seconds.
            options.setdefault("pad_to_multiple_of", padding_of(self.collator).multiple)
        if strategy == "unpadded" and "micro_batches" in given:
            raise ValueError("Unpadded batches take their steps from gradient_accumulation_steps, not micro_batches.")
        if strategy == "split" and "micro_batches" not in given and self.pass_cost is not None and self.version > 1:
            options["pass_cost"] = self.pass_cost
        elif strategy == "split":
            pieces = given.get("micro_batches", USUAL_PIECES if self.accumulated == 1 else self.accumulated)
            name = "micro_batches, with this gradient_accumulation_steps,"
            options["pieces"] = whole_number(name, pieces, self.accumulated)
        if strategy in ("split", "unpadded"):
            options["micro_batches"] = self.accumulated
        spec = (InOrderSpec if "shuffle" in given else BatchSpec)(**options)
        return self._checked(spec.planner(lengths, self.world_size), lengths.dtype.kind != "f")

    def adapted(self, planner: Planner) -> Planner:
        """A sampler's batches for this loop's ranks, whatever ranks it was made for."""
        spec = replace(planner.spec, drop_last=planner.spec.drop_last or self.drop_last, version=self.version)
        if isinstance(spec, BatchSpec) and spec.strategy == "unpadded" and self.accumulated % spec.micro_batches:
            raise ValueError(
                f"The sampler's micro_batches={spec.micro_batches} does not divide gradient_accumulation_steps="
                f"{self.accumulated}, so steps would trade rows. Use attach(trainer, balance_ranks=True)."
            )
        same = (planner.spec, planner.world_size) == (spec, self.world_size)
        return self._checked(planner if same else spec.planner(planner.sizes, self.world_size))

    def _checked(self, planner: Planner, rounds: bool = True) -> Planner:
        """A planner makes integers of whole seconds, so `rounds` says whether the lengths were integers before."""
        _check_agreement(planner.spec, self.collator, rounds and planner.sizes.dtype.kind != "f")
        if (rows := len(planner.sizes)) and not planner.batches:
            raise ValueError(f"All {rows:,} rows would be dropped. Use smaller batches, or turn drop_last off.")
        return planner


def capacity_of(collator: object) -> int | None:
    return getattr(collator, "capacity", None) if parts_of(collator).packer else None


def _check_agreement(spec: Spec, collator: object, rounds: bool = True) -> None:
    """Without `rounds`, the lengths are not in the unit that the collator rounds."""
    if isinstance(spec, PackSpec):
        if not parts_of(collator).packer or capacity_of(collator) not in (None, spec.capacity):
            raise ValueError(
                f"The sampler fills packs of capacity {spec.capacity:,}, and the collator does not. "
                f"Pass data_collator=fb.PackingCollator(tokenizer, model=model, capacity={spec.capacity})."
            )
        return
    planned, padded = getattr(spec, "pad_to_multiple_of", None) or 1, padding_of(collator).multiple or 1
    budget = getattr(spec, "max_tokens", None)
    if rounds and planned != padded and (planned > 1 or budget):
        raise ValueError(
            f"pad_to_multiple_of is {planned} in the sampler and {padded} in the collator. Give both the same."
        )
    refuse_fixed_widths(collator, budget)


def refuse_fixed_widths(collator: object, max_tokens: int | None) -> None:
    """For batches that are not planned as packs."""
    if capacity := capacity_of(collator):
        raise ValueError(
            f"The collator pads lines to capacity={capacity:,}, which only PackingSampler fills. For a "
            "strategy or max_tokens, leave capacity out: each batch is then one line without padding."
        )
    if max_tokens and padding_of(collator).fixed:
        raise ValueError('The collator has padding="max_length", so batches would exceed max_tokens. Remove that.')


def most_tokens(planner: Planner) -> float | None:
    """What no batch may exceed, under a budget."""
    spec = planner.spec
    if not isinstance(spec, BatchSpec) or spec.max_tokens is None or planner.sizes.dtype.kind == "f":
        return None
    alone: float = spec.cost.of_rows(planner.sizes).max(initial=0).item() if spec.too_long == "alone" else 0
    return max(spec.max_tokens, alone)
