"""Liger's own layers and `forward` are known code. Its kernels need a GPU, so plain functions take their place."""

from types import SimpleNamespace

import peft
import pytest
from observed_runs import assert_gains, gradient_after, observe_call, observe_training, padded_batch, small_trainer
from torch.nn import functional
from trainer_runs import tiny
from transformers.models.llama import modeling_llama

liger = pytest.importorskip("liger_kernel.transformers")


def plain_rms_norm(hidden, weight, epsilon, *_):
    return functional.rms_norm(hidden, weight.shape, weight, epsilon)


def plain_swiglu(gate, value, *_):
    return functional.silu(gate) * value


def plain_fused_loss(hidden, weight, labels, reduction="mean", ignore_index=-100, **_):
    return functional.cross_entropy(hidden @ weight.T, labels, reduction=reduction, ignore_index=ignore_index)


@pytest.fixture(autouse=True)
def plain_kernels(monkeypatch):
    """Also undoes, after the test, what Liger assigns in transformers' Llama."""
    prefix = "liger_kernel.transformers"
    monkeypatch.setattr(f"{prefix}.rms_norm.LigerRMSNormFunction", SimpleNamespace(apply=plain_rms_norm))
    monkeypatch.setattr(f"{prefix}.swiglu.LigerSiLUMulFunction", SimpleNamespace(apply=plain_swiglu))
    monkeypatch.setattr(f"{prefix}.functional.liger_fused_linear_cross_entropy", plain_fused_loss)
    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", modeling_llama.LlamaForCausalLM.forward)
    for name in ("LlamaRMSNorm", "LlamaMLP"):
        monkeypatch.setattr(modeling_llama, name, getattr(modeling_llama, name))


@pytest.mark.parametrize("keep_logits", [True, False])
def test_a_loop_over_a_model_of_ligers_classes(keep_logits):
    def step(model):
        return gradient_after(model.train()(**padded_batch("causal")).loss, model)

    liger.apply_liger_kernel_to_llama(rope=False)
    assert_gains(*observe_call(lambda: tiny("ForCausalLM", "llama"), step, keep_logits=keep_logits))


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
def test_a_trainer_that_gives_its_model_ligers_forwards(tmp_path, lora):
    def make():
        model, config = models.pop(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        model = peft.get_peft_model(model, config) if lora else model
        return small_trainer(tmp_path, "causal", model, use_liger_kernel=True, liger_kernel_config={"rope": False})

    models = [tiny("ForCausalLM", "llama") for _ in range(2)]
    assert_gains(*observe_training(make))
