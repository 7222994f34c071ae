"""What each race aims for. "≥" is a speed-up over a peer; "≤" is our time as a multiple of a floor."""

RATIOS = {
    ("pad from lists", "DataCollatorWithPadding"): ("≥", 100),
    ("pad from lists", "NumPy loop"): ("≥", 5),
    ("pad from a Table", "floor"): ("≤", 1.5),
    ("DataLoader", "Dataset + DataCollatorWithPadding"): ("≥", 50),
    ("mask from lists", "DataCollatorForLanguageModeling"): ("≥", 40),
    ("flatten from lists", "DataCollatorWithFlattening"): ("≥", 15),
    ("pad arrays", "plain copy"): ("≤", 1.5),
    ("first batch of 1M rows", "LengthGroupedSampler"): ("≥", 60),
    ("first batch of 1M rows", "NumPy sort"): ("≥", 3),
    ("first batch of 16.3M rows, per row", "1M rows"): ("≤", 2),
    ("lengths of 1M rows", "LengthGroupedSampler"): ("≥", 1000),
    ("plan split steps", "batch_rebalance"): ("≥", 5),
    ("pack 16.3M lengths", "LightBinPack obfd"): ("≥", 15),
    ("first row of a mixture", "interleave_datasets"): ("≥", 100),
    ("second column", "chained map"): ("≥", 3),
    ("second column", "separate map + concatenate"): ("≥", 1),
    ("load 1 GB", "reading the file"): ("≥", 20),
    ("batch from a loaded table", "one in memory"): ("≤", 1.2),
    ("predict on QNLI", "stock Trainer"): ("≥", 1.5),
    ("train on QNLI, split", "random"): ("≥", 1.5),
    ("flat", "no padding"): ("≤", 1.10),
    ("flat: IMDb, 16", "no padding"): ("≤", 1.15),
    ("groups", "no padding"): ("≤", 1.35),
    ("train MiniLM on Banking77, 32", "stock Trainer"): ("≥", 2.5),
    ("train MiniLM on Banking77, 32", '"uniform"'): ("≤", 1.15),
    ("train MiniLM on Banking77, 8", "stock Trainer"): ("≥", 1),
}

FIGURES = {
    ("plan 16.3M rows", "bytes a row at the peak"): ("≤", 24),
    ("idle time at 8 ranks", "%, fastbatch"): ("≤", 3),
    ("idle time at 8 ranks, unpadded", "%, fastbatch"): ("≤", 3),
    ("mixture of 60M and 100k rows", "MB added"): ("≤", 100),
    ("load 1 GB", "MB of private memory added"): ("≤", 50),
}
