"""Loading a stream so that the training process knows where each of its workers stands."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import IterableDataset

from fastbatch.planning.cursor import State
from fastbatch.streams.batch_stream import BatchStream, first_rows_of
from fastbatch.streams.reading import worker_turn
from fastbatch.streams.resumable import STATE_VERSION, go_to, require_same
from fastbatch.table.contents import Contents
from fastbatch.training.collation import DeviceLoader, as_it_is


class _Tracked(IterableDataset[Any]):
    """Each batch comes with its worker's number and state."""

    def __init__(self, stream: BatchStream) -> None:
        self.stream = stream
        self.saved: State | None = None
        # Persistent workers see these change: the pass's epoch, and whether it goes on from `saved`.
        self.shared = torch.zeros(2, dtype=torch.int64).share_memory_()

    def __iter__(self) -> Iterator[tuple[int, State, object]]:
        (epoch, goes_on), (worker, workers) = self.shared.tolist(), worker_turn()
        saved = self.saved if goes_on else None
        # A loader asks worker 0 first, which therefore takes the part of the one whose turn it is.
        worker = (worker + (saved["last"] or 0)) % workers if saved else worker
        cursor = self.stream.cursor(epoch, (worker, workers))
        if saved and (place := saved["workers"][worker]):
            go_to(cursor, place | {"done": place["done"] - (worker == saved["last"])})
        for rows in cursor:
            yield worker, cursor.state_dict(), self.stream.finished(rows)


class StreamLoader(DeviceLoader):
    def __init__(self, stream: BatchStream, **options: Any) -> None:
        self._tracked = _Tracked(stream)
        super().__init__(self._tracked, batch_size=None, collate_fn=as_it_is, **options)
        self.start(0)

    def first_rows(self) -> Contents:
        return first_rows_of(self._tracked.stream)

    def start(self, epoch: int) -> None:
        """Makes the next pass a whole one of that epoch."""
        self._tracked.shared[:] = torch.tensor([epoch, 0])
        self._epoch, self._places = epoch, [None] * max(self.num_workers, 1)
        self._last: int | None = None
        self._begun: Iterator[Any] | None = None

    def state_dict(self) -> State:
        """After the batches that were handed out."""
        place = {"epoch": self._epoch, "workers": [*self._places], "last": self._last}
        return {"version": STATE_VERSION, "options": self._tracked.stream.identity(), **place}

    def resume(self, state: State) -> tuple[object, bool]:
        """Gives the last batch before the state again, if there was one, and says whether the pass has any more."""
        require_same(state["options"], self._tracked.stream.identity())
        self.start(state["epoch"])
        self._tracked.saved, self._tracked.shared[1], self._places = state, 1, [*state["workers"]]
        coming = super().__iter__()
        last = None if state["last"] is None else next(self._noted(coming), None)
        ahead = [*islice(coming, 1)]
        self._begun = chain(ahead, coming)
        return last, bool(ahead)

    def __iter__(self) -> Any:
        coming, self._begun = self._begun or super().__iter__(), None
        return self._noted(coming)

    def _noted(self, coming: Iterator[Any]) -> Iterator[object]:
        for worker, place, batch in coming:
            self._places[worker], self._last = place, worker
            yield batch
