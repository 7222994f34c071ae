"""Rows that begin alike, and models that mix tokens outside attention."""

import copy
from functools import partial

import numpy as np
import prefix_sets
import pytest
import sets
import torch
import transformers
from models import small_llama
from races import SECONDS
from test_unpadding import DEVICE, batch_of, gradient_of, stepping

import fastbatch as fb
from fastbatch.comparing.memory import peak_bytes_added
from fastbatch.planning.prefixes import sorted_by_prefix

pytestmark = pytest.mark.timeout(1200)
# name: rounds
KINDS = {
    "pairs": 7,
    "groups": 15,
    "groups after examples": 5,
    "passages": 15,
    "tool chats": 3,
    "turns of tool chats": 3,
}


def collated(rows):
    """Only the answers have labels."""
    rows = [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for prompt, answer in rows]
    return fb.Collator(pad_token_id=0)(rows).to(DEVICE)


def real_over_distinct(rows):
    tokens = [np.array(prompt + answer) for prompt, answer in rows]
    real = sum(map(len, tokens))
    return real / (real - sorted_by_prefix(tokens)[1].sum())


def shared_and_plain(model):
    names = {"fastbatch": True, "the plain line": False}
    return {
        name: fb.unpad(copy.deepcopy(model), keep_logits=False, share_prefixes=shares) for name, shares in names.items()
    }


@pytest.mark.parametrize("kind", KINDS)
def test_a_pass_with_shared_prefixes(raced, note, kind):
    """Each round has its own batch. The long chats get half the layers, for time."""
    rows = prefix_sets.batches(kind, KINDS[kind])
    batches, models = (
        list(map(collated, rows)),
        shared_and_plain(small_llama(2 if "chats" in kind else 4, 768).to(DEVICE).train()),
    )
    found, expected = (gradient_of(model, batches[0]) for model in models.values())
    assert (found - expected).norm() <= 1e-5 * expected.norm()
    race, contenders = f"prefixes: {kind}", {name: partial(stepping, model, batches) for name, model in models.items()}
    raced(race, contenders, len(batches), prepared=True, shuffled=True)
    ratios = np.array(list(map(real_over_distinct, rows)))
    gains = np.divide(SECONDS[race, "the plain line"], SECONDS[race, "fastbatch"])
    note(race, "real over distinct tokens", float(np.median(ratios)))
    note(race, "% of that gained", float(100 * np.median(gains / ratios)))
    for name, model in models.items():
        peak = peak_bytes_added(stepping(model, batches, 0), torch.device(DEVICE))
        note(race, f"MB at the peak, {name}", round(peak / 1e6))


def test_a_pass_that_shares_nothing(raced):
    """Short rows through a small model, where looking for prefixes counts most."""
    lengths = np.random.default_rng(0).choice(sets.token_lengths("QNLI"), (201, 8))
    batches, models = [batch_of(row, True) for row in lengths], shared_and_plain(small_llama(2).to(DEVICE).train())
    assert torch.equal(*(gradient_of(model, batches[0]) for model in models.values()))
    contenders = {name: partial(stepping, model, batches) for name, model in models.items()}
    raced("nothing to share", contenders, len(batches), prepared=True, shuffled=True)


SIZES = {"vocab_size": 8000, "pad_token_id": 0, "hidden_size": 384, "intermediate_size": 1344, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "use_cache": False}
LINEAR = {
    "linear_num_key_heads": 6,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
HYBRIDS = {
    "Qwen3.5": (
        "qwen3_5_text",
        LINEAR | {"head_dim": 64, "layer_types": ["linear_attention"] * 3 + ["full_attention"]},
    ),
    "LFM2": ("lfm2", {"block_auto_adjust_ff_dim": False, "layer_types": ["conv"] * 3 + ["full_attention"]}),
}


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid(raced, name):
    """As in test_unpadding.py. Three of its four layers mix tokens outside attention."""
    family, sizes = HYBRIDS[name]
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | sizes)
    stock = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).train()
    lengths = np.random.default_rng(0).choice(sets.token_lengths("Dolly"), (11, 8), replace=False)
    padded, even = [batch_of(row, True) for row in lengths], [batch_of([round(r.mean())] * 8, True) for r in lengths]
    work = {"fastbatch": (fb.unpad(copy.deepcopy(stock), keep_logits=False), padded), "padded": (stock, padded)}
    found, expected = (gradient_of(model, padded[0]) for model, _ in work.values())
    assert (found - expected).norm() <= 1e-5 * expected.norm()
    work["no padding"] = copy.deepcopy(stock), even
    contenders = {contender: partial(stepping, *own) for contender, own in work.items()}
    raced(f"hybrid: {name} on Dolly, 8", contenders, len(padded), prepared=True, shuffled=True)
