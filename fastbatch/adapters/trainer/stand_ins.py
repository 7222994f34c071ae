"""Methods of ours that are set on a trainer object, in the place of its own."""

from collections.abc import Mapping
from typing import Any

from fastbatch.models.known.code import is_listed

# Where a trainer lists them, the oldest first: the name, the stand-in, and what the object had before, if anything.
_ATTRIBUTE = "fastbatch_stand_ins"


def put_on(trainer: object, methods: Mapping[str, object]) -> None:
    attributes = vars(trainer)
    added = [(name, method, attributes.get(name)) for name, method in methods.items()]
    attributes.update(methods, **{_ATTRIBUTE: [*attributes.get(_ATTRIBUTE, ()), *added]})


def take_off(trainer: object, latest: int | None = None) -> None:
    """Takes off so many of the latest, or all. A method that the user has set since stays."""
    attributes, listed = vars(trainer), list(vars(trainer).get(_ATTRIBUTE, ()))
    for _ in range(len(listed) if latest is None else latest):
        name, stand_in, earlier = listed.pop()
        if attributes.get(name) is stand_in:
            attributes[name] = earlier
            if earlier is None:
                del attributes[name]
    attributes[_ATTRIBUTE] = listed


def set_by_user(trainer: object, name: str) -> Any:
    """Gives the method that the user has set on the object itself, before `attach` or after it."""
    earlier = [method for listed, _, method in vars(trainer).get(_ATTRIBUTE, ()) if listed == name]
    return next((x for x in (vars(trainer).get(name), *earlier[::-1]) if not is_listed(x, ("fastbatch",))), None)
