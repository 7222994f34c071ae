"""What samplers know of accelerate's insides. `tests/samplers/test_upstream.py` pins each name."""

import inspect


def _caller(kind: str, method: str | None = None) -> object:
    """The object of accelerate's that is calling, through any subclass or wrapper. It tells a sampler nothing."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "accelerate.data_loader" and method in (None, frame.f_code.co_name):
            caller = frame.f_locals.get("self")
            if any(own.__name__ == kind for own in type(caller).__mro__):
                return caller
        frame = frame.f_back
    return None


def is_called_by_prepared_loader() -> bool:
    return _caller("DataLoaderShard", "set_epoch") is not None


def sharding_of_caller() -> tuple[int, bool]:
    """Among how many ranks the caller deals the sampler's batches, and whether it cuts each to do so."""
    shard = getattr(_caller("BatchSamplerShard"), "__dict__", {})
    return shard.get("num_processes", 1), shard.get("split_batches", False)
