"""Forward and backward of an unpadded model, on CUDA where there is one."""

import copy
import json
from functools import partial

import numpy as np
import pytest
import sets
import torch
from models import NO_DROPOUT, minilm, small_llama, wait_for_device

import fastbatch as fb
from fastbatch.comparing.memory import peak_bytes_added

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# name: (model, lengths, batch size, rounds)
CASES = {
    "QNLI, 32": (partial(minilm, num_hidden_layers=3, **NO_DROPOUT), "QNLI", 32, 21),
    "Banking77, 64": (partial(minilm, num_hidden_layers=3, **NO_DROPOUT), "Banking77", 64, 21),
    "IMDb, 16": (partial(minilm, num_hidden_layers=3, **NO_DROPOUT), "IMDb", 16, 11),
    "Banking77, 8, six layers": (partial(minilm, **NO_DROPOUT), "Banking77", 8, 161),
    "Llama on Dolly, 8": (small_llama, "Dolly", 8, 21),
}


def batch_of(lengths, causal):
    generator = np.random.default_rng(0)
    rows = [{"input_ids": generator.integers(1000, 8000, length)} for length in lengths]
    if causal:
        return fb.CausalLMCollator(pad_token_id=0)(rows).to(DEVICE)
    return fb.Collator(pad_token_id=0)([row | {"labels": i % 2} for i, row in enumerate(rows)]).to(DEVICE)


def step(model, batch):
    model.zero_grad()
    model(**batch).loss.backward()
    wait_for_device()


def stepping(model, batches, part):
    model.zero_grad()
    return partial(step, model, batches[part])


def gradient_of(model, batch):
    step(model, batch)
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.parametrize("case", CASES)
def test_forward_and_backward(raced, note, case):
    """Each round has its own batch. "No padding" is the stock model on as many rows, all of the mean length."""
    make, name, size, count = CASES[case]
    stock, causal = make().to(DEVICE).train(), name == "Dolly"
    lengths = np.random.default_rng(0).choice(sets.token_lengths(name), (count, size), replace=False)
    padded = [batch_of(row, causal) for row in lengths]
    work = {
        "padded": (stock, padded),
        # With shared weights, it alone could find them in the processor's cache.
        "no padding": (copy.deepcopy(stock), [batch_of([round(r.mean())] * size, causal) for r in lengths]),
    }
    expected, methods = gradient_of(stock, padded[0]), ["flat"] if causal else ["flat", "groups"]
    for method in methods:
        work[method] = fb.unpad(copy.deepcopy(stock), method=method, keep_logits=not causal), padded
        assert (gradient_of(work[method][0], padded[0]) - expected).norm() <= 1e-5 * expected.norm()

    contenders = {name: partial(stepping, *own) for name, own in work.items()}
    raced(case, contenders, count, prepared=True, ours=methods, shuffled=True)
    note(case, "% padding", 100 * (1 - lengths.sum() / (lengths.max(axis=1).sum() * size)))
    for contender in ("padded", "flat"):
        peak = peak_bytes_added(stepping(*work[contender], 0), torch.device(DEVICE))
        note(case, f"MB at the peak, {contender}", round(peak / 1e6))


@pytest.mark.parametrize("name", ["QNLI", "OpenChat"])
def test_idle_time(note, name):
    """1 - mean / max of the ranks' real tokens, averaged over steps."""
    chats = sets.DATA / "lengths" / "openchat_v1_lengths.json"
    lengths = sets.token_lengths(name) if name == "QNLI" else np.array(json.loads(chats.read_text()))
    for method, strategy in (("fastbatch", "unpadded"), ("random", "random")):
        plan = fb.BatchSampler(lengths, 16, strategy=strategy, world_size=8).plan()
        assert sorted(plan.indices) == list(range(len(lengths)))
        loads = np.reshape([lengths[batch].sum() for batch in plan], (-1, 8))
        idle = 100 * np.mean(1 - loads.mean(axis=1) / loads.max(axis=1))
        note(f"idle time at 8 ranks, unpadded: {name}", f"%, {method}", idle)
