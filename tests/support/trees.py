"""Batches whose rows begin alike."""

import random

import torch
from references import distinct_prefixes


def random_rows(seed, count=7, longest=30):
    """Each goes on from somewhere in an earlier one. Some are equal, and some end inside another."""
    generator, rows = random.Random(seed), []
    while len(rows) < count:
        stem = generator.choice(rows) if rows and generator.random() < 0.9 else []
        row = stem[: generator.choice([len(stem), generator.randint(len(stem) // 2, len(stem))])]
        more = generator.choice([0, 1, 5, 12]) if row else longest // 2
        rows.append([*row, *(generator.randrange(3, 64) for _ in range(more))][:longest])
    generator.shuffle(rows)
    return rows


def padded(rows, pad=0, side="right", positions=False):
    width, lengths = max(map(len, rows)), torch.tensor([[len(row)] for row in rows])
    mask = torch.arange(width) < lengths if side == "right" else torch.arange(width) >= width - lengths
    ids = torch.full(mask.shape, pad).masked_scatter(mask, torch.tensor([token for row in rows for token in row]))
    batch = {"input_ids": ids, "attention_mask": mask.long()}
    return batch | {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if positions else batch


def grouped(seed, prompts=(9, 17), answers=4):
    """As GRPO has them: prompts padded on the left, and their answers on the right."""
    generator = random.Random(seed)

    def tokens(count):
        return [generator.randrange(3, 64) for _ in range(count)]

    left = padded([row for row in map(tokens, prompts) for _ in range(answers)], side="left")
    right = padded([tokens(generator.randint(1, 9)) for _ in left["input_ids"]])
    order = torch.tensor(generator.sample(range(len(left["input_ids"])), len(left["input_ids"])))
    return {name: torch.cat([left[name], right[name]], 1)[order] for name in left}


def distinct_in(batch):
    real = batch["attention_mask"].bool()
    return distinct_prefixes([ids[kept].tolist() for ids, kept in zip(batch["input_ids"], real, strict=True)])
