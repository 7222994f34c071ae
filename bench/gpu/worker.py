"""A new process for one entry, so that it finds no cache in memory filled, such as that of cuDNN's plans.

It goes through three stages: it imports, builds its trainer, and trains. It waits for leave before the last two.
"""

import faulthandler
import gc
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import traceback
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gpu.jobs import UNSLOTH_PATH, Entry, attach_options


class Failure(Exception):
    """A worker raised, died or ran out of time."""


class Worker:
    def __init__(self, entry: Entry, folder: str) -> None:
        self.entry = entry
        self._log = Path(tempfile.mkdtemp(dir=folder), "log")
        self._log.touch()
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(entry, theirs, self._log))
        self._process.start()
        theirs.close()

    def begin_stage(self, seconds: float) -> None:
        """Lets the next stage begin. If it takes longer than `seconds`, the worker prints its stack and ends."""
        try:
            self._pipe.send(max(seconds, 0.1))
        except OSError:
            return  # It has died, which `end_stage` will report.

    def end_stage(self, deadline: float) -> Any:
        """Waits for the stage to end, and returns what it gave."""
        try:
            if self._pipe.poll(max(0, deadline - time.monotonic()) + 2):
                return self._pipe.recv()
            cause = "It ran out of time."
        except (EOFError, OSError):
            self._process.join(10)
            cause = f"It ended with code {self._process.exitcode}."
        self.stop()
        output = self._log.read_text(errors="replace")
        _, timeout, stack = output.rpartition("Timeout (")
        if timeout:  # The main thread comes last, and its innermost call first.
            raise Failure(f"It ran out of time.\n{stack.rpartition('Thread 0x')[2][:2000]}")
        raise Failure(f"{cause}\n{output[-3500:]}")

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def _work(entry: Entry, pipe: Connection, log: Path) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.chdir(log.parent)  # Unsloth writes into the working folder.
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    faulthandler.enable()
    tqdm.set_lock(threading.RLock())  # Its default is a semaphore, which a killed process would leave behind.
    try:
        _stages(entry, pipe)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)


def _stages(entry: Entry, pipe: Connection) -> None:
    def end_stage(result: Any = None) -> None:
        faulthandler.cancel_dump_traceback_later()
        pipe.send(result)
        faulthandler.dump_traceback_later(pipe.recv(), exit=True)

    if "unsloth" in entry.words:  # It must be imported before transformers.
        sys.path[:0] = [UNSLOTH_PATH] if UNSLOTH_PATH else []
        import_module("unsloth")
    import torch
    from results import versions

    from gpu import measuring, trainers

    trainers.import_libraries(entry)
    if attach_options(entry.contender) is not None:
        import_module("fastbatch")
    end_stage()

    trainer, tokens_in_step = trainers.make_trainer(entry)
    used = versions(*(name for name in ("peft", "bitsandbytes", "liger_kernel", "unsloth") if name in sys.modules))
    gc.collect()
    measuring.wait_for_device()
    torch.cuda.empty_cache()
    end_stage()

    end_stage(measuring.measure(entry, trainer, tokens_in_step) | {"versions": used})
