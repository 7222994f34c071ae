"""NEFTune, whose noise on the token embeddings shrinks with the width of the batch that it is shown."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastbatch.models.kinds import token_embeddings

_STRENGTH = "neftune_noise_alpha"


@contextmanager
def noise_as_if_padded(backbone: Any, width: int, padded_width: int) -> Iterator[None]:
    """For a look-up of tokens that is `width` wide. transformers' hook divides by the root of that."""
    attributes = getattr(token_embeddings(backbone), "__dict__", {})
    if (strength := attributes.get(_STRENGTH)) is None:
        yield
        return
    attributes[_STRENGTH] = strength * (width / padded_width) ** 0.5
    try:
        yield
    finally:
        attributes[_STRENGTH] = strength
