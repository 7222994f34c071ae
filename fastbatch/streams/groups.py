"""Grouping a stream's rows by length, a buffer at a time."""

from collections import deque
from dataclasses import replace
from itertools import islice

from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.cost import Padded
from fastbatch.planning.cursor import Cursor, State
from fastbatch.streams.share import Share
from fastbatch.table.source import Row, row_length


class Groups(Cursor[list[Row]]):
    """Its state names the buffered rows by their numbers, and does not hold them."""

    def __init__(self, share: Share, spec: BatchSpec, buffer_size: int, column: str) -> None:
        self._share, self._spec, self._buffer_size, self._column = share, spec, buffer_size, column
        self._held: dict[int, Row] = {}
        self._batches: deque[list[int]] = deque()
        self._turn, self._more = 0, True

    def state_dict(self) -> State:
        held = {"held": [*self._held], "batches": [*self._batches], "turn": self._turn, "more": self._more}
        return self._share.state_dict() | held

    def load_state_dict(self, state: State) -> None:
        self._share.load_state_dict({"taken": 0})
        wanted = set(state["held"])
        self._held = {number: row for number, row in islice(self._share, state["taken"]) if number in wanted}
        self._batches, self._turn, self._more = deque(state["batches"]), state["turn"], state["more"]

    def __next__(self) -> list[Row]:
        if not self._batches and self._more:
            self._held.update(islice(self._share, self._buffer_size - len(self._held)))
            numbers, self._more = [*self._held], len(self._held) == self._buffer_size
            # While more rows come, a random remainder waits for them instead of making a short batch.
            plan = replace(self._spec, drop_last=self._more).planner([*map(self._length, numbers)]).plan(self._turn)
            self._batches.extend([numbers[i] for i in batch.tolist()] for batch in plan)
            self._turn += 1
        if not self._batches:
            raise StopIteration
        return [self._held.pop(number) for number in self._batches.popleft()]

    def _length(self, number: int) -> int:
        length, limit = row_length(self._held[number], self._column, number), self._spec.max_tokens
        if limit is not None and Padded(self._spec.pad_to_multiple_of).width(length) > limit:
            raise ValueError(
                f"column {self._column!r}, row {number} of the stream has {length:,} tokens, which do not fit "
                f"max_tokens={limit:,}. Raise max_tokens, or cut or filter such rows."
            )
        return length
