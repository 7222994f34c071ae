"""What ranks tell each other through the store of their process group. No rank ever waits for it."""

import json
import traceback
import zlib
from collections import Counter
from typing import Any

from torch import distributed

from fastbatch.common import upstream

_TIMES_SPOKEN: Counter[str] = Counter()


def is_in_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def next_turn(subject: str) -> str:
    """A key that is the same on each rank that comes to this subject for the same time."""
    _TIMES_SPOKEN[subject] += 1
    return f"fastbatch: {subject}, {_TIMES_SPOKEN[subject]}"


def place_in_program() -> str:
    """A key that is the same on each rank that comes to this call, by the same lines, for the same time."""
    lines = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]
    return next_turn(f"place {zlib.crc32(repr(lines).encode())}")


def first_said(key: str, value: object) -> Any:
    """The value of the first rank to give one for this key, through JSON."""
    return json.loads(upstream.group_store().compare_set(key, "", json.dumps(value)))


def said(key: str) -> Any:
    """None if no rank has given a value yet."""
    store = upstream.group_store()
    return json.loads(store.get(key)) if store.check([key]) else None
