"""Timing whole epochs side by side, so that a change in the machine's speed falls on all of them alike."""

import multiprocessing
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import transformers
from races.models import quiet_trainer, wait_for_device

import fastbatch as fb

TURNS = 50
# torch's threads spin for a moment after their work, and would slow the next process.
_SECONDS_TO_SETTLE = 0.03
_SECONDS_TO_EXIT = 30


class Job(NamedTuple):
    make_model: Callable[[], Any]
    data: Any
    collator: Any
    batch_size: int
    epochs: int = 1

    def trainer(self) -> transformers.Trainer:
        epoch = {"per_device_train_batch_size": self.batch_size, "num_train_epochs": self.epochs}
        return quiet_trainer(self.make_model(), self.data, self.collator, **epoch)


class Run(NamedTuple):
    """The seconds of each turn, and the mean loss."""

    seconds: list[float]
    loss: float


class _TakingTurns(transformers.TrainerCallback):
    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._turn, self._start = pipe, 0, 0.0

    def begin_turn(self) -> None:
        self._pipe.recv()
        self._turn, self._start = self._turn + 1, time.perf_counter()

    def end_turn(self) -> None:
        wait_for_device()
        self._pipe.send(time.perf_counter() - self._start)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        while self._turn < TURNS and state.global_step * TURNS >= self._turn * state.max_steps:
            self.end_turn()
            self.begin_turn()


def _train(job: Job, code: str, pipe: Connection) -> None:
    trainer, turns = job.trainer(), _TakingTurns(pipe)
    exec(code, {"fb": fb, "trainer": trainer})
    trainer.add_callback(turns)
    pipe.send("ready")
    turns.begin_turn()
    loss = trainer.train().training_loss
    assert trainer.state.epoch == job.epochs
    turns.end_turn()
    pipe.send(loss)
    pipe.poll(None)  # Exiting is work too, so it waits until the pipe is closed.


def runs_in_turns(job: Job, codes: Mapping[str, str]) -> dict[str, Run]:
    """`train()` after each line of code. Each has its own process, and only one runs at a time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.trainer", "datasets"])
    pipes, processes, seconds = {}, [], {name: list[float]() for name in codes}
    try:
        for name, code in codes.items():
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=_train, args=(job, code, theirs)))
            processes[-1].start()
            theirs.close()
        for pipe in pipes.values():
            pipe.recv()
        for _ in range(TURNS):
            for name, pipe in pipes.items():
                time.sleep(_SECONDS_TO_SETTLE)
                pipe.send("go")
                seconds[name].append(pipe.recv())
        return {name: Run(seconds[name], pipe.recv()) for name, pipe in pipes.items()}
    finally:
        for pipe in pipes.values():
            pipe.close()
        for process in processes:
            process.join(_SECONDS_TO_EXIT)
            process.kill()
