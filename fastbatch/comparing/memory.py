"""How much memory a piece of work takes in tensors."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch


@contextmanager
def counting_peak(device: torch.device, note: Callable[[int], object]) -> Iterator[None]:
    """Notes the most that torch holds at once, beyond what it held before, if the device counts that."""
    allocator: Any = torch.get_device_module(device)
    if device.type == "cpu":
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler prints two lines each time.
        profile: Any = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
        with profile:
            yield
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        note(max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0)))
    elif hasattr(allocator, "max_memory_allocated"):
        allocator.reset_peak_memory_stats(device)
        before = allocator.memory_allocated(device)
        yield
        note(allocator.max_memory_allocated(device) - before)
    else:
        yield
