"""This process's memory, from Linux's /proc."""

import ctypes
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa


def status_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def settled_bytes(field: str) -> int:
    """After giving back what earlier work freed, which later work would otherwise take unseen."""
    gc.collect()
    pa.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    return status_bytes(field)


def peak_bytes_added(work: Callable[[], Any]) -> int:
    before = settled_bytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    work()
    return status_bytes("VmHWM") - before
