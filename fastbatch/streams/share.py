"""Reading a stream so that every worker and rank sees the same rows in the same order, and takes its own."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import TypeVar

from fastbatch._core.arguments import Int64s
from fastbatch._core.plans import stream_key
from fastbatch.common.log import log_line
from fastbatch.common.overriding import holding
from fastbatch.common.passes import OUTER_PASS
from fastbatch.common.randomness import (
    RandomState,
    has_moved_from,
    random_state,
    random_state_preserved,
    seed_all,
    set_random_state,
)
from fastbatch.planning.cursor import Cursor, State
from fastbatch.streams import upstream
from fastbatch.streams.reading import Pass, workers_in_all
from fastbatch.table.contents import changed_columns, contents_of, spread_over
from fastbatch.table.row_source import Row

BLOCK_ROWS, _CHECKED_ROWS = 256, 32
Taken = TypeVar("Taken", int, Int64s)


class Share(Cursor[Row]):
    """For `turn` = (reader, readers): every `readers`-th row of the pass that `begin` starts at a place.

    With a `seed`, the source sees no worker, and draws on global generators that are seeded by that and `epoch`. So one
    that shuffles without a seed has one order for all readers. The program's own are put back after each block.
    """

    def __init__(
        self,
        begin: Callable[[State | None], Pass],
        turn: tuple[int, int],
        seed: int | None,
        epoch: int,
        block: int = BLOCK_ROWS,
    ) -> None:
        self._begin, self._turn, self._seed, self._epoch, self._block_rows = begin, turn, seed, epoch, block
        self.load_state_dict({"taken": 0, "source": None})

    def number_of(self, taken: Taken) -> Taken:
        """Gives the source's number for the row that comes after that many of ours."""
        return self._turn[0] + taken * self._turn[1]

    def state_dict(self) -> State:
        """`source` is its place at the start of the block that the next row is in."""
        if self._draws:
            return {"taken": self.taken, "source": None}
        is_between_blocks = self._pass is not None and not self.taken % self._block_rows
        return {"taken": self.taken, "source": self._pass.place() if is_between_blocks and self._pass else self._place}

    def load_state_dict(self, state: State) -> None:
        self.taken, self._place = state["taken"], state["source"]
        # The number of our next row that the source has yet to give.
        self._fetched = self.taken - self.taken % self._block_rows if self._place else 0
        self._pass: Pass | None = None
        self._block: deque[Row] = deque()
        self._random: RandomState | None = None
        self._has_ended = False
        # Whether the source has drawn random numbers. From its own state it might then draw others for the same rows.
        self._draws = False
        if self.taken - self._fetched > self._block_rows:
            log_line(
                f"fastbatch: the source has no exact state, draws random numbers, or gave other rows, so its first "
                f"{self.number_of(self.taken):,} rows are read again. To avoid that, give it state_dict and "
                "load_state_dict; in datasets, shuffle with buffer_size=1 and map without the Arrow format."
            )

    def __next__(self) -> Row:
        while not self._block:
            if self._has_ended:
                raise StopIteration
            with nullcontext() if self._seed is None else self._as_only_reader():
                # Apart from a block, since going to a place may draw random numbers that an unbroken pass would not.
                if self._pass is None:
                    self._pass = self._begin(self._place)
                else:
                    self._fetch(self._pass)
        self.taken += 1
        return self._block.popleft()

    def _fetch(self, every: Pass) -> None:
        self._place, (reader, readers) = every.place(), self._turn
        rows = [*islice(islice(every, self._block_rows * readers), reader, None, readers)]
        self._block.extend(rows[max(self.taken - self._fetched, 0) :])
        self._fetched, self._has_ended = self._fetched + self._block_rows, len(rows) < self._block_rows

    @contextmanager
    def _as_only_reader(self) -> Iterator[None]:
        # Beside a thread that trains, the global generators are that thread's.
        generators = self._own_generators() if threading.current_thread() is threading.main_thread() else nullcontext()
        with holding(OUTER_PASS, (self._epoch, workers_in_all())), upstream.worker_hidden(), generators:
            yield

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        """A pass that can start at any block has a seed for each."""
        with random_state_preserved():
            if self._random is None or self._place is not None:
                block = [self._fetched] * bool(self._fetched)
                seed_all(stream_key(self._seed or 0, self._epoch, "source", *block) % 2**32)
            else:
                set_random_state(self._random)
            before = None if self._draws else random_state()
            try:
                yield
            finally:
                self._draws = before is None or has_moved_from(before)
                self._random = random_state() if self._place is None else None


def rewind(fills_as_saved: Callable[[list[State]], bool], marks: list[State]) -> None:
    """Has a reader go to its saved places in a share: by the source's own state, or else from its first row."""
    from_start = [mark | {"source": None} for mark in marks]
    if not fills_as_saved(marks) and (from_start == marks or not fills_as_saved(from_start)):
        raise ValueError(
            "The source does not give the rows that it gave before the state was saved, so some would be lost and "
            "repeated. Restore its files, seed all that is random in it, and make it anew if it remembers its place. "
            "Or start the epoch anew, with set_epoch in place of the state, or with Trainer's ignore_data_skip=True."
        )


class CheckedRows(Cursor[Row]):
    """A share's rows, whose state also says what the block around its place held."""

    def __init__(self, share: Share) -> None:
        self._share, self._done = share, 0
        self._rows: list[Row] = []
        self._before = share.state_dict()

    def state_dict(self) -> State:
        return self._before | {"done": self._done}

    def load_state_dict(self, state: State) -> None:
        def fills_as_saved(marks: list[State]) -> bool:
            self._share.load_state_dict(marks[0])
            self._fill()
            has_all = len(self._rows) >= state.get("done", 0)
            return has_all and not changed_columns(state.get("contents", {}), self._before["contents"])

        rewind(fills_as_saved, [{name: state[name] for name in ("taken", "source")}])
        self._done = state.get("done", 0)

    def __next__(self) -> Row:
        if self._done == len(self._rows) and not self._fill():
            raise StopIteration
        self._done += 1
        return self._rows[self._done - 1]

    def _fill(self) -> bool:
        before, self._rows, self._done = self._share.state_dict(), [*islice(self._share, BLOCK_ROWS)], 0
        # A mixture's sources may have other columns each, so a row counts as a whole.
        sample = self._rows if len(self._rows) < BLOCK_ROWS else spread_over(self._rows, _CHECKED_ROWS)
        self._before = before | {"contents": contents_of([[row] for row in sample])}
        return bool(self._rows)
