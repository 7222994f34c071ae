"""Epochs and saved state, for every stream."""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from fastbatch._core.arguments import whole_number
from fastbatch.common.passes import SharedEpoch
from fastbatch.common.peers import EpochSync
from fastbatch.planning.cursor import Cursor, State
from fastbatch.streams.reading import worker_turn

STATE_VERSION = 1


@dataclass
class _Pass:
    """`place` is the cursor's after the last item that was handed out, so no error can leave it half moved."""

    epoch: int
    turn: tuple[int, int]
    cursor: Cursor[Any]
    place: State
    items: int = 0
    has_ended: bool = False


class Resumable(IterableDataset[Any]):
    # Inside another stream it is read again instead: its state is of one reader's share, and of an epoch of its own.
    is_exact_as_a_source = False
    _loaded: State | None = None
    _latest: _Pass | None = None
    # A pass of so many items is a peek, which neither moves the epoch on nor uses up a loaded state.
    peek_items, peek_items_in_a_worker = 1, 0

    def __init__(self, world_size: int = 1) -> None:
        self._epoch, self.sync = SharedEpoch(), EpochSync("stream", world_size)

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

    def check_pass(self, epoch: int, cursor: Any, items: int) -> None:
        """Checks the other ranks, outside workers: once a pass is more than a peek, and then ever more rarely."""

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's epoch, also in workers. Without it, each pass but a peek moves on by one."""
        self._epoch.set(epoch)
        self.sync.choose_epoch()
        if self._latest and self._latest.epoch != epoch:
            self._latest = None

    def state_dict(self) -> State:
        """Where this process stands, as plain JSON. With workers, ask a `StatefulDataLoader`, which asks each."""
        state = {"version": STATE_VERSION, "stream": type(self).__name__, "options": self.identity()}
        epoch, was_read_by_workers = self._epoch.coming()
        if was_read_by_workers and get_worker_info() is None:
            raise ValueError(
                "Workers are reading this stream, and only they know where they stand. Use torchdata's "
                "StatefulDataLoader, and save its state_dict() instead."
            )
        if (latest := self._latest) is None or (latest.has_ended and get_worker_info() is None):
            return self._loaded or state | {"epoch": epoch, "place": None}
        return state | {"epoch": latest.epoch, "worker": [*latest.turn], "place": latest.place}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from a saved state, on the same rank and worker."""
        if not isinstance(state, Mapping) or not {"stream", "options", "epoch", "place"} <= state.keys():
            raise ValueError("This is not a fastbatch stream's state. Pass what state_dict() returned.")
        if state.get("version") != STATE_VERSION:
            raise ValueError(f"The stream's state has version {state.get('version')!r}. Upgrade fastbatch.")
        require_same(state["options"], self.identity())
        self._epoch.set(whole_number("epoch", state["epoch"], 0))
        self.sync.choose_epoch()
        self._loaded, self._latest = copy.deepcopy(dict(state)) if state["place"] else None, None

    def __iter__(self) -> Iterator[Any]:
        """Outside workers it begins at the first draw, since loaders make iterators that they never use."""
        return self._items(None if get_worker_info() is None else self._begin())

    def _begin(self) -> _Pass:
        epoch, turn = self._epoch.begin_pass(), worker_turn()
        if self._latest is not None and self._latest.epoch != epoch and get_worker_info() is None:
            self.sync.leave(self._latest.epoch, self._latest.items + 1)  # Another rank may get one batch more.
        self._loaded = loaded = self._loaded if self._loaded and self._loaded["epoch"] == epoch else None
        cursor = self.cursor(epoch, turn)
        if loaded:
            if loaded.get("worker") != [*turn]:
                raise ValueError(
                    f"The stream's state is of (worker, workers) {loaded.get('worker')}, and this is {[*turn]}, which "
                    "has other rows. Resume with as many workers, through StatefulDataLoader."
                )
            try:
                go_to(cursor, loaded["place"])
            except BaseException:
                self._epoch.set(epoch)  # However often that fails, the state stands.
                raise
        self._latest = _Pass(epoch, turn, cursor, cursor.state_dict())
        return self._latest

    def _items(self, current: _Pass | None) -> Iterator[Any]:
        current, is_worker = current or self._begin(), get_worker_info() is not None
        cursor, peek = current.cursor, self.peek_items_in_a_worker if is_worker else self.peek_items
        unchecked = peek
        for item in cursor:
            finished = self.finished(item)
            if current.items == unchecked:
                if not is_worker:
                    self.check_pass(current.epoch, cursor, current.items + 1)
                self._count(current)
                unchecked = 2 * unchecked + 1
            if current.items > peek and self._latest is not None:  # A peek may have come between.
                self._latest = current
            current.place, current.items = cursor.state_dict(), current.items + 1
            yield finished
        self._count(current)
        current.has_ended = True

    def _count(self, current: _Pass) -> None:
        if current is self._latest:
            self._loaded = None
        self._epoch.count_pass()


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
