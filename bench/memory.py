"""This process's memory, from Linux's /proc, and its tensors'."""

from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any


def status_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def peak_bytes_added(work: Callable[[], Any]) -> int:
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status_bytes("VmRSS")
    work()
    return status_bytes("VmHWM") - before


def peak_tensor_bytes(work: Callable[[], Any]) -> int:
    """The most that torch's allocator holds at once, beyond what it held before."""
    import torch

    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
