"""Trains once, and measures time, memory and loss."""

import cProfile
import io
import logging
import pstats
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch.profiler import ProfilerActivity

from gpu.jobs import Entry, attach_options
from gpu.models import CUDA

_STEPS_UNDER_TORCH_PROFILER = 2


def wait_for_device() -> None:
    if CUDA:
        torch.cuda.synchronize()


class Clock(transformers.TrainerCallback):
    """Notes when each step ends. The steady steps are those after the first quarter, up to `last`."""

    def __init__(self, steps: int) -> None:
        self.settled, self.last = max(1, steps // 4), steps
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        # Waiting at every step would keep the host from running ahead, as it does in a real run.
        if len(self.ends) + 1 in (self.settled, self.last):
            wait_for_device()
        self.ends.append(time.perf_counter())

    def steady_seconds(self) -> Any:
        return np.diff(self.ends[self.settled - 1 : self.last])


class ProfilingClock(Clock):
    """Times most steady steps, then runs a quarter of all steps under cProfile, and the last under torch.profiler."""

    def __init__(self, steps: int) -> None:
        super().__init__(steps)
        self.steps, self.host_end = steps, steps - _STEPS_UNDER_TORCH_PROFILER
        self.last = self.host_end - steps // 4
        self.host = cProfile.Profile()
        self.device = torch.profiler.profile(activities=[ProfilerActivity.CUDA if CUDA else ProfilerActivity.CPU])

    def on_step_end(self, *_: Any, **__: Any) -> None:
        super().on_step_end()
        if len(self.ends) == self.last:
            self.host.enable()
        elif len(self.ends) == self.host_end:
            self.host.disable()
            wait_for_device()
            self.device.start()
        elif len(self.ends) == self.steps:
            wait_for_device()
            self.device.stop()

    def profile(self) -> dict[str, Any]:
        text = io.StringIO()
        print(f"The host, over {self.host_end - self.last} steps:", file=text)
        stats = pstats.Stats(self.host, stream=text).strip_dirs()
        stats.sort_stats("cumulative").print_stats(45)
        stats.sort_stats("tottime").print_stats(20)
        # The raw events, since building the tree of `events()` takes many seconds.
        events = self.device.profiler.kineto_results.events()
        milliseconds: Counter[str] = Counter()
        for event in events:
            if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation():
                milliseconds[event.name()[:110]] += event.duration_ns() / 1e6 / _STEPS_UNDER_TORCH_PROFILER
        print(f"The device is busy for {milliseconds.total():.1f} ms in each of the last steps:", file=text)
        for name, spent in milliseconds.most_common(15):
            print(f"{spent:9.2f} {name}", file=text)
        lines = [line[:130] for line in text.getvalue().splitlines() if line.strip()]
        return {"device_busy_ms": milliseconds.total(), "profile": "\n".join(lines)}


@contextmanager
def fastbatch_lines() -> Iterator[list[str]]:
    """Collects what fastbatch logs and warns of. The list is filled when the block ends."""
    logger, handler, lines = logging.getLogger("fastbatch"), logging.StreamHandler(io.StringIO()), []
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield lines
    finally:
        logger.removeHandler(handler)
    lines += handler.stream.getvalue().splitlines()
    lines += [f"WARNING {warning.message}" for warning in caught if "fastbatch" in str(warning.message)]


def measure(entry: Entry, trainer: Any, tokens_in_step: float) -> dict[str, Any]:
    """Attaches if the contender does, and trains. The whole run includes `attach` and all captures."""
    clock = (ProfilingClock if entry.profile else Clock)(entry.steps)
    trainer.add_callback(clock)
    wait_for_device()
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
    with fastbatch_lines() as log:
        start = time.perf_counter()
        if (options := attach_options(entry.contender)) is not None:
            import fastbatch as fb

            fb.attach(trainer, **options)
        loss = trainer.train().training_loss
        wait_for_device()
        seconds = time.perf_counter() - start
    steady = clock.steady_seconds()
    result = {
        "whole_s": seconds,
        "first_step_s": clock.ends[0] - start,
        "median_ms": 1e3 * float(np.median(steady)),
        "mean_ms": 1e3 * float(steady.mean()),
        "tokens_in_step": tokens_in_step,
        "tokens_per_s": tokens_in_step / float(steady.mean()),
        "allocated_gb": torch.cuda.max_memory_allocated() / 1e9 if CUDA else 0.0,
        "reserved_gb": torch.cuda.max_memory_reserved() / 1e9 if CUDA else 0.0,
        "loss": loss,
        "log": log,
        "steps_ms": (1e3 * np.diff([start, *clock.ends])).round(1).tolist(),
        "gpu": torch.cuda.get_device_name() if CUDA else None,
    }
    return result | (clock.profile() if isinstance(clock, ProfilingClock) else {})
