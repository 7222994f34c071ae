"""A listed family is packed rightly, or refused, also under settings that change what its rows see."""

from types import MethodType

import pytest
import torch
import transformers
from trainer_runs import VERSION_5, task_rows, tiny, trainer_of

import fastbatch as fb

ROWS = task_rows("packed", 7)


def mixing_rows():
    model = tiny("ForCausalLM", "llama")
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden + hidden.mean(1, keepdim=True))
    return model


def with_wide_kernel():
    model = tiny("ForMaskedLM", "bert")
    model.bert.embeddings.register_forward_hook(lambda _, __, hidden: hidden + hidden.roll(1, 1))
    return model


@pytest.mark.parametrize("make", [lambda: tiny("ForCausalLM", "llama", is_causal=False), mixing_rows, with_wide_kernel])
def test_a_listed_family_that_leaks_is_refused(tmp_path, make):
    with pytest.raises(ValueError, match=r"Use fb\.Collator with fb\.BatchSampler"):
        fb.PackingCollator(model=make(), capacity=48)
    with pytest.raises(ValueError, match=r"Use fb\.Collator with fb\.BatchSampler"):
        fb.attach(trainer_of(tmp_path, make(), ROWS, fb.PackingCollator(capacity=48)))


def test_a_listed_family_that_cannot_run_yet_goes_by_its_config():
    assert fb.PackingCollator(model=tiny("ForCausalLM", "llama").to("meta"))(ROWS)["use_cache"] is False
    with pytest.raises(ValueError, match="both directions"):
        fb.PackingCollator(model=tiny("ForCausalLM", "llama", is_causal=False).to("meta"))


def test_a_listed_family_whose_kernels_need_a_gpu_is_not_run_on_the_cpu():
    def kernel(_, hidden):
        raise ValueError("Pointer argument cannot be accessed from Triton")

    model, kernel.__module__ = tiny("ForCausalLM", "llama"), "liger_kernel.transformers.rms_norm"
    model.model.norm.forward = MethodType(kernel, model.model.norm)
    assert fb.PackingCollator(model=model)(ROWS)["use_cache"] is False


def test_a_forward_that_calls_the_one_it_replaced_is_verified_without_dropout():
    model = tiny("ForCausalLM", "llama", attention_dropout=0.5).train()
    replaced = model.forward
    model.forward = assigned = MethodType(lambda _, **inputs: replaced(**inputs), model)
    assert fb.PackingCollator(model=model)(ROWS)["use_cache"] is False
    assert model.training and model.forward is assigned


def mixtral():
    return tiny("ForCausalLM", "mixtral", num_local_experts=4, sliding_window=None, router_aux_loss_coef=1.0)


def stock_loss(model):
    return model(**fb.CausalLMCollator(pad_token_id=0)(ROWS), output_router_logits=True).loss


@pytest.mark.parametrize("options", [{"capacity": 64}, {"pad_to_multiple_of": 64}], ids=str)
def test_a_call_that_asks_for_the_routers_loss_gets_the_stock_one(options):
    batch = fb.PackingCollator(model=(model := mixtral()), **options)(ROWS)
    torch.testing.assert_close(model(**batch, output_router_logits=True).loss, stock_loss(model))


@pytest.mark.skipif(not VERSION_5, reason="one version of Trainer is enough")
def test_so_does_a_trainers_own_compute_loss(tmp_path):
    class Routed(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs, output_router_logits=True).loss

    expected, collator = stock_loss(model := mixtral()).item(), fb.PackingCollator(capacity=64)
    fb.attach(
        trainer := trainer_of(tmp_path, model, ROWS, collator, Routed, per_device_train_batch_size=8, max_steps=1)
    )
    assert trainer.train().training_loss == pytest.approx(expected, abs=1e-4)
