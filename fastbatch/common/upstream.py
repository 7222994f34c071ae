"""The private name of torch that ranks lean on. `tests/common/test_upstream.py` pins it."""

from typing import Any

from torch.distributed import distributed_c10d


def group_store() -> Any:
    return distributed_c10d._get_default_store()
