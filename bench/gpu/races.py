"""Runs the entries. They import and build side by side, and then train one at a time, while all others sleep."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from results import ROOT, machine

from gpu import report
from gpu.jobs import Entry
from gpu.worker import Failure, Worker

# A process needs about 1.5 GB of the host's memory.
_PROCESSES_FOR_A_CORE = 3
# What the waiting trainers may hold together. The rest of an 80 GB device is for the one that trains.
_WAITING_GB = 36
_SECONDS_TO_PREPARE = 180


def run(entries: list[Entry], out: Path, limit: float, seconds: float, warm_up: bool, rehearse: bool) -> bool:
    """Prints each result and adds it to `out`. Returns whether every entry ran and had the right loss."""
    out.parent.mkdir(parents=True, exist_ok=True)
    race, most = _Race(out, limit, seconds, rehearse), _PROCESSES_FOR_A_CORE * (os.cpu_count() or 1)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for start in range(0, len(entries), most):
            group = entries[start : start + most]
            race.run_group(group, _warm_ups(group) if warm_up else [], folder)
    if race.results and not rehearse:
        print(f"\n{report.summary(race.results)}")
    print(f"{len(race.results)} of {len(entries)} ran, in {race.elapsed():.0f} s. Their results are in {out}.")
    if race.failed:
        print(f"FAILED or left out: {' '.join(race.failed)}", flush=True)
    return bool(race.results) and not race.failed


def _warm_ups(entries: list[Entry]) -> list[Entry]:
    """Makes short runs of shallow models, which read the libraries from disk and fill Triton's cache there.

    Without them, the first contender would pay for what all the others then find done.
    """
    kinds = {}
    for entry in entries:
        kernels = "+".join(sorted(entry.words & {"liger", "unsloth"})) or "stock"
        name = "qnli32" if entry.job.model == "bert" else entry.name
        kinds[name, kernels] = Entry(name, kernels, steps=6, layers=1)
    return list(kinds.values())


def _waves(workers: list[Worker]) -> Iterator[list[Worker]]:
    """Cuts the workers into runs whose models fit on the device together."""
    wave: list[Worker] = []
    for worker in workers:
        if sum(_waiting_gb(other.entry) for other in [*wave, worker]) > _WAITING_GB:
            yield wave
            wave = []
        wave.append(worker)
    yield wave


def _waiting_gb(entry: Entry) -> float:
    return min(entry.job.waiting_gb, 4) if entry.layers or entry.tiny else entry.job.waiting_gb


def _commit() -> str | None:
    try:
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


class _Race:
    def __init__(self, out: Path, limit: float, seconds: float, rehearse: bool) -> None:
        self.out, self.limit, self.rehearse = out, limit, rehearse
        self.start = time.monotonic()
        self.deadline = self.start + seconds
        self.setting = {"date": time.strftime("%Y-%m-%d"), "commit": _commit(), "rehearsal": rehearse}
        self.results: list[dict[str, Any]] = []
        self.failed: list[str] = []

    def elapsed(self) -> float:
        return time.monotonic() - self.start

    def run_group(self, entries: list[Entry], warm_ups: list[Entry], folder: str) -> None:
        if time.monotonic() >= self.deadline:
            self.failed += map(str, entries)
            return
        warmers, workers = ([Worker(entry, folder) for entry in group] for group in (warm_ups, entries))
        try:
            self._warm_up(warmers)
            imported = list(self._stage(workers, _SECONDS_TO_PREPARE, begin=False))
            print(f"[{self.elapsed():3.0f} s] {len(imported)} processes have imported.", flush=True)
            for wave in _waves(imported):
                built = list(self._stage(wave, _SECONDS_TO_PREPARE))
                for turn in [built] if self.rehearse else [[worker] for worker in built]:
                    for worker, measured in self._stage(turn, self.limit).items():
                        worker.stop()
                        self._report(worker.entry, measured)
        finally:
            for worker in warmers + workers:
                worker.stop()

    def _warm_up(self, warmers: list[Worker]) -> None:
        going = list(self._stage(warmers, _SECONDS_TO_PREPARE, begin=False, label="the warm-up of "))
        for seconds in _SECONDS_TO_PREPARE, self.limit:
            going = list(self._stage(going, seconds, label="the warm-up of "))
        for worker in going:
            worker.stop()

    def _stage(self, workers: list[Worker], seconds: float, begin: bool = True, label: str = "") -> dict[Worker, Any]:
        """Takes the workers through their next stage together, and returns what each gave that did not fail."""
        now, results = time.monotonic(), {}
        if now >= self.deadline:
            self.failed += [f"{label}{worker.entry}" for worker in workers]
            return results
        deadline = min(now + seconds, self.deadline)
        for worker in workers if begin else ():
            worker.begin_stage(deadline - now)
        for worker in workers:
            try:
                results[worker] = worker.end_stage(deadline)
            except Failure as failure:
                self.failed.append(f"{label}{worker.entry}")
                print(f"[{self.elapsed():3.0f} s] FAILED {label}{worker.entry}. {failure}", flush=True)
        return results

    def _report(self, entry: Entry, measured: dict[str, Any]) -> None:
        result = {"job": entry.name, "contender": entry.contender, "steps": entry.steps}
        result |= {"tiny": entry.tiny, "layers": entry.layers, "machine": machine(measured.pop("gpu"))}
        result |= self.setting | measured
        result["wrong_loss"] = report.wrong_loss(result, self.results)
        self.results.append(result)
        with self.out.open("a", encoding="utf-8") as file:
            print(json.dumps(result), file=file)
        print(f"[{self.elapsed():3.0f} s] {report.describe(result)}", flush=True)
        if result["wrong_loss"]:
            self.failed.append(str(entry))
