"""The host's time, which on a GPU decides small steps. These models are so narrow that nothing else counts."""

import copy
from contextlib import contextmanager
from time import perf_counter

import plain_kernels
import pytest
import torch
import transformers
from families import batch_of, with_labels
from results import OURS

import fastbatch as fb

ROUNDS, LENGTHS = 201, (12, 3, 7, 5)
FUSED = "_scaled_dot_product_flash_attention_for_cpu"
NARROW = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 12, "num_attention_heads": 2, "pad_token_id": 0}
OF_DECODERS = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8}
# name: (family, its other sizes, the name of its attention dropout)
MODELS = {
    "BERT": ("bert", {"intermediate_size": 32}, "attention_probs_dropout_prob"),
    "Llama": ("llama", OF_DECODERS, "attention_dropout"),
}


def narrow(name, **changes):
    family, sizes, _ = MODELS[name]
    head = "ForSequenceClassification" if "bert" in family else "ForCausalLM"
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(family, use_cache=False, **NARROW | sizes | changes)
    return getattr(transformers, f"AutoModel{head}").from_config(config)


def loss_of(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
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
    with plain_kernels.registered(notes=False, flash_forward=forward, flash_backward=backward):
        try:
            yield
        finally:
            library._destroy()


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("name", MODELS)
def test_a_training_pass(compared, name):
    """On the path of a GPU. The stock model has no attention dropout, with which a CPU would not fuse its attention."""
    stock, in_kernels = narrow(name, **{MODELS[name][2]: 0.0}), []
    batch = with_labels(batch_of(stock, lengths=LENGTHS))
    batch |= {} if stock.can_generate() else {"labels": batch["input_ids"][:, 0] % 2}
    with plain_kernels.registered():
        ours = fb.unpad(narrow(name), method="flat", keep_logits=False)
        losses = [loss_of(model.eval(), batch).item() for model in (copy.deepcopy(stock), ours)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-2)
        loss_of(ours.train(), batch).backward()
    seconds = {OURS: [], "stock model": []}
    with copies_for_kernels(in_kernels):
        for _ in range(ROUNDS):
            for rounds, model in zip(seconds.values(), (ours, stock), strict=True):
                model.zero_grad()
                in_kernels.append(0.0)
                start = perf_counter()
                loss_of(model, batch).backward()
                rounds.append(perf_counter() - start - in_kernels[-1])
    assert all(in_kernels)
    compared(f"the host's work for {name}", seconds)
