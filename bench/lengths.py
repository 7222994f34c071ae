"""Seeded token lengths that follow those of real sets, so that nothing needs fetching."""

import numpy as np
from numpy.typing import NDArray

_PERCENTILES = 0, 1, 5, 10, 25, 50, 75, 90, 95, 99, 99.9, 100
# The real set's lengths at those percentiles: in DistilBERT's tokens, for Dolly and GSM8K in GPT-2's.
_QUANTILES = {
    "Banking77": (4, 7, 8, 9, 11, 13, 17, 28, 37, 53, 73, 98),
    "QNLI": (15, 22, 27, 31, 38, 48, 60, 75, 87, 116, 161, 250),
    "IMDb": (24, 55, 80, 108, 158, 200, 275, 352, 387, 441, 489, 492),
    "Dolly": (38, 42, 48, 54, 73, 119, 188, 265, 346, 700, 1156, 1165),
    "GSM8K": (49, 68, 80, 90, 109, 141, 184, 228, 258, 315, 389, 434),
    # In BERT's, cut at 512.
    "Wikipedia": (5, 22, 36, 48, 84, 204, 484, 700, 700, 700, 700, 700),
    # LibriSpeech, in samples.
    "dev-clean": (23120, 31042, 37928, 43616, 60160, 94720, 148280, 213264, 262616, 380080, 517580, 522320),
    "train-clean-100": (22560, 40030, 67920, 103200, 185920, 223920, 242640, 252960, 257360, 267250, 273557, 392400),
}
_LONGEST = {"Wikipedia": 512}


def lengths_like(name: str, rows: int, seed: int = 0) -> NDArray[np.int64]:
    drawn = np.interp(100 * np.random.default_rng(seed).random(rows), _PERCENTILES, _QUANTILES[name])
    return np.minimum(drawn.round(), _LONGEST.get(name, np.inf)).astype(np.int64)
