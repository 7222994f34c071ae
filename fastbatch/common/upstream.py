"""The private names of torch that ranks lean on. `tests/common/test_upstream.py` pins them."""

from typing import Any

from torch.distributed import distributed_c10d

# The methods of a process group by which torch gathers: into a list, and into one tensor from 2.13 on and before.
GATHERS = "allgather", "all_gather_single", "_allgather_base"


def group_store() -> Any:
    return distributed_c10d._get_default_store()


def collectives_so_far() -> int:
    """Counts the default group's collectives, or gives 0 for a backend that does not count them."""
    group: Any = distributed_c10d._get_default_group()
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0
