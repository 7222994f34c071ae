"""Showing that the ranks of a process group share one epoch of one dataset."""

from fastbatch.common import peers
from fastbatch.planning.cursor import State
from fastbatch.table.contents import Contents, changed_columns, in_words


class RankChecks:
    """A sampler is held against the others' that were made at the same `place`, or that have as many rows."""

    def __init__(self, place: str, identity: State, contents: Contents) -> None:
        self._place, self._identity, self._contents = place, identity, contents
        # The key of the latest pass that was no peek.
        self._pass: str | None = None
        for key in place, peers.next_turn(f"sampler of {identity['rows']} rows"):
            self._compare(key)

    def passed_peek(self) -> None:
        self._pass = peers.next_turn(self._place)

    def left_epoch(self, batches: int) -> None:
        """This rank goes on to another epoch, after a pass of that many batches."""
        if self._pass is not None:
            peers.first_said(self._pass, batches)

    def require_company(self, batches: int) -> None:
        """This rank is taking that many batches in its pass."""
        if self._pass is not None and (theirs := peers.said(self._pass)) is not None and theirs < batches:
            raise ValueError(
                f"Another rank left this epoch after {theirs:,} batches and has begun the next, so rows would be lost "
                "and repeated. Call set_epoch before each pass, or let every rank make the same passes."
            )

    def _compare(self, key: str) -> None:
        identity, contents = peers.first_said(key, [self._identity, self._contents])
        columns = changed_columns(contents, self._contents)
        if columns or identity != self._identity:
            what = in_words(columns) if columns else "their lengths, options or seed"
            raise ValueError(
                f"The ranks' loaders differ in {what}, so rows would be lost and repeated. Give every rank the whole "
                "dataset in one order, and the same seed, also for what is random in the rows. If this rank's rows "
                "are its own, pass rank=0, world_size=1."
            )
