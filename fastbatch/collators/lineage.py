"""Telling an object from its copies, and from itself in a child process, in a way that a second run repeats."""

import os
from multiprocessing.context import get_spawning_popen
from weakref import WeakSet


class Lineage:
    """`copies` and `processes` say which copy of which copy this is, and which child of which child has it."""

    def __init__(self, copies: tuple[int, ...] = (), processes: tuple[int, ...] = ()) -> None:
        self.copies, self.processes = copies, processes
        self._copied = self._children = 0
        _ALIVE.add(self)

    def __reduce__(self) -> tuple[object, ...]:
        if get_spawning_popen() is not None:
            self._children += 1
            return Lineage, (self.copies, (*self.processes, self._children))
        self._copied += 1
        return Lineage, ((*self.copies, self._copied), self.processes)


_ALIVE: WeakSet[Lineage] = WeakSet()


def _count_child() -> None:
    for alive in _ALIVE:
        alive._children += 1


def _become_child() -> None:
    for alive in _ALIVE:
        alive.processes, alive._children = (*alive.processes, alive._children), 0
        alive._copied = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_child, after_in_child=_become_child)
