"""Changing what a model returns."""

from typing import Any, NoReturn

_CACHE_FIELDS = "cache", "past_key_values", "cache_params"
_NO_CACHE = "An unpadded pass makes no cache unless it is asked to. Call the model with use_cache=True."


def with_fields(output: Any, **fields: Any) -> Any:
    """Makes a `ModelOutput` anew, which keeps its fields in their order and leaves out those that are None."""
    return type(output)(**{**output, **fields})


def cache_field(output: Any) -> str | None:
    return next((name for name in output if name in _CACHE_FIELDS), None)


class NoCache:
    """Refuses to be used as a cache. A decoding loop would pass None on, and silently lose its prompt."""

    def refuse(self, *_: object) -> NoReturn:
        raise RuntimeError(_NO_CACHE)

    __getitem__ = refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name}: {_NO_CACHE}")
