"""What samplers know of the insides of torch's and accelerate's loaders. `tests/samplers/test_upstream.py` pins it."""

import inspect
from typing import Any

_ACCELERATE, _TORCH = "accelerate.data_loader", "torch.utils.data.dataloader"


def _caller(module: str, kind: str, method: str | None = None) -> Any:
    """The object of that module's that is calling, through any subclass or wrapper. It tells a sampler nothing."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == module and method in (None, frame.f_code.co_name):
            caller = frame.f_locals.get("self")
            if any(base.__name__ == kind for base in type(caller).__mro__):
                return caller
        frame = frame.f_back
    return None


def is_called_by_prepared_loader() -> bool:
    return _caller(_ACCELERATE, "DataLoaderShard", "set_epoch") is not None


def sharding_of_caller() -> tuple[int, bool]:
    """Among how many ranks the caller deals the sampler's batches, and whether it cuts each to do so."""
    shard = getattr(_caller(_ACCELERATE, "BatchSamplerShard"), "__dict__", {})
    return shard.get("num_processes", 1), shard.get("split_batches", False)


class LoaderPass:
    """A DataLoader's pass, which draws ahead of what it hands out, and may fail to read what it has drawn."""

    def __init__(self, iterator: object) -> None:
        # Not the iterator itself, which stops its workers only when nothing holds it.
        self._attributes = vars(iterator)
        self._prepared = _caller(_ACCELERATE, "DataLoaderShard")
        # torchdata's loader saves the sampler's state as it draws, and does the counting itself.
        self.counts_by_itself = type(iterator).__module__ != _TORCH
        self.is_in_order: bool = self._attributes.get("_in_order", True)
        self._draws = self._skipped = 0

    def __eq__(self, other: object) -> bool:
        """Persistent workers use one iterator for all passes."""
        return isinstance(other, LoaderPass) and self._attributes is other._attributes

    def note_draw(self) -> None:
        """A batch that failed counts as handed out once the program has asked for the next one."""
        asked_before = self._attributes["_rcvd_idx"] - 1 if "_rcvd_idx" in self._attributes else self._draws
        self._draws, self._skipped = self._draws + 1, max(asked_before - self._attributes.get("_num_yielded", 0), 0)

    def handed_out(self) -> int:
        held_back = self._prepared is not None and not self._prepared.end_of_dataloader
        return max(int(self._attributes.get("_num_yielded", 0)) + self._skipped - held_back, 0)


def calling_pass(sampler: object) -> LoaderPass | None:
    iterator = _caller(_TORCH, "_BaseDataLoaderIter")
    return LoaderPass(iterator) if getattr(iterator, "_index_sampler", None) is sampler else None
