"""Time to accuracy of each way to batch, with a pretrained MiniLM. It goes on where it was stopped.

Usage: python bench/accuracy.py RUNS.jsonl PLOT.png. On a CPU, each core takes runs of its own, on one thread.
"""

import json
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from matplotlib.figure import Figure
from models import MINILM, minilm, quiet_trainer, tokenized_set, wait_for_device

import fastbatch as fb

SEEDS, METHODS = range(3), ["stock Trainer", "group_by_length", "uniform", "unpadded"]
WARM_UP, SCORINGS = 0.1, 4


class Task(NamedTuple):
    training_rows: int
    held_out_rows: int
    batch_size: int
    learning_rate: float


TASKS = {"Banking77": Task(5120, 770, 32, 5e-4), "QNLI": Task(2560, 384, 16, 1e-4)}


class Scorer(transformers.TrainerCallback):
    """Notes accuracy and training time after each quarter of the epoch. Scoring is not timed."""

    def __init__(self, held_out: Any, collator: fb.Collator) -> None:
        self.held_out, self.collator = held_out, collator
        self.seconds: list[float] = []
        self.accuracy: list[float] = []
        self.start = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        if state.global_step % (state.max_steps // SCORINGS):
            return
        wait_for_device()
        self.seconds.append(sum(self.seconds[-1:]) + time.perf_counter() - self.start)
        model.eval()
        right = fb.apply(
            lambda batch: model(**batch).logits.argmax(-1) == batch["labels"],
            self.held_out,
            self.collator,
            device=args.device,
        )
        self.accuracy.append(100 * float(right.float().mean()))
        self.start = time.perf_counter()


def run(name: str, method: str, seed: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    task, tokenizer = TASKS[name], transformers.AutoTokenizer.from_pretrained(MINILM)
    data, is_ours = tokenized_set(name, tokenizer).shuffle(seed=0).flatten_indices(), method in ("uniform", "unpadded")
    trainer = quiet_trainer(
        minilm(len(data.unique("label")), seed),
        data.select(range(task.training_rows)),
        (fb.Collator if is_ours else transformers.DataCollatorWithPadding)(tokenizer),
        per_device_train_batch_size=task.batch_size,
        train_sampling_strategy=method if method == "group_by_length" else "random",
        num_train_epochs=1,
        learning_rate=task.learning_rate,
        warmup_steps=WARM_UP,
        seed=seed,
    )
    scorer = Scorer(data.select(range(len(data) - task.held_out_rows, len(data))), fb.Collator(tokenizer))
    if is_ours:
        fb.attach(trainer, strategy=method)
    trainer.add_callback(scorer)
    trainer.train()
    return {"task": name, "method": method, "seed": seed, "seconds": scorer.seconds, "accuracy": scorer.accuracy}


def summarize(runs: list[dict[str, Any]], plot: Path) -> None:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    for task, axes in zip(TASKS, figure.subplots(1, len(TASKS)), strict=True):
        found = {}
        for method in METHODS:
            own = sorted((r for r in runs if (r["task"], r["method"]) == (task, method)), key=lambda r: r["seed"])
            found[method] = tuple(np.array([r[name] for r in own]) for name in ("accuracy", "seconds"))
        # The best whole percentage that every run reaches.
        goal = int(min(accuracy.max(axis=1).min() for accuracy, _ in found.values()))
        print(f"\n| {task} | accuracy (%) | each seed | seconds | seconds to {goal}% |\n|---|--:|---|--:|--:|")
        for method, (accuracy, seconds) in found.items():
            reached = seconds[np.arange(len(seconds)), (accuracy >= goal).argmax(axis=1)]
            each = ", ".join(f"{value:.1f}" for value in accuracy[:, -1])
            times = (f"{np.median(own):.0f} ({own.min():.0f} to {own.max():.0f})" for own in (seconds[:, -1], reached))
            print(f"| {method} | {accuracy[:, -1].mean():.1f} | {each} | {' | '.join(times)} |")
            curve = np.median(seconds, axis=0), accuracy.mean(axis=0), accuracy.std(axis=0, ddof=1)
            axes.errorbar(*curve, marker="o", markersize=4, capsize=2, label=method)
        axes.set(title=task, xlabel="seconds of training", ylabel="held-out accuracy (%)", xlim=0)
        axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(plot, dpi=90)


def main(record: Path, plot: Path) -> None:
    record.parent.mkdir(parents=True, exist_ok=True)
    runs = [json.loads(line) for line in record.read_text().splitlines()] if record.exists() else []
    done = {(r["task"], r["method"], r["seed"]) for r in runs}
    wanted = [(task, method, seed) for task in TASKS for seed in SEEDS for method in METHODS]
    with ProcessPoolExecutor(1 if torch.cuda.is_available() else os.cpu_count(), get_context("spawn")) as pool:
        for finished in as_completed([pool.submit(run, *own) for own in wanted if own not in done]):
            runs.append(finished.result())
            with record.open("a") as file:
                print(json.dumps(runs[-1]), file=file)
    summarize(runs, plot)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
