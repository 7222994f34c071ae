"""The line that says what a plan saves."""

from dataclasses import replace

import numpy as np

from fastbatch.collators.kinds import parts_of
from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.cost import Boxed, Padded, padding_of
from fastbatch.planning.packs import PackSpec
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import Planner
from fastbatch.table.parts import Part
from fastbatch.training.planning import capacity_of

# The real ones, those in random batches, and those in ours.
Tokens = tuple[float, float, float]


def describe(planner: Planner, plan: Plan, collator: object, parts: list[Part] | None, unpads: bool) -> str:
    """The padding of random batches of the same size, and of ours. Without `parts`, by the planner's lengths."""
    dropped = f", {len(plan.dropped):,} dropped" if len(plan.dropped) else ""
    line, spec = f"fastbatch: {len(plan.indices):,} rows in {len(plan):,} batches{dropped}", planner.spec
    if padding_of(collator).fixed:
        return f'{line}; the collator has padding="max_length", so grouping saves no padding'
    random, packs, note = _at_random(planner, plan), parts_of(collator).packer is not None, ""
    if parts is None or isinstance(spec.cost, Boxed):
        real, before, now = _by_sizes(planner, random, plan, packs)
        note = "" if isinstance(spec.cost, Boxed) else ", counted on the lengths and not on the collator's batches"
    else:
        real, before, now = _by_parts(parts, padding_of(collator), random, plan, packs)
        if not packs and any(part.has_padding for part in parts):
            note = ". Rows are stored with padding, which grouping keeps"
            note += "" if unpads else ". Tokenize with padding=False to save that too"
    if isinstance(spec, PackSpec) and capacity_of(collator) and not getattr(collator, "has_router_loss", False):
        now = planner.computed(plan)
    if before == now == real and len(planner.sizes) > 1 and (planner.sizes == planner.sizes[0]).all():
        return f"{line}; all rows are equally long. If the tokenizer padded them, give it padding=False"
    if isinstance(spec, BatchSpec) and spec.pass_cost is not None and len(plan) == planner.batches and not note:
        note = ". No step is large enough to gain by more passes"
    waste = [1 - real / total if total else 0 for total in (before, now)]
    return f"{line}; padding {waste[0]:.1%} with random batches, {waste[1]:.1%} now{note}"


def _by_sizes(planner: Planner, random: Plan, plan: Plan, packs: bool) -> Tokens:
    cost, sizes = planner.spec.cost, planner.sizes
    cost = cost if isinstance(cost, Boxed) else Padded(getattr(planner.spec, "pad_to_multiple_of", None))
    real = type(cost)().of_rows(sizes[plan.indices]).sum()
    before, now = (cost.of_batches(sizes[batches.indices], batches.offsets).sum() for batches in (random, plan))
    return real, before, real if packs else now


def _by_parts(parts: list[Part], padding: Padded, random: Plan, plan: Plan, packs: bool) -> Tokens:
    real = np.take(sum(part.by_row(np.add) for part in parts), plan.indices)
    before, now = (
        sum(part.padded(batches.indices, batches.offsets, padding.widths) for part in parts)
        for batches in (random, plan)
    )
    if packs and len(plan):
        now = padding.widths(np.add.reduceat(real, plan.offsets[:-1])).sum()
    return real.sum(), before, now


def _at_random(planner: Planner, plan: Plan) -> Plan:
    """The plan's rows, in the batches that "random" makes of them. Without a batch size, at the plan's mean."""
    spec, rows = planner.spec, np.sort(plan.indices)
    size = max(round(len(rows) / max(len(plan), 1)), 1)
    if isinstance(spec, BatchSpec) and spec.max_tokens is None:
        if spec.strategy in ("random", "split"):
            return replace(spec, strategy="random", micro_batches=1).planner(planner.sizes, planner.world_size).plan(0)
        size = spec.batch_size or size
    random = BatchSpec(size, strategy="random", seed=spec.seed).planner(np.zeros(len(rows), np.int32)).plan(0)
    return Plan(rows[random.indices], random.offsets)
