"""The memory that a piece of work takes in tensors, for the tests and the races."""

from collections.abc import Callable

import torch

from fastbatch.comparing.meter import counting_peak


def peak_bytes_added(work: Callable[[], object], device: torch.device) -> int:
    peaks: list[int] = []
    with counting_peak(device, peaks.append):
        work()
    return peaks[0]
