"""Holding a plan against its collator: whether they agree."""

from fastbatch.collators.kinds import parts_of
from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.cost import padding_of
from fastbatch.planning.packs import PackSpec
from fastbatch.planning.planner import Planner
from fastbatch.planning.spec import Spec


def capacity_of(collator: object) -> int | None:
    return getattr(collator, "capacity", None) if parts_of(collator).packer else None


def check_agreement(spec: Spec, collator: object, rounds: bool = True) -> None:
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
