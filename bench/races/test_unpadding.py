"""One forward and backward pass of an unpadded model, on CUDA where there is one."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from lengths import lengths_like
from peaks import peak_bytes_added
from races.models import NO_DROPOUT, minilm, small_llama, wait_for_device
from results import OURS

import fastbatch as fb

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDS = 11


def small_hybrid():
    """Three of its four layers have linear attention."""
    sizes = {"vocab_size": 8000, "hidden_size": 384, "intermediate_size": 1344, "num_hidden_layers": 4, "head_dim": 64}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "pad_token_id": 0, "use_cache": False}
    sizes |= {f"linear_num_{kind}_heads": 6 for kind in ("key", "value")}
    sizes |= {f"linear_{kind}_head_dim": 64 for kind in ("key", "value")}
    transformers.set_seed(0)
    layers = ["linear_attention"] * 3 + ["full_attention"]
    config = transformers.AutoConfig.for_model("qwen3_5_text", layer_types=layers, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


ENCODER = partial(minilm, num_hidden_layers=3, **NO_DROPOUT)
# name: (model, method, lengths, batch size)
CASES = {
    'MiniLM, "flat"': (ENCODER, "flat", "QNLI", 32),
    'MiniLM, "groups"': (ENCODER, "groups", "QNLI", 32),
    "Llama": (small_llama, "flat", "Dolly", 8),
    "Qwen3.5": (small_hybrid, "flat", "Dolly", 8),
}


def batch_of(lengths, causal):
    generator = np.random.default_rng(0)
    rows = [{"input_ids": generator.integers(1000, 8000, length)} for length in lengths]
    if causal:
        return fb.CausalLMCollator(pad_token_id=0)(rows).to(DEVICE)
    return fb.Collator(pad_token_id=0)([row | {"labels": i % 2} for i, row in enumerate(rows)]).to(DEVICE)


def step(model, batch):
    model(**batch).loss.backward()
    wait_for_device()


def stepping(model, batches, number):
    model.zero_grad()
    return partial(step, model, batches[number])


def gradient_of(model, batches):
    stepping(model, batches, 0)()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.parametrize("case", CASES)
def test_a_pass(raced, note, case):
    """Each round has its own batch. "No padding" is the stock model on as many rows, all of the mean length."""
    make, method, name, size = CASES[case]
    stock, causal = make().to(DEVICE).train(), name == "Dolly"
    lengths = lengths_like(name, ROUNDS * size).reshape(ROUNDS, size)
    padded = [batch_of(rows, causal) for rows in lengths]
    work = {
        OURS: (fb.unpad(copy.deepcopy(stock), method=method, keep_logits=not causal), padded),
        "stock model": (stock, padded),
        # With shared weights, it alone could find them in the processor's cache.
        "no padding": (copy.deepcopy(stock), [batch_of([round(rows.mean())] * size, causal) for rows in lengths]),
    }
    found, expected = gradient_of(*work[OURS]), gradient_of(*work["stock model"])
    assert (found - expected).norm() <= 1e-5 * expected.norm()
    raced(case, {name: partial(stepping, *given) for name, given in work.items()}, ROUNDS, prepared=True, shuffled=True)
    for contender in ("stock model", OURS):
        peak = peak_bytes_added(stepping(*work[contender], 0), torch.device(DEVICE))
        note(f"MB at the peak: {case}", contender, round(peak / 1e6))
