"""The private names of torch that fingerprints lean on. `tests/store/test_upstream.py` pins each."""

from typing import Any


def insides_of(layer: Any) -> tuple[dict[str, object], list[object], dict[str, object]]:
    """A module's own weights and buffers, its forward hooks, and its children."""
    state = dict(layer._buffers)
    layer._save_to_state_dict(state, "", True)
    return state, [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()], dict(layer._modules)
