"""How much memory a piece of work takes in tensors."""

import os
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch


def peak_bytes_added(work: Callable[[], object], device: torch.device) -> int | None:
    """The most that torch holds at once, beyond what it held before. None on a device that does not count it."""
    if device.type == "cpu":
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler prints two lines each time.
        profile: Any = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
        with profile:
            work()
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))
    allocator = torch.get_device_module(device)
    if not hasattr(allocator, "max_memory_allocated"):
        work()
        return None
    allocator.reset_peak_memory_stats(device)
    before = allocator.memory_allocated(device)
    work()
    return int(allocator.max_memory_allocated(device) - before)


def bytes_held(device: torch.device, tensors: list[torch.Tensor]) -> int:
    """All that torch holds on the device, or where it does not count that, these tensors."""
    allocator = torch.get_device_module(device)
    if hasattr(allocator, "memory_allocated"):
        return int(allocator.memory_allocated(device))
    return sum(tensor.nbytes for tensor in tensors)
