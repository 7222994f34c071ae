"""Setting attributes for a while, which streams, models and adapters all do to objects that are not theirs."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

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


@contextmanager
def method_replaced(kind: type, name: str, method: object) -> Iterator[None]:
    """Puts the method in the place of the class's own."""
    stock = vars(kind)[name]
    setattr(kind, name, method)
    try:
        yield
    finally:
        setattr(kind, name, stock)


def overridden(target: object, **attributes: object) -> AbstractContextManager[None]:
    return all_overridden([target], **attributes)
