"""Time to accuracy of each way to batch. It takes about half an hour on 2 cores, and goes on where it was stopped.

Usage: python bench/accuracy.py RUNS.jsonl PLOT.png
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from matplotlib.figure import Figure
from models import bert, classification_set, quiet_trainer, wait_for_device

import fastbatch as fb

SEEDS, EPOCHS, MICRO_BATCHES = range(5), 4, 4
METHODS = ["fixed padding", "random", "group_by_length", "batch_rebalance", "uniform", "split"]
# name: (files, text column, label column, batch size, learning rate, model width)
TASKS = {
    "Banking77": (["single/banking77_train.csv"], "text", "category", 64, 1e-3, 128),
    "IMDb": (["single/imdb_train.tsv", "single/imdb_dev.tsv"], "Text", "Sentiment", 32, 2e-3, 64),
}
IMDB_TRAINING_ROWS = 1707


class Scorer(transformers.TrainerCallback):
    """Notes accuracy and training time after each epoch. Scoring is not timed."""

    def __init__(self, judge: transformers.Trainer, held_out: Any) -> None:
        self.judge, self.held_out = judge, held_out
        self.seconds: list[float] = []
        self.accuracy: list[float] = []

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        wait_for_device()
        self.seconds.append(sum(self.seconds[-1:]) + time.perf_counter() - self.start)
        result = self.judge.predict(self.held_out)
        self.accuracy.append(100 * float((result.predictions.argmax(-1) == result.label_ids).mean()))


def run(task: str, method: str, seed: int, loaded: tuple[Any, int, int]) -> dict[str, Any]:
    (data, vocabulary, labels), (batch_size, rate, width) = loaded, TASKS[task][3:]
    rows = np.arange(len(data))
    held_out = rows >= IMDB_TRAINING_ROWS if task == "IMDb" else rows % 10 == 0
    model = bert(vocabulary, labels, layers=1, width=width, seed=seed)
    judge = quiet_trainer(model, None, fb.Collator(pad_token_id=0), per_device_eval_batch_size=32)
    fb.attach(judge)

    # Every method has the same collator, so that only the batches differ.
    fixed = {"padding": "max_length", "max_length": int(fb.lengths_of(data).max())} if method == "fixed padding" else {}
    accumulated = MICRO_BATCHES if method == "batch_rebalance" else 1
    trainer = quiet_trainer(
        model,
        data.select(rows[~held_out]).flatten_indices(),
        fb.Collator(pad_token_id=0, **fixed),
        per_device_train_batch_size=batch_size // accumulated,
        gradient_accumulation_steps=accumulated,
        train_sampling_strategy=method if method in ("group_by_length", "batch_rebalance") else "random",
        num_train_epochs=EPOCHS,
        learning_rate=rate,
        seed=seed,
    )
    if method not in ("group_by_length", "batch_rebalance"):
        pieces = {"micro_batches": MICRO_BATCHES} if method == "split" else {}
        fb.attach(trainer, strategy="random" if fixed else method, **pieces)
    scorer = Scorer(judge, data.select(rows[held_out]))
    trainer.add_callback(scorer)
    trainer.train()
    return {"task": task, "method": method, "seed": seed, "seconds": scorer.seconds, "accuracy": scorer.accuracy}


def summarize(runs: list[dict[str, Any]], plot: Path) -> None:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    for task, axes in zip(TASKS, figure.subplots(1, len(TASKS)), strict=True):
        print(f"\n| {task} | accuracy (%) | per seed | seconds |\n|---|--:|---|--:|")
        for method in METHODS:
            own = [r for r in runs if (r["task"], r["method"]) == (task, method)]
            accuracy, seconds = (np.array([r[name] for r in own]) for name in ("accuracy", "seconds"))
            mean, spread = accuracy.mean(axis=0), accuracy.std(axis=0, ddof=1)
            each = ", ".join(f"{value:.1f}" for value in accuracy[:, -1])
            times = f"{seconds[:, -1].mean():.1f} ± {seconds[:, -1].std(ddof=1):.1f}"
            print(f"| {method} | {mean[-1]:.1f} ± {spread[-1]:.1f} | {each} | {times} |")
            axes.errorbar(seconds.mean(axis=0), mean, spread, marker="o", markersize=4, capsize=2, label=method)
        axes.set(title=task, xlabel="training time (s); a point is an epoch", ylabel="held-out accuracy (%)", xlim=0)
        axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(plot, dpi=90)


def main(record: Path, plot: Path) -> None:
    record.parent.mkdir(parents=True, exist_ok=True)
    runs = [json.loads(line) for line in record.read_text().splitlines()] if record.exists() else []
    for task, (paths, text, label, *_) in TASKS.items():
        done = {(r["method"], r["seed"]) for r in runs if r["task"] == task}
        missing = [(method, seed) for seed in SEEDS for method in METHODS if (method, seed) not in done]
        loaded = classification_set(paths, [text], label) if missing else None
        for method, seed in missing:
            runs.append(run(task, method, seed, loaded))
            with record.open("a") as file:
                print(json.dumps(runs[-1]), file=file)
    summarize(runs, plot)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
