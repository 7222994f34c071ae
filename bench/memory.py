"""This process's memory, from Linux's /proc."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def status_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def peak_bytes_added(work: Callable[[], Any]) -> int:
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status_bytes("VmRSS")
    work()
    return status_bytes("VmHWM") - before
