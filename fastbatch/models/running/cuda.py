"""Every CUDA call of replay. Keep their order: each has a reason, and only a GPU can test them."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

DEVICES = ("cuda",)


class Recorder:
    def __init__(self, device: torch.device) -> None:
        # All captures use one stream, since memory that a pool has freed is reused only on its own.
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._generator = torch.cuda.default_generators[device.index]

    def new_pool(self) -> object:
        return torch.cuda.graph_pool_handle()

    @contextmanager
    def recording(self) -> Iterator[None]:
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize(self._device)

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Makes a wait for the device raise, which does no harm here. In a capture it would jam the generator."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    @contextmanager
    def capturing(self, pool: Any) -> Iterator[Any]:
        """Captures a graph. `torch.cuda.graph` would also collect garbage and empty the allocator's cache each time."""
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        graph.capture_begin(pool, capture_error_mode="thread_local")  # A loader's thread may pin memory meanwhile.
        gc.disable()  # Freeing another graph would end the capture.
        try:
            yield graph
        finally:
            try:
                graph.capture_end()
            finally:
                if collects:
                    gc.enable()

    def position(self) -> Any:
        """Gives the generator's seed and offset, which it keeps on the host."""
        return self._generator.get_state()

    def seek(self, position: Any) -> None:
        self._generator.set_state(position)

    def release_cache(self) -> None:
        torch.cuda.empty_cache()

    def bytes_held(self, pools: list[Any]) -> int:
        segments = torch.cuda.memory_snapshot()
        return sum(segment["total_size"] for segment in segments if tuple(segment["segment_pool_id"]) in pools)
