"""The host's time, which on a GPU decides small steps. These models are so narrow that nothing else counts."""

import copy
from contextlib import contextmanager, nullcontext
from functools import partial
from time import perf_counter
from unittest import mock

import plain_kernels
import pytest
import torch
import transformers
from families import batch_of, with_labels
from races import OURS, SECONDS

import fastbatch as fb

ROUNDS, LENGTHS = 201, (12, 3, 7, 5)
FUSED = "_scaled_dot_product_flash_attention_for_cpu"
NARROW = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 12, "num_attention_heads": 2, "pad_token_id": 0}
OF_DECODERS = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8}
# name: (family, its other sizes, the name of its attention dropout)
MODELS = {
    "BERT": ("bert", {"intermediate_size": 32}, "attention_probs_dropout_prob"),
    "RoBERTa": ("roberta", {"intermediate_size": 32}, "attention_probs_dropout_prob"),
    "GPT-2": ("gpt2", {}, "attn_pdrop"),
    "Llama": ("llama", OF_DECODERS, "attention_dropout"),
    "Mistral": ("mistral", OF_DECODERS, "attention_dropout"),
}


def narrow(name, **changes):
    family, sizes, _ = MODELS[name]
    head = "ForSequenceClassification" if "bert" in family else "ForCausalLM"
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(family, use_cache=False, **NARROW | sizes | changes)
    return getattr(transformers, f"AutoModel{head}").from_config(config)


def loss_of(model, batch, is_half):
    with torch.autocast("cpu", torch.bfloat16, is_half):
        return model(**batch).loss


@contextmanager
def copies_for_kernels(seconds):
    """Flash attention and the CPU's fused one only copy their inputs. Their time adds to the last of `seconds`."""

    def timed(kernel):
        def run(*args, **_):
            start = perf_counter()
            outputs = kernel(*args)
            seconds[-1] += perf_counter() - start
            return outputs

        return run

    unused, library = torch.zeros(1), torch.library.Library("aten", "IMPL")
    forward = timed(lambda query, *_: (query.clone(), *[unused] * 4))
    backward = timed(lambda _, query, key, value, *__: (query.clone(), key.clone(), value.clone()))
    library.impl(FUSED, timed(lambda query, *_: (query.clone(), unused)), "CPU")
    library.impl(f"{FUSED}_backward", backward, "CPU")
    with (
        plain_kernels.registered(notes=False, flash_forward=forward, flash_backward=backward),
        mock.patch("fastbatch.models.varlen._passes_trial", return_value=True),
    ):
        try:
            yield
        finally:
            library._destroy()


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("path", ["the CPU's path", "the kernel's path"])
def test_a_training_pass(raced, path, name):
    """On the kernel's path the stock model has no attention dropout, with which a CPU would not fuse its attention."""
    has_kernel, race, in_kernels = path == "the kernel's path", f"host's time: {name}, {path}", []
    stock = narrow(name, **{MODELS[name][2]: 0.0} if has_kernel else {})
    batch = with_labels(batch_of(stock, lengths=LENGTHS))
    batch |= {} if stock.can_generate() else {"labels": batch["input_ids"][:, 0] % 2}
    with plain_kernels.registered() if has_kernel else nullcontext():
        ours = fb.unpad(narrow(name), method="flat", keep_logits=False)
        losses = [loss_of(model.eval(), batch, has_kernel).item() for model in (copy.deepcopy(stock), ours)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-2 if has_kernel else 1e-5)
        loss_of(ours.train(), batch, has_kernel).backward()

    def prepare(model, _):
        model.zero_grad()
        in_kernels.append(0.0)
        return lambda: loss_of(model, batch, has_kernel).backward()

    with copies_for_kernels(in_kernels) if has_kernel else nullcontext():
        raced(race, {OURS: partial(prepare, ours), "stock model": partial(prepare, stock)}, ROUNDS, prepared=True)
    assert all(in_kernels) == has_kernel
    for turn, contender in enumerate((OURS, "stock model")):
        rounds = zip(SECONDS[race, contender], in_kernels[turn::2], strict=True)
        SECONDS[race, contender] = [whole - inside for whole, inside in rounds]
