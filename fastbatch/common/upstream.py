"""The private name of torch that we lean on. `tests/training/test_upstream.py` pins it."""

from torch.distributed import distributed_c10d


def first_value(key: str, value: str) -> str:
    """What the first rank to get here gave for this key. It does not wait for the others."""
    first: bytes = distributed_c10d._get_default_store().compare_set(key, "", value)
    return first.decode()
