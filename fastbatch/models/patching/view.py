"""Showing a module to one call with some of its attributes changed."""

from functools import partial
from types import MethodType
from typing import Any


class View:
    """An object with some attributes changed, for one call. Nobody else sees the changes, and writes go through."""

    viewed: Any = None  # torch.compile looks at a view before it is filled.

    def __init__(self, viewed: object, **changes: object) -> None:
        object.__setattr__(self, "viewed", viewed)
        for name, value in changes.items():
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance` and `super`."""
        return type(self.viewed)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.viewed, name)
        return rebound(value, self.viewed, self) if isinstance(value, (MethodType, partial)) else value

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.viewed, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.viewed, name)


class CopiedView:
    """A view as a shallow copy. torch.compile cannot follow a view that is given to it into the class's methods."""

    def __init__(self, view: View) -> None:
        self._viewed = viewed = view.viewed
        self.module: Any = object.__new__(type(viewed))
        self._as_made = {name: rebound(value, viewed, self.module) for name, value in vars(viewed).items()}
        self._as_made |= {name: value for name, value in vars(view).items() if name != "viewed"}
        vars(self.module).update(self._as_made)

    def write_back(self) -> None:
        """Such as transformers' note that it has added its hooks, which it would otherwise add again."""
        made = self._as_made
        written = {name: x for name, x in vars(self.module).items() if name not in made or made[name] is not x}
        vars(self._viewed).update(written)


def is_bound(value: object, owner: object) -> bool:
    """Whether it is a method of `owner`, or a partial that takes it first, as accelerate's hooks make."""
    if isinstance(value, MethodType):
        return value.__self__ is owner
    return isinstance(value, partial) and len(value.args) > 0 and value.args[0] is owner


def rebound(value: Any, owner: object, other: object) -> Any:
    if not is_bound(value, owner):
        return value
    if isinstance(value, MethodType):
        return MethodType(value.__func__, other)
    return partial(value.func, other, *value.args[1:], **value.keywords)
