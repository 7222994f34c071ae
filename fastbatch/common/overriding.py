"""Setting attributes for a while, which streams, models and adapters all do to objects that are not theirs."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

Value = TypeVar("Value")
_ABSENT = object()


@contextmanager
def all_overridden(targets: Iterable[object], **attributes: object) -> Iterator[None]:
    """Past any property or `__setattr__`."""
    before = [(vars(target), name, vars(target).get(name, _ABSENT)) for target in targets for name in attributes]
    for table, _, _ in before:
        table.update(attributes)
    try:
        yield
    finally:
        for table, name, value in before:
            if value is _ABSENT:
                table.pop(name, None)
            else:
                table[name] = value


def overridden(target: object, **attributes: object) -> AbstractContextManager[None]:
    return all_overridden([target], **attributes)


@contextmanager
def holding(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
