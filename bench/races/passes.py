"""Measures what `models/prices.py` works out: the tokens that take as long as one more pass through Trainer.

Usage: PYTHONPATH=bench python -m races.passes. It runs on CUDA where there is one, and there in bfloat16.
"""

import time
from statistics import median
from typing import Any

import torch
import transformers
from races.models import bert, large_llama, minilm, quiet_trainer, small_llama, wait_for_device

from fastbatch.models.layout.prices import pass_cost

CUDA = torch.cuda.is_available()


def seconds_of(trainer: transformers.Trainer, rows: int, width: int) -> float:
    model: Any = trainer.model
    ids = torch.full((rows, width), 5)
    labels = ids if model.can_generate() else torch.zeros(rows, dtype=torch.int64)
    mask, times = torch.ones_like(ids).tril(width - 2), []
    for _ in range(7):
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16, CUDA):
            trainer.training_step(model, {"input_ids": ids, "attention_mask": mask, "labels": labels})
        wait_for_device()
        times.append(time.perf_counter() - start)
    return median(times)


if __name__ == "__main__":
    makers = {"BERT, 2 x 256": lambda: bert(8000, 2, 2, 256), "Llama, 4 x 256": small_llama}
    makers["BERT-base"] = lambda: bert(30522, 2, 12, 768)
    makers |= {"Llama 1.1B": large_llama} if CUDA else {"MiniLM": minilm, "BERT, 1 x 64": lambda: bert(8000, 2, 1, 64)}
    for name, make in makers.items():
        with torch.device("cuda" if CUDA else "cpu"):
            model = make()
        trainer = quiet_trainer(model, None, None)
        trainer.current_gradient_accumulation_steps = 1
        rows, width = (128 if name == "Llama 1.1B" else 512, 128) if CUDA else (16, 32)
        few, many = seconds_of(trainer, 1, width), seconds_of(trainer, rows, width)
        # A GPU works while Python runs, so there a small pass is all waiting and a large one none.
        token = many / (rows * width) if CUDA else (many - few) / ((rows - 1) * width)
        fixed = few - (0 if CUDA else width * token)
        print(
            f"{name}: {fixed * 1e3:.2f} ms a pass and {token * 1e6:.3f} µs a token, so {fixed / token:,.0f} tokens; "
            f"worked out: {pass_cost(model, trainer.args.device):,}"
        )
