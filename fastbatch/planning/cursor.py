"""A place in a plan or a stream."""

from typing import Any, Protocol, TypeVar

Item = TypeVar("Item", covariant=True)
# Plain JSON.
State = dict[str, Any]


class Cursor(Protocol[Item]):
    """An iterator whose state is explicit. The methods have the names that torch's loaders look for."""

    def __next__(self) -> Item: ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None:
        """Goes on from where a cursor over the same data stood."""

    def __iter__(self) -> "Cursor[Item]":
        return self
