"""The real data that benchmarks run on."""

import csv
import json
import os
from pathlib import Path

DATA = Path(os.environ.get("FASTBATCH_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))

# name: (file, its text columns, its label)
LABELLED_SETS = {
    "QNLI": ("pairs/qnli_dev.tsv", ["question", "sentence"], "label"),
    "Banking77": ("single/banking77_train.csv", ["text"], "category"),
    "IMDb": ("single/imdb_train.tsv", ["Text"], "Sentiment"),
}


def read_rows(path: str) -> list[dict[str, str]]:
    if not (DATA / path).is_file():
        raise FileNotFoundError(f"There is no {DATA / path}. bench/README.md says where to get it; set FASTBATCH_DATA.")
    with open(DATA / path, newline="", encoding="utf-8") as file:
        if path.endswith(".jsonl"):
            return [json.loads(line) for line in file]
        quoting = csv.QUOTE_NONE if "qnli" in path else csv.QUOTE_MINIMAL
        return list(csv.DictReader(file, delimiter="\t" if path.endswith(".tsv") else ",", quoting=quoting))
