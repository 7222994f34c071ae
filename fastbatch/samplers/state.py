"""A sampler's saved state: whose it is, where it stands, and what is left of its epoch on other ranks."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastbatch.common import peers
from fastbatch.planning.cursor import State
from fastbatch.planning.plan import Plan
from fastbatch.planning.planner import PLAN_VERSIONS, Planner, UnevenRanks
from fastbatch.table.contents import Contents, changed_columns, in_words

STATE_VERSION = 1


@dataclass(frozen=True)
class Position:
    """`consumed` batches a rank into an epoch.

    `earlier` has (world_size, consumed) for each point in this epoch at which the ranks changed.
    """

    epoch: int
    consumed: int = 0
    earlier: tuple[tuple[int, int], ...] = ()

    @property
    def replanned_at(self) -> int:
        return self.earlier[-1][1] if self.earlier else 0


def identity_of(planner: Planner) -> State:
    sizes = planner.sizes.astype(planner.sizes.dtype.newbyteorder("<"), copy=False)
    lengths = hashlib.sha256(sizes.ravel().data).hexdigest()[:16]
    return {"version": STATE_VERSION, **planner.spec.to_json(), "rows": len(planner.sizes), "lengths": lengths}


def check_identity(state: object, identity: State) -> int:
    """Returns the version of the state's plans, which may be an earlier one."""
    if not isinstance(state, Mapping) or not isinstance(state.get("options"), Mapping):
        raise ValueError("This is not a fastbatch sampler's state. Pass what state_dict() returned.")
    saved, ours = ({**side, **side["options"]} for side in (state, identity))
    for name, known in (("version", [STATE_VERSION]), ("plan_version", PLAN_VERSIONS)):
        if saved.get(name) not in known:
            raise ValueError(
                f"The sampler state has {name} {saved.get(name)!r}; this fastbatch reads up to {known[-1]}. Upgrade it."
            )
    differences = [
        "the lengths differ" if name == "lengths" else f"{name} was {saved.get(name)!r} and is {ours.get(name)!r}"
        for name in dict.fromkeys([*ours, *state["options"]])
        if name not in ("options", "plan_version") and saved.get(name) != ours.get(name)
    ]
    if differences:
        raise ValueError(
            f"The saved state is another sampler's: {'; '.join(differences)}. "
            "Use the data and options of the saved run, or start the epoch anew."
        )
    return int(saved["plan_version"])


def check_contents(state: Mapping[str, Any], contents: Contents) -> None:
    """A state has none if only lengths were known when it was saved."""
    if columns := changed_columns(state.get("contents") or {}, contents):
        raise ValueError(
            f"The rows have changed in {in_words(columns)} since the state was saved, so some would be lost and "
            "repeated. Use the data of the saved run, in its order, or start the epoch anew. If each row is still "
            'in its place, and was only edited, delete "contents" from the state.'
        )


def replanned(planner: Planner, position: Position) -> Plan:
    """The plan of what was left of the epoch when the ranks last changed."""
    spec, sizes, epoch, start = planner.spec, planner.sizes, position.epoch, 0
    ranks = [world_size for world_size, _ in position.earlier] + [planner.world_size]
    plan = spec.planner(sizes, ranks[0]).plan(epoch)
    for (world_size, consumed), next_size in zip(position.earlier, ranks[1:], strict=True):
        seen = (consumed - start) * world_size
        if not 0 <= seen <= len(plan):
            raise ValueError(f"The sampler state is damaged: it has consumed {seen:,} of {len(plan):,} batches.")
        rows, start = plan.indices[plan.offsets[seen] :], consumed
        try:
            rest = replace(spec, drop_last=False).planner(sizes[rows], next_size).plan(epoch)
        except UnevenRanks as error:
            if not spec.drop_last:
                raise UnevenRanks(
                    f"The {len(rows):,} rows left in epoch {epoch} cannot give {next_size} ranks equally many "
                    f"batches. Finish this epoch on {world_size} ranks, or resume from another checkpoint."
                ) from error
            rest = spec.planner(sizes[rows], next_size).plan(epoch)
        plan = Plan(rows[rest.indices], rest.offsets, np.concatenate([plan.dropped, rows[rest.dropped]]))
    return plan


def check_ranks(key: str, identity: State, contents: Contents) -> None:
    """Refuses a sampler that differs from that of the first rank to use the key."""
    first_identity, first_contents = peers.first_said(key, [identity, contents])
    columns = changed_columns(first_contents, contents)
    if columns or first_identity != identity:
        what = in_words(columns) if columns else "their lengths, options or seed"
        raise ValueError(
            f"The ranks' loaders differ in {what}, so rows would be lost and repeated. Give every rank the whole "
            "dataset in one order, and the same seed, also for what is random in the rows. If a rank's rows are "
            "its own, or only one rank reads a loader, pass that one rank=0, world_size=1."
        )
