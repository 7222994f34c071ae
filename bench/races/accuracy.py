"""One epoch of the pretrained MiniLM on Banking77, for a process of its own."""

import time

import torch
import transformers
from races.models import MINILM, minilm, quiet_trainer, tokenized_set, wait_for_device

import fastbatch as fb

TRAINING_ROWS, HELD_OUT_ROWS = 5120, 770


def accuracy_and_seconds(method: str | None, seed: int) -> tuple[float, float]:
    torch.set_num_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    data = tokenized_set("Banking77", tokenizer).shuffle(seed=0).flatten_indices()
    trainer = quiet_trainer(
        minilm(77, seed),
        data.select(range(TRAINING_ROWS)),
        transformers.DataCollatorWithPadding(tokenizer),
        per_device_train_batch_size=32,
        train_sampling_strategy=method if method == "group_by_length" else "random",
        num_train_epochs=1,
        learning_rate=5e-4,
        warmup_steps=0.1,
        seed=seed,
    )
    start = time.perf_counter()
    if method in ("uniform", "unpadded"):
        fb.attach(trainer, strategy=method)
    trainer.train()
    wait_for_device()
    seconds, scored = time.perf_counter() - start, trainer.predict(data.select(range(len(data))[-HELD_OUT_ROWS:]))
    return 100 * float((scored.predictions.argmax(-1) == scored.label_ids).mean()), seconds
