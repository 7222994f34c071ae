"""Rows that name themselves, and small models that train in milliseconds."""

import numpy as np
import torch


def named_rows(count, seed=0, longest=24):
    """Every token of row i is i + 1."""
    lengths = np.random.default_rng(seed).integers(1, longest, count).tolist()
    return [{"input_ids": [i + 1] * n, "labels": i % 3, "unused": f"row {i}"} for i, n in enumerate(lengths)]


def names_in(batch):
    return (batch["input_ids"][:, 0] - 1).tolist()


class Recorder(torch.nn.Module):
    """A classifier that notes which rows it is given."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.dropout = torch.nn.Embedding(400, 3), torch.nn.Dropout(dropout)
        self.seen = []

    def forward(self, input_ids, attention_mask, labels=None):
        self.seen.append(names_in({"input_ids": input_ids}))
        logits = (self.dropout(self.embedding(input_ids)) * attention_mask[..., None]).sum(1) / 10
        return (
            {"logits": logits}
            if labels is None
            else {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}
        )


class Stream(torch.utils.data.IterableDataset):
    """As people write them: unaware of workers, sharding itself, or shuffling without a seed."""

    def __init__(self, rows, habit="plain"):
        self.rows, self.habit = rows, habit

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        if self.habit == "shards" and worker:
            return iter(self.rows[worker.id :: worker.num_workers])
        order = np.random.permutation(len(self.rows)) if self.habit == "shuffles" else range(len(self.rows))
        return (self.rows[i] for i in order)
