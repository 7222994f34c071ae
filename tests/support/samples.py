"""Text and lengths like those that users have, with nothing to fetch; and the real lengths, where they are at hand."""

import re
from pydoc_data.topics import topics

import numpy as np
from lengths import lengths_like
from sets import DATA, read_rows

# name: (file of token lengths, rows, batch size)
TEXT_SETS = {
    "QNLI": ("qnli_dev.distilbert", 5463, 64),
    "Banking77": ("banking77_train.distilbert", 10_003, 64),
    "IMDb": ("imdb_train.distilbert", 1707, 32),
    "Dolly": ("dolly_dev.gpt2", 1000, 32),
    "GSM8K": ("gsm8k_train.gpt2", 7473, 32),
}
# LibriSpeech's parts, and their rows.
SPEECH_SETS = {"dev-clean": 2703, "train-clean-100": 28_539}


def seeded_lengths(name):
    return lengths_like(name, SPEECH_SETS.get(name) or TEXT_SETS[name][1])


def real_lengths(name):
    if name in TEXT_SETS:
        return np.load(DATA / "token_lengths" / f"{TEXT_SETS[name][0]}.npy").astype(np.int64)
    if name in SPEECH_SETS:
        return np.array([int(row["length"]) for row in read_rows(f"lengths/librispeech_{name}.csv")])
    histogram = np.loadtxt(DATA / "lengths" / f"{name}_histogram.csv", np.int64, delimiter=",", skiprows=1)
    return np.random.default_rng(0).permutation(np.repeat(histogram[:, 0], histogram[:, 1]))


def paragraphs():
    """Of the Python language reference."""
    parts = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    return list(dict.fromkeys(part for part in parts if re.fullmatch(r"[A-Z].{40,}\.", part)))


def prompts_and_answers():
    """Each paragraph's first sentence, and the rest."""
    return [halves for text in paragraphs() if len(halves := re.split(r"(?<=\.)(?= [A-Z])", text, maxsplit=1)) == 2]
