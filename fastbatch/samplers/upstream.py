"""What samplers know of accelerate's insides. `tests/samplers/test_upstream.py` pins each name."""

import sys


def _caller() -> object:
    """The object that called the sampler's method. accelerate wraps a sampler without telling it."""
    return sys._getframe(3).f_locals.get("self")


def is_called_by_prepared_loader() -> bool:
    return type(_caller()).__name__ == "DataLoaderShard"


def sharding_of_caller() -> tuple[int, bool]:
    """Among how many ranks the caller deals the sampler's batches, and whether it cuts each to do so."""
    shard = vars(caller) if type(caller := _caller()).__name__ == "BatchSamplerShard" else {}
    return shard.get("num_processes", 1), shard.get("split_batches", False)
