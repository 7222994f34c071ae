"""The check writes to nothing of the user's, and a call without a mask keeps its meaning."""

import pytest
import torch
from observed_runs import assert_same_value, gradient_after, messages, observe_call, padded_batch
from torch import nn
from trainer_runs import tiny
from unknown_code import StoresFirstToken, Wrapper, changed, first_layer, wrapping

import fastbatch as fb

pytestmark = [
    pytest.mark.filterwarnings("ignore:fastbatch"),
    pytest.mark.parametrize("force", [False, True], ids=["default", "forced"]),
]
INPUTS = padded_batch("causal", labels=False)


def classifier():
    return tiny("ForSequenceClassification", "llama", num_labels=3, use_cache=False)


class Counts(Wrapper):
    """Counts its calls in each way that a layer can."""

    def __init__(self, inner):
        super().__init__(inner)
        self.register_buffer("in_place", torch.zeros(()))
        self.register_buffer("assigned", torch.zeros(()))
        self.register_buffer("large", torch.zeros(1 << 21))
        self.weight = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.moved_weight = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.number, self.calls = 0, []

    def forward(self, hidden):
        self.in_place += 1
        self.assigned = self.assigned + 1
        self.large[0] += 1
        self.weight.add_(1)
        self.moved_weight.data = self.moved_weight.data + 1
        self.number += 1
        self.calls.append(None)
        return self.inner(hidden)

    def counts(self):
        tensors = {name: float(getattr(self, name)) for name in ("in_place", "assigned", "weight", "moved_weight")}
        return tensors | {"large": float(self.large[0]), "number": self.number, "calls": len(self.calls)}


def test_a_layer_that_counts_its_calls_counts_only_the_users(force):
    model = fb.unpad(changed(classifier(), wrapping(Counts)), force=force)
    model(**INPUTS)
    counts = first_layer(model).mlp.counts()
    assert counts == dict.fromkeys(counts, 1)


def test_a_layer_stores_nothing_before_the_first_call(force, no_accelerator):
    model = fb.unpad(changed(classifier(), wrapping(StoresFirstToken)), force=force)
    assert not hasattr(first_layer(model).mlp, "first")


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_that_collects_activations_gets_only_the_users_rows(force, register):
    model, seen = classifier().eval(), []
    getattr(first_layer(model).mlp, register)(lambda module, args, *_: seen.append(args[0]))
    fb.unpad(model, force=force)
    with torch.no_grad():
        for _ in range(3):
            model(**INPUTS)
    assert len(seen) == 3
    assert force or len(torch.cat(seen)) == 24


def test_a_hook_on_all_modules_gets_only_the_users_rows(force):
    model, seen = classifier().eval(), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module))):
        fb.unpad(model, force=force)(**INPUTS)
    assert seen.count(nn.Embedding) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_observers_of_static_quantization_see_only_the_users_rows(force):
    quantization = pytest.importorskip("torch.ao.quantization")
    # Without padding, so that the observers get the same values under force=True.
    ids = torch.arange(3, 27).view(4, 6)

    def with_observers():
        model = classifier().eval()
        first_layer(model).mlp.qconfig = quantization.default_qconfig
        return quantization.prepare(model)

    def observed_range(model):
        model(**INPUTS if not force else {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        observer = first_layer(model).mlp.up_proj.activation_post_process
        return torch.stack([observer.min_val, observer.max_val])

    assert_same_value(*observe_call(with_observers, observed_range, force=force))


def test_an_embedding_with_max_norm_rescales_only_the_words_of_the_users_rows(force):
    def make():
        model = classifier()
        model.get_input_embeddings().max_norm = 0.5
        return model

    def weights(model):
        ids = torch.tensor([[5] * 40, [6] + [0] * 39])
        model(input_ids=ids, attention_mask=(ids != 0).long())
        return model.get_input_embeddings().weight[1:]

    assert_same_value(*observe_call(make, weights, force=force))


def test_weights_gradients_hooks_and_the_random_state_are_as_they_were(force):
    model, calls = classifier().train(), []
    for weight in model.parameters():
        weight.register_hook(calls.append)
    versions = [(tensor.data_ptr(), tensor._version) for tensor in (*model.parameters(), *model.buffers())]
    state = torch.get_rng_state()
    fb.unpad(model, force=force)(**INPUTS)
    assert [(tensor.data_ptr(), tensor._version) for tensor in (*model.parameters(), *model.buffers())] == versions
    assert torch.equal(torch.get_rng_state(), state)
    assert calls == []
    assert all(weight.grad is None for weight in model.parameters())
    assert all(part.training and not part._forward_hooks and not part._forward_pre_hooks for part in model.modules())


@pytest.mark.parametrize("use_cache", [False, True])
def test_documents_whose_positions_start_again_stay_as_far_apart_as_in_the_stock_model(force, use_cache):
    prompt = list(range(3, 43))
    ids = torch.tensor([[*prompt, 43 + row, *prompt[:9], 50 + row] for row in range(6)])
    batch = {"input_ids": ids, "labels": ids, "position_ids": torch.tensor([[*range(41), *range(10)]] * 6)}

    def gradient(model):
        return gradient_after(model.train()(**batch, use_cache=use_cache).loss, model)

    stock, ours = observe_call(lambda: tiny("ForCausalLM", "llama"), gradient, force=force)
    assert_same_value(stock, ours)
    assert messages(ours) == []


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_without_a_mask_the_pad_tokens_are_attended_to(force, family):
    ids = INPUTS["input_ids"].flip(1)
    runs = observe_call(
        lambda: tiny("ForSequenceClassification", family), lambda model: model(input_ids=ids).logits, force=force
    )
    assert_same_value(*runs)
