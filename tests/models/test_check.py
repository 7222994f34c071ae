"""What the check finds, and what it leaves behind."""

import copy
import random

import numpy as np
import pytest
import torch
import transformers
from families import (
    LONG,
    VERSION_5,
    batch_of,
    error_of,
    loss_on_real_tokens,
    pair,
    passes_of,
    small,
    tokens_of,
)

import fastbatch as fb

pytestmark = [pytest.mark.filterwarnings("error:fastbatch"), pytest.mark.usefixtures("no_accelerator")]


class Neighbours(torch.nn.Module):
    """Adds a little of the token that is `shift` places before."""

    def __init__(self, inner, amount, shift):
        super().__init__()
        self.inner, self.amount, self.shift = inner, torch.nn.Parameter(torch.tensor(amount)), shift

    def forward(self, hidden):
        return self.inner(hidden + self.amount * torch.nn.functional.pad(hidden, (0, 0, self.shift, -self.shift)))


def leaky(amount, shift):
    model = small("llama")
    model.layers[1].mlp = Neighbours(model.layers[1].mlp, amount, shift)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("amount", [1e-9, 0.0])
def test_a_leak_between_rows_is_found_however_small(amount, dtype):
    with pytest.raises(ValueError, match="depend on the rows beside it"):
        fb.unpad(leaky(amount, shift=1).to(dtype), method="flat", force=True)


def test_a_model_that_fails_flat_gets_groups_and_stays_right_as_the_leak_grows():
    stock, ours = pair(leaky(1e-9, shift=1), force=True)
    for model in (stock, ours):
        model.layers[1].mlp.amount.data.fill_(1)
    for side in ("left", "right"):
        batch = batch_of(stock, side, lengths=(200, 9, 9, 5))
        assert error_of(stock, ours, batch, loss_on_real_tokens, unpadded=side == "right") < 1e-5
    assert len(passes_of(ours, lambda: ours(**batch))) > 1


@pytest.mark.parametrize("amount", [1e-9, 0.0])
def test_a_model_that_reads_its_padding_is_found_however_weakly(amount):
    with pytest.warns(UserWarning, match="outputs at real tokens depend on the padding"):
        fb.unpad(leaky(amount, shift=-3), force=True)


def test_the_check_leaves_no_trace():
    model = small("bert", "ForSequenceClassification", hidden_dropout_prob=0.5)
    model.bert.embeddings.eval()
    model(**batch_of(model)).logits.sum().backward()
    model.classifier.weight.grad = None

    def state():
        tensors = [*model.state_dict().values(), *(w.grad for w in model.parameters() if w.grad is not None)]
        randoms = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        return [x.tolist() for x in tensors], [m.training for m in model.modules()], randoms, model.config.to_dict()

    before = state()
    for method in ("auto", "groups"):
        fb.unpad(model, method=method)
        assert state() == before


@pytest.mark.parametrize("family", ["bert", "llama", "deberta-v2"])
def test_the_check_is_short_and_made_once(family):
    model = small(family)
    first, second = (passes_of(model, lambda: fb.unpad(model, force=True), of_checks=True) for _ in range(2))
    assert 0 < sum(torch.Size(shape).numel() for shape in first) < 800
    assert not second
    batch = batch_of(model, lengths=(9, 9))
    assert not passes_of(model, lambda: model(**batch), of_checks=True)


def test_a_model_is_checked_again_in_another_dtype_or_attention():
    ours = fb.unpad(small("llama"), force=True)
    batch = batch_of(ours)
    tokens_of(ours, batch)
    for change in (ours.bfloat16, lambda: ours.set_attn_implementation("eager")):
        change()
        assert passes_of(ours, lambda: ours(**batch), of_checks=True)
        assert not passes_of(ours, lambda: ours(**batch), of_checks=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("method", ["auto", "groups"])
def test_a_first_call_without_gradients_does_not_spoil_training(mode, method):
    stock, ours = pair(small("bert", "ForSequenceClassification"), method=method)
    batch = batch_of(stock, lengths=LONG) | {"labels": torch.arange(6) % 2}
    batch["token_type_ids"] = batch["input_ids"] % 2
    with mode():
        ours(**{name: value.clone() for name, value in batch.items()})
    assert error_of(stock, ours, batch) < 1e-5
    assert tokens_of(ours, batch) < 0.8 * batch["input_ids"].numel()


def test_rotary_frequencies_that_depend_on_the_width_are_kept():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock, ours = pair(small("llama", **{"rope_parameters" if VERSION_5 else "rope_scaling": rope}))
    with pytest.warns(UserWarning, match="rotary frequencies"):
        assert error_of(stock, ours, batch_of(stock, width=400), loss_on_real_tokens, unpadded=False) < 1e-5


def test_batch_normalization_keeps_the_padding():
    model = small("bert")
    model.encoder.norm = torch.nn.BatchNorm1d(32)
    with pytest.warns(UserWarning, match="batch normalization"):
        fb.unpad(model)


def test_an_input_at_fault_gives_the_stock_error_and_harms_nothing():
    stock, ours = pair(small("bert"))
    batch = batch_of(stock, lengths=(150, 4, 4))
    tokens_of(ours, batch)
    with pytest.raises(IndexError, match="index out of range"):
        ours(**batch | {"input_ids": batch["input_ids"] + 1000})
    assert ours.config._attn_implementation == stock.config._attn_implementation
    assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5
    assert tokens_of(ours, batch) < 200


def test_bad_arguments():
    model = small("bert")
    with pytest.raises(ValueError, match=r"method .*flat"):
        fb.unpad(model, method="fast")
    with pytest.raises(ValueError, match="keep_logits"):
        fb.unpad(model, keep_logits="no")
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, not str"):
        fb.unpad("bert-base-uncased")
    with pytest.warns(UserWarning, match="no transformers backbone"):
        fb.unpad(torch.nn.Linear(2, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2", "google-t5/t5-small"]
)
@pytest.mark.slow
def test_pretrained_models_pass_and_round_no_worse_than_stock(name, dtype, tokenizer_of):
    """Trained weights have outliers that fresh ones lack."""
    exact = transformers.AutoModel.from_pretrained(name)
    exact = exact.get_encoder() if "t5" in name else exact
    for layer in exact.modules():  # The same values, in the order that a CPU multiplies quickly in bfloat16.
        if type(layer).__name__ == "Conv1D":
            layer.weight.data = layer.weight.data.T.contiguous().T
    stock, ours = pair(copy.deepcopy(exact).to(dtype))
    texts = ["The quick brown fox jumps over the lazy dog. " * 9, "Where is my card?", "Yes.", "It was not good."]
    batch = tokenizer_of("t5" if "t5" in name else "gpt2" if "gpt2" in name else "bert")(texts, padding=True)
    batch = {key: torch.tensor(batch[key]) for key in ("input_ids", "attention_mask")}
    with torch.no_grad():
        assert tokens_of(ours, batch) < 0.5 * batch["input_ids"].numel()
        expected, *found = (model(**batch)[0][batch["attention_mask"].bool()].float() for model in (exact, stock, ours))
    stock_error, error = (float((hidden - expected).norm() / expected.norm()) for hidden in found)
    assert error < max(1e-5, 1.5 * stock_error)
