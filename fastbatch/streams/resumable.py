"""Epochs and saved state, for every stream."""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from fastbatch._core.arguments import whole_number
from fastbatch.common.passes import SharedEpoch
from fastbatch.planning.cursor import Cursor, State
from fastbatch.streams.reading import worker_turn

STATE_VERSION = 1


class Resumable(IterableDataset[Any]):
    # Inside another stream it is read again instead: its state is of one reader's share, and of an epoch of its own.
    is_exact_as_a_source = False
    _loaded: State | None = None
    # The epoch, the turn and the cursor of this process's latest pass, and whether that has ended.
    _latest: tuple[int, tuple[int, int], Cursor[Any]] | None = None
    _has_ended = False

    def __init__(self) -> None:
        self._epoch = SharedEpoch()

    def __getstate__(self) -> State:
        return {name: value for name, value in vars(self).items() if name != "_latest"}

    @abstractmethod
    def identity(self) -> State:
        """The options that its rows and their order depend on."""

    @abstractmethod
    def cursor(self, epoch: int, turn: tuple[int, int]) -> Cursor[Any]:
        """A pass of one worker of several."""

    def finished(self, item: Any) -> Any:
        return item

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's epoch, also in workers. Without it, each pass moves on by one."""
        self._epoch.set(epoch)
        if self._latest and self._latest[0] != epoch:
            self._latest = None

    def state_dict(self) -> State:
        """Where this process stands, as plain JSON. With workers, ask a `StatefulDataLoader`, which asks each."""
        state = {"version": STATE_VERSION, "stream": type(self).__name__, "options": self.identity()}
        epoch, was_read_by_workers = self._epoch.coming()
        if self._latest is None and was_read_by_workers and get_worker_info() is None:
            raise ValueError(
                "Workers are reading this stream, and only they know where they stand. Use torchdata's "
                "StatefulDataLoader, and save its state_dict() instead."
            )
        if self._latest is None or (self._has_ended and get_worker_info() is None):
            return self._loaded or state | {"epoch": epoch, "place": None}
        epoch, turn, cursor = self._latest
        return state | {"epoch": epoch, "worker": [*turn], "place": cursor.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from a saved state, on the same rank and worker."""
        if not isinstance(state, Mapping) or not {"stream", "options", "epoch", "place"} <= state.keys():
            raise ValueError("This is not a fastbatch stream's state. Pass what state_dict() returned.")
        if state.get("version") != STATE_VERSION:
            raise ValueError(f"The stream's state has version {state.get('version')!r}. Upgrade fastbatch.")
        require_same(state["options"], self.identity())
        self._epoch.set(whole_number("epoch", state["epoch"], 0))
        self._loaded, self._latest = copy.deepcopy(dict(state)) if state["place"] else None, None

    def __iter__(self) -> Iterator[Any]:
        """Outside workers it begins at the first draw, since loaders make iterators that they never use."""
        self._latest = None
        return self._items(None if get_worker_info() is None else self._begin())

    def _begin(self) -> Cursor[Any]:
        (loaded, self._loaded), epoch, turn = (self._loaded, None), self._epoch.begin_pass(), worker_turn()
        cursor = self.cursor(epoch, turn)
        if loaded and loaded["epoch"] == epoch:
            if loaded.get("worker") != [*turn]:
                raise ValueError(
                    f"The stream's state is of (worker, workers) {loaded.get('worker')}, and this is {[*turn]}, which "
                    "has other rows. Resume with as many workers, through StatefulDataLoader."
                )
            go_to(cursor, loaded["place"])
        self._latest, self._has_ended = (epoch, turn, cursor), False
        return cursor

    def _items(self, cursor: Cursor[Any] | None) -> Iterator[Any]:
        cursor = cursor or self._begin()
        for item in cursor:
            yield self.finished(item)
        self._has_ended |= self._latest is not None and self._latest[2] is cursor


def require_same(saved: object, options: State) -> None:
    given = saved if isinstance(saved, Mapping) else {}
    for name, value in options.items():
        if given.get(name) != value:
            raise ValueError(
                f"The stream's state was saved with {name}={given.get(name)!r}, not {value!r}, and would give other "
                "rows. Make the stream as it was, or start the epoch anew."
            )


def go_to(cursor: Cursor[Any], place: State) -> None:
    try:
        cursor.load_state_dict(place)
    except KeyError as error:
        raise ValueError(f"The stream's state is damaged, or of another source ({error!r}). Start anew.") from error
