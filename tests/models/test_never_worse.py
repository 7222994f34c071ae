"""Kernels, shapes and architectures on which an unpadded model must take no more memory or work than the stock one."""

import copy
import warnings
from functools import partial

import peft
import plain_kernels
import pytest
import torch
import transformers
from families import (
    VERSION_5,
    batch_of,
    error_of,
    expecting,
    gradient,
    gradient_of,
    pair,
    relative,
    small,
    with_labels,
)
from peaks import peak_bytes_added
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from transformers import modeling_flash_attention_utils as flash_utils

import fastbatch as fb
from fastbatch.models.attention import dense
from fastbatch.models.layout.prices import prices_of

pytestmark = pytest.mark.slow
CPU, aten = torch.device("cpu"), torch.ops.aten
LENGTHS = 96, 6, 40, 17, 71, 9, 25, 55
needs_version_5 = pytest.mark.skipif(not VERSION_5, reason="it is written for transformers 5")


def plain_flex(query, key, value, *, score_mod, block_mask, scale, **options):
    """Stands in for flex attention, which has no backward pass on a CPU."""
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    scores = query @ key.mT * scale
    places = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *places).masked_fill(~block_mask.mask_mod(*places), -1e30)
    attended = scores.softmax(3) @ value
    return (attended, scores.logsumexp(3)) if options.get("return_lse") else attended


@pytest.fixture
def no_eager_attention(monkeypatch):
    monkeypatch.setattr(dense, "eager", lambda *_: pytest.fail("It fell back on eager attention."))


@needs_version_5
def test_a_soft_cap_under_flex_attention_stays_with_flex_attention(monkeypatch, no_eager_attention):
    monkeypatch.setattr("transformers.integrations.flex_attention.compile_friendly_flex_attention", plain_flex)
    with torch.compiler.set_stance("force_eager"):
        stock, ours = pair(small("gemma2", "ForCausalLM", "flex_attention", attn_logit_softcapping=0.05))
        assert error_of(stock, ours, with_labels(batch_of(stock, lengths=(240, 6, 40, 17, 9, 25)))) < 1e-4


@needs_version_5
def test_a_soft_cap_under_flash_attention_stays_with_it_when_compiled(monkeypatch, no_eager_attention):
    kernels = plain_kernels.flash_attn_func, torch.compiler.disable(plain_kernels.flash_attn_varlen_func), None
    found = *kernels, flash_utils._pad_input, flash_utils._unpad_input
    monkeypatch.setattr(flash_utils, "_lazy_imports", lambda *_, **__: found)
    monkeypatch.setattr(flash_utils, "_loaded_implementation", None)
    exact = small("gemma2", attn_logit_softcapping=0.05, num_hidden_layers=1)
    stock, batch = copy.deepcopy(exact), batch_of(exact, lengths=LENGTHS)
    stock.config._attn_implementation_internal = "flash_attention_2"
    stock, ours = pair(stock.bfloat16())
    torch.compiler.reset()
    with expecting(ours):
        ours_gradient = gradient(torch.compile(ours, backend="eager"), batch)
    expected = gradient(exact, batch)
    assert relative(ours_gradient, expected) < 1.5 * relative(gradient(stock, batch), expected)


def saves_sdpa(_, operator, *args, **kwargs):
    return operator in (
        aten._scaled_dot_product_flash_attention.default,
        aten._scaled_dot_product_efficient_attention.default,
        aten._scaled_dot_product_flash_attention_for_cpu.default,
    )


def by_trl(model):
    pytest.importorskip("trl.models.selective_activation_checkpointing").enable_selective_activation_checkpointing(
        model
    )
    model.activation_checkpointing_enable()


def by_own_policy(model, policy=saves_sdpa):
    contexts = partial(create_selective_checkpoint_contexts, policy)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})


@pytest.mark.parametrize("enable", [pytest.param(by_trl, marks=needs_version_5), by_own_policy])
@pytest.mark.parametrize(("dtype", "kernel"), [(torch.bfloat16, "flash"), (None, "efficient")], ids=["half", "float"])
def test_selective_checkpointing_saves_our_attention_as_it_does_the_stock_one(enable, dtype, kernel):
    stock = small("llama", use_cache=False)
    batch = batch_of(stock, lengths=LENGTHS)
    with plain_kernels.registered() as calls:
        _, ours = pair(stock)
        expected = gradient(ours, batch, dtype)
        enable(ours)
        gradient(ours, batch, dtype)
        calls.clear()
        found = gradient(ours, batch, dtype)
    assert [name for name, _ in calls] == [f"{kernel}_forward"] * 2 + [f"{kernel}_backward"] * 2
    assert relative(found, expected) < 1e-6


@pytest.mark.parametrize("policy", [saves_sdpa, lambda _, operator, *a, **k: operator is aten.mul.Tensor])
def test_a_kernels_trial_and_its_dropout_leave_selective_checkpointing_right(policy):
    """Dropout is new to the kernel in the first pass, inside a checkpoint. The LoRA after it draws too."""

    def first_gradient(checkpoints):
        model = small("llama", use_cache=False, attention_dropout=0.3)
        config = peft.LoraConfig(target_modules=["v_proj", "o_proj"], lora_dropout=0.3, init_lora_weights=False)
        with plain_kernels.registered():
            model = fb.unpad(peft.inject_adapter_in_model(config, model), force=True)
            if checkpoints:
                by_own_policy(model, policy)
            return gradient(model, batch_of(model, lengths=LENGTHS), torch.bfloat16)

    assert relative(first_gradient(True), first_gradient(False)) < 1e-6


def test_long_rows_that_share_a_prefix_take_no_more_memory_than_stock():
    width, shared = 4096, 1000
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": width}
    stock, ours = pair(small("llama", "ForCausalLM", use_cache=False, **sizes), method="flat")
    batch = with_labels(batch_of(stock, lengths=(width, width)))
    batch["input_ids"][1, :shared] = batch["input_ids"][0, :shared]

    def peak(model):
        return peak_bytes_added(lambda: model(**batch).loss.backward(), CPU)

    with expecting(ours):
        assert peak(ours) <= peak(stock)
    assert relative(gradient_of(ours), gradient_of(stock)) < 1e-4


def test_weights_of_4_bits_cost_as_many_products_as_whole_ones():
    from bitsandbytes.nn import Linear4bit

    whole = small("llama")
    packed = copy.deepcopy(whole)
    for layer in packed.layers:
        layer.mlp.up_proj = Linear4bit(32, 24, bias=False, quant_type="nf4").to("cpu")
    assert packed.layers[0].mlp.up_proj.weight.numel() == 32 * 24 // 2
    assert prices_of(packed, CPU) == prices_of(whole, CPU)


def encoder_decoder(start):
    parts = small("bert").config, small("bert", is_decoder=True, add_cross_attention=True).config
    ids = {"pad_token_id": 0, "decoder_start_token_id": start}
    return transformers.EncoderDecoderModel(
        transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*parts, **ids)
    )


def fsmt():
    return small("fsmt", "ForSeq2SeqLM", src_vocab_size=64, tgt_vocab_size=64)


def flops_of(model, batch):
    with FlopCounterMode(display=False) as counter:
        model(**batch).loss.backward()
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("make", "options"),
    [
        pytest.param(fsmt, {}, id="FSMT"),
        pytest.param(fsmt, {"force": True}, id="FSMT, forced"),
        pytest.param(partial(encoder_decoder, 2), {}, id="EncoderDecoderModel"),
        pytest.param(partial(encoder_decoder, 0), {}, id="a decoder that starts with a pad"),
        pytest.param(partial(small, "big_bird", "ForMaskedLM"), {}, id="BigBird"),
    ],
)
def test_an_architecture_that_keeps_its_padding_does_the_stock_work(make, options):
    stock = make().train()
    batch = with_labels(batch_of(stock, lengths=LENGTHS))
    with pytest.warns(UserWarning, match="keeps its padding"):
        ours = fb.unpad(copy.deepcopy(stock), **options)
        flops_of(ours, batch)
    assert flops_of(ours, batch) == flops_of(stock, batch)
    assert error_of(stock, ours, batch, unpadded=False) < 1e-6


def test_no_method_serves_an_encoder_and_a_decoder_that_are_one_backbone():
    with pytest.raises(ValueError, match="encoder and decoder"):
        fb.unpad(fsmt(), method="groups", force=True)


@needs_version_5
def test_a_config_with_a_window_for_each_layer_gains():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fastbatch")
        stock, ours = pair(small("neomme", "ForMaskedLM", head_dim=16, num_hidden_layers=3))
        batch = with_labels(batch_of(stock, lengths=LENGTHS))
        assert error_of(stock, ours, batch) < 1e-5
    assert flops_of(ours, batch) < 0.8 * flops_of(stock, batch)
