"""Methods of ours that are set on a trainer object, in the place of its own."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fastbatch.models.known.code import is_listed

_ATTRIBUTE = "fastbatch_stand_ins"


class _Replaced(NamedTuple):
    stand_in: object
    # What was set on the object before, if anything, and its record if that too is ours.
    earlier: object
    under: "_Replaced | None"


def put_on(trainer: object, methods: Mapping[str, object]) -> None:
    before = _replaced(trainer)
    replaced = {name: _Replaced(method, vars(trainer).get(name), before.get(name)) for name, method in methods.items()}
    vars(trainer).update(methods, **{_ATTRIBUTE: before | replaced})


def take_off(trainer: object, names: Iterable[str] | None = None) -> None:
    """Takes these off, or all. A method that the user has set since stays."""
    replaced = dict(_replaced(trainer))
    waiting = list(replaced if names is None else names)
    for name in waiting:
        stand_in, earlier, under = replaced.pop(name)
        if under is not None:
            replaced[name] = under
            waiting += [name] if names is None else []
        if vars(trainer).get(name) is stand_in:
            del vars(trainer)[name]
            if earlier is not None:
                vars(trainer)[name] = earlier
    vars(trainer)[_ATTRIBUTE] = replaced


def set_by_user(trainer: object, name: str) -> Any:
    """Gives the method that the user has set on the object itself, before `attach` or after it."""
    method, replaced = vars(trainer).get(name), _replaced(trainer).get(name)
    while method is not None and is_listed(method, ("fastbatch",)):
        method, replaced = (replaced.earlier, replaced.under) if replaced else (None, None)
    return method


def _replaced(trainer: object) -> dict[str, _Replaced]:
    replaced: dict[str, _Replaced] = vars(trainer).get(_ATTRIBUTE, {})
    return replaced
