"""Keeping SDPA away from cuDNN, which takes up to a second to plan for each shape that is new to it."""

import threading
from contextlib import AbstractContextManager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

DEVICES = ("cuda",)


class _TurnedOff:
    """torch's switch is one for all threads. Under nn.DataParallel, the last replica to leave puts it back."""

    def __init__(self) -> None:
        self._lock, self._inside, self._was_on = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._was_on = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(False)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                torch.backends.cuda.enable_cudnn_sdp(self._was_on)


_TURNED_OFF = _TurnedOff()


def without_cudnn() -> AbstractContextManager[object]:
    if torch.compiler.is_compiling():
        return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    return _TURNED_OFF
