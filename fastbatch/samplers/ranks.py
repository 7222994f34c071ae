"""Showing that the ranks of a process group plan for one dataset."""

from fastbatch.common import peers
from fastbatch.planning.cursor import State
from fastbatch.table.contents import Contents, changed_columns, in_words


def require_same_on_ranks(place: str, identity: State, contents: Contents) -> None:
    """Against the other ranks' samplers that were made at the same `place`, or that have as many rows."""
    for key in place, peers.next_turn(f"sampler of {identity['rows']} rows"):
        first_identity, first_contents = peers.first_said(key, [identity, contents])
        columns = changed_columns(first_contents, contents)
        if columns or first_identity != identity:
            what = in_words(columns) if columns else "their lengths, options or seed"
            raise ValueError(
                f"The ranks' loaders differ in {what}, so rows would be lost and repeated. Give every rank the whole "
                "dataset in one order, and the same seed, also for what is random in the rows. If this rank's rows "
                "are its own, pass rank=0, world_size=1."
            )
