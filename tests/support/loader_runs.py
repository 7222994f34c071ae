"""Loops over `fb.Loader` and `fb.apply` that tests make on one rank, and that torchrun makes on two."""

import json
import os
import random
from functools import partial
from itertools import islice

import torch
from accelerate import Accelerator
from families import pair, relative, small
from processes import run_as_rank
from torch.utils.data import DataLoader
from toys import named_rows

import fastbatch as fb

ROWS = named_rows(41)
TOKENS = fb.Table([{"input_ids": row["input_ids"]} for row in ROWS])
OPTIONS = {
    "uniform": {"batch_size": 4},
    "budget": {"max_tokens": 70},
    "split": {"batch_size": 3, "strategy": "split", "micro_batches": 2},
    "unpadded": {"batch_size": 3, "strategy": "unpadded", "micro_batches": 2},
}
# Made before there is a process group, as a script's first lines would.
EARLY = fb.Loader(TOKENS, fb.Collator(pad_token_id=0), 4)


def prepared(folder):
    """The rows of two epochs under accelerate, and the length that the loader claims."""
    loader = Accelerator(cpu=True).prepare(EARLY)
    loader.set_epoch(0)
    return [[(batch["input_ids"][:, 0] - 1).tolist() for batch in loader] for _ in range(2)], len(loader)


def resumed(folder, name, workers):
    """The masked batches of two epochs, and for each stop those that a new loader gives from the saved state."""

    def batches(state=None):
        collator = fb.MaskedLMCollator(pad_token_id=0, mask_token_id=1, vocab_size=60, mlm_probability=0.5)
        loader = fb.Loader(TOKENS, collator, num_workers=workers, **OPTIONS[name])
        if state:
            loader.load_state_dict(json.loads(state))
        for epoch in range(loader.state_dict()["epoch"], 2):
            loader.set_epoch(epoch)
            for batch in loader:
                yield batch["input_ids"].tolist(), json.dumps(loader.state_dict())

    unbroken, states = zip(*batches(), strict=True)
    return unbroken, [tuple(batch for batch, _ in batches(state)) for state in states]


def mean_loss(model, batch):
    return model(batch["labels"][:, 1:][batch["labels"][:, 1:] != -100]).square().mean()


def first_step(folder, name):
    """The gradient under DDP with the loader's weights, and that of one batch of the step's rows."""
    accelerator, collator = Accelerator(cpu=True), fb.CausalLMCollator(pad_token_id=0)
    model, whole = (torch.nn.Embedding.from_pretrained(torch.arange(42.0)[:, None], freeze=False) for _ in range(2))
    wrapped, loader = accelerator.prepare(model, fb.Loader(TOKENS, collator, **OPTIONS[name]))
    (step,) = islice(loader.steps(2), 1)
    for batch, weight in step:
        accelerator.backward(mean_loss(wrapped, batch) * weight)
    plan = loader.plan(0)
    mean_loss(whole, collator([TOKENS[row] for row in plan.indices[: plan.offsets[2 * RANKS]]])).backward()
    return model.weight.grad, whole.weight.grad, loader.state_dict()["consumed"]


def applied(folder, count):
    calls = []

    def fn(batch):
        calls.append(len(batch["input_ids"]))
        return {"name": batch["input_ids"][:, 0] - 1, "tokens": batch["input_ids"], "text": batch["unused"]}

    Accelerator(cpu=True)
    return fb.apply(fn, ROWS[:count], fb.Collator(pad_token_id=0), max_tokens=70), calls


def applied_by_prefix(folder):
    """A causal model's error on rows of five stems, and how many stems each of this rank's batches had."""
    stock, ours = pair(small("llama").eval())
    rows, stems = [{"input_ids": [3 + i % 5] * 30 + [9 + i] * (1 + i % 7)} for i in range(41)], []

    def last_state(model, batch):
        stems.append(len(batch["input_ids"][:, 0].unique()))
        return model(**batch)[0][torch.arange(len(batch["input_ids"])), batch["attention_mask"].sum(1) - 1]

    Accelerator(cpu=True)
    expected = fb.apply(partial(last_state, stock), rows, fb.Collator(pad_token_id=0), 4)
    stems.clear()
    found = fb.apply(partial(last_state, ours), rows, fb.Collator(pad_token_id=0), 4, by_prefix=True)
    return relative(found, expected), stems


def own_seeds(folder):
    try:
        list(fb.Loader(TOKENS, fb.Collator(pad_token_id=0), 4, seed=torch.distributed.get_rank()))
    except ValueError as error:
        return str(error)


def unlabelled(folder):
    rows = [{"input_ids": [5] * n, "labels": [-100 if n == 2 else 1] * n} for n in range(1, 9)]
    steps = fb.Loader(rows, fb.Collator(pad_token_id=0), 1, strategy="sorted").steps(2)
    return [[(bool((batch["labels"] > 0).any()), weight) for batch, weight in step] for step in steps]


class Shuffling:
    def __init__(self, rows, generator):
        self.rows, self.generator = rows, generator

    def __iter__(self):
        return iter(self.generator.sample(self.rows, len(self.rows)))


class Noisy(list):
    def __getitem__(self, row):
        return super().__getitem__(row) | {"noise": random.SystemRandom().randrange(1 << 30)}


def parted(folder, case):
    """The rows that this rank gets, or the refusal. All are equally long."""
    rank, collator = torch.distributed.get_rank(), fb.Collator(pad_token_id=0)
    rows, ranks = [{"input_ids": [n] * 4} for n in range(40)], {"rank": rank, "world_size": 2}
    shuffled = random.Random(rank).sample(rows, 40)

    def after_a_look(loader, batches):
        for count in batches * (rank == 0):
            list(islice(loader, count))
        return loader

    def after_the_other_rank(loader):
        for turn in range(2):
            batches = list(loader) if turn == rank else None
            torch.distributed.barrier() if turn == 0 else None
            yield from batches or ()

    def beside_the_rank_ahead(loader):
        """Two steps, in which ranks meet as they do under DDP."""
        batches = iter(loader)
        yield next(batches)
        torch.distributed.barrier()
        yield next(batches)

    def second_short_epoch(loader):
        list(islice(loader, 4))
        return islice(loader, 4)

    def after_a_peek_at_another_loader():
        if rank == 0:
            next(iter(fb.Loader(shuffled[:9], collator, 3)))
        return fb.Loader(rows, collator, 2)

    def stream(source):
        return fb.BatchStream(source, collator, 2, **ranks)

    cases = {
        "shuffled": lambda: fb.Loader(shuffled, collator, 2),
        "halves": lambda: fb.Loader(fb.Table(rows[rank::2]), collator, 2),
        "unequal halves": lambda: fb.Loader(rows[:31][rank::2], collator, 2),
        "ranks named": lambda: fb.Loader(shuffled, collator, 2, **ranks),
        "one batch": lambda: fb.Loader(shuffled, collator, 20),
        "one batch an epoch": lambda: map(next, map(iter, [fb.Loader(shuffled, collator, 2)] * 9)),
        "other lines": lambda: fb.Loader(rows[:30], collator, 2) if rank else fb.Loader(rows, collator, 4),
        "apply": lambda: fb.apply(lambda batch: batch["input_ids"], shuffled, collator),
        "sampler": lambda: DataLoader(
            rows, batch_sampler=fb.BatchSampler([4] * 40, 2, seed=rank, **ranks), collate_fn=collator
        ),
        "stream shuffled once": lambda: stream(shuffled),
        "stream with a generator": lambda: stream(Shuffling(rows, random.Random())),
        "stream whose generator has moved": lambda: after_a_look(stream(Shuffling(rows, random.Random(0))), [1]),
        "a long look": lambda: after_the_other_rank(after_a_look(fb.Loader(rows, collator, 2), [3])),
        "a whole pass": lambda: beside_the_rank_ahead(after_a_look(fb.Loader(rows, collator, 2), [99])),
        "many peeks": lambda: beside_the_rank_ahead(after_a_look(fb.Loader(rows, collator, 2), [1] * 4)),
        "a look at a stream": lambda: beside_the_rank_ahead(after_a_look(stream(rows), [2])),
        "peeks": lambda: after_a_look(fb.Loader(rows, collator, 2), [1, 1]),
        "a peek at another loader": after_a_peek_at_another_loader,
        "short epochs": lambda: second_short_epoch(fb.Loader(rows, collator, 2)),
        "own noise": lambda: fb.Loader(Noisy(rows), collator, 2),
        "own paths": lambda: fb.Loader([row | {"path": f"/{rank}/a.txt"} for row in rows], collator, 2),
    }
    torch.distributed.barrier()
    try:
        return [row for batch in cases[case]() for row in batch["input_ids"][:, 0].tolist()]
    except ValueError as error:
        return str(error)


PARTED = "shuffled, halves, unequal halves, ranks named, apply, sampler, stream shuffled once, stream with a generator"
PARTED += ", stream whose generator has moved, a long look, a whole pass, many peeks, a look at a stream"
PARTED += (
    ", one batch, one batch an epoch, other lines, a peek at another loader, peeks, short epochs, own noise, own paths"
)
RANKS = int(os.environ.get("WORLD_SIZE", 1))
RESUMES = [*((name, 0) for name in OPTIONS), ("uniform", 2)]
RUNS = [
    (prepared,),
    (own_seeds,),
    (applied_by_prefix,),
    *((resumed, *case) for case in RESUMES),
    *((first_step, name) for name in OPTIONS),
    *((applied, count) for count in (0, 1, 41)),
    (unlabelled,),
    *((parted, case) for case in PARTED.split(", ")),
]

if __name__ == "__main__":
    run_as_rank(RUNS)
