"""The real data that benchmarks run on."""

import csv
import json
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

DATA = Path(os.environ.get("FASTBATCH_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))

# name: (token lengths, batch size)
TEXT_SETS = {
    "QNLI": ("qnli_dev.distilbert", 64),
    "Banking77": ("banking77_train.distilbert", 64),
    "IMDb": ("imdb_train.distilbert", 32),
    "Dolly": ("dolly_dev.gpt2", 32),
    "GSM8K": ("gsm8k_train.gpt2", 32),
}
# name: (file, its text columns, its label)
LABELLED_SETS = {
    "QNLI": ("pairs/qnli_dev.tsv", ["question", "sentence"], "label"),
    "Banking77": ("single/banking77_train.csv", ["text"], "category"),
    "IMDb": ("single/imdb_train.tsv", ["Text"], "Sentiment"),
}


def token_lengths(name: str) -> NDArray[np.int64]:
    return np.load(DATA / "token_lengths" / f"{TEXT_SETS[name][0]}.npy").astype(np.int64)


def histogram_lengths(name: str) -> NDArray[np.int64]:
    """Every length of a histogram, shuffled."""
    table = np.loadtxt(DATA / "lengths" / f"{name}_histogram.csv", np.int64, delimiter=",", skiprows=1)
    return np.random.default_rng(0).permutation(np.repeat(table[:, 0], table[:, 1]))


def speech_lengths(name: str) -> NDArray[np.int64]:
    """In samples."""
    return np.array([int(row["length"]) for row in read_rows(f"lengths/librispeech_{name}.csv")])


def read_rows(path: str) -> list[dict[str, str]]:
    with open(DATA / path, newline="", encoding="utf-8") as file:
        if path.endswith(".jsonl"):
            return [json.loads(line) for line in file]
        quoting = csv.QUOTE_NONE if "qnli" in path else csv.QUOTE_MINIMAL
        return list(csv.DictReader(file, delimiter="\t" if path.endswith(".tsv") else ",", quoting=quoting))
