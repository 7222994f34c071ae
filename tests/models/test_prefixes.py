"""Rows that begin alike share those tokens, against the stock model."""

import copy
import pickle
from contextlib import nullcontext

import peft
import plain_kernels
import pytest
import torch
import transformers
from families import (
    CAUSAL,
    HYBRIDS,
    VERSION_5,
    backbone,
    error_of,
    expecting,
    gradient,
    loss_on_real_tokens,
    pair,
    passes_of,
    relative,
    small,
    tokens_of,
    with_labels,
)
from host_work import Waits
from trees import distinct_in, grouped, padded, random_rows
from unpadded_runs import logged_lines

import fastbatch as fb
from fastbatch.models.attention import dense
from fastbatch.models.running.flat import Flat

pytestmark = [pytest.mark.filterwarnings("error:fastbatch"), pytest.mark.usefixtures("no_accelerator")]
needs_version_5 = pytest.mark.skipif(not VERSION_5, reason="it runs flat only under transformers 5")
TREE = padded(random_rows(0))
REAL = int(TREE["attention_mask"].sum())


@pytest.mark.parametrize("family", [*CAUSAL, *(HYBRIDS if VERSION_5 else ())])
def test_random_trees_have_the_stock_gradient_and_each_token_once(family):
    stock, ours = pair(backbone(family), method="flat" if family == "mamba" else "auto")
    runs_flat = VERSION_5 or family not in ("opt", "qwen2_moe")
    pad, takes_positions = stock.config.pad_token_id, family not in HYBRIDS
    batches = [padded(random_rows(seed), pad) for seed in range(3)] + [grouped(0)]
    for batch in batches + [padded(random_rows(3), pad, "left", positions=True)] * takes_positions:
        assert error_of(stock, ours, batch, loss_on_real_tokens, unpadded=runs_flat or None) < 1e-5
        assert tokens_of(ours, batch, layer=first_norm(ours)) == distinct_in(batch) or not runs_flat


def first_norm(model):
    return (
        next(part for part in model.layers[0].children() if "Norm" in type(part).__name__) if is_hybrid(model) else None
    )


def is_hybrid(model):
    return model.config.model_type in HYBRIDS


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize("route", ["branches", "blocks", "padded rows", *(["kernel"] if VERSION_5 else [])])
def test_each_way_to_attend_is_right(monkeypatch, family, route):
    monkeypatch.setattr(Flat, "_price", lambda _, pairs, gathers: pairs * (-1 if route == "padded rows" else 1))
    monkeypatch.setattr(dense, "_BLOCKS", (4 if route == "blocks" else 256,))
    with plain_kernels.registered() if route == "kernel" else nullcontext():
        stock, ours = pair(small(family), method="flat")
        for seed in range(3):
            batch = padded(random_rows(seed))
            assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5
            assert tokens_of(ours, batch) == distinct_in(batch)


@pytest.mark.parametrize("rows", [[[5, 6, 7]] * 4, [[5] * 9, [5] * 4, [5]], [[5, 6, 7, 8], [5, 6, 7, 9]]], ids=str)
def test_equal_rows_rows_inside_others_and_no_padding(rows):
    stock, ours = pair(small("llama", "ForCausalLM"))
    batch = padded(rows)
    assert error_of(stock, ours, with_labels(batch)) < 1e-5
    assert tokens_of(ours, with_labels(batch)) == distinct_in(batch)


@pytest.mark.parametrize("keep_logits", [True, False])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "granite"])
def test_the_vocabulary_is_projected_once_for_a_shared_token(monkeypatch, family, keep_logits):
    stock, ours = pair(small(family, "ForCausalLM"), keep_logits=keep_logits)
    batch = with_labels(TREE)
    assert error_of(stock, ours, batch) < 1e-5
    projected, linear = [], torch.nn.functional.linear

    def noting(hidden, weight, *rest):
        projected.extend([hidden.shape[:-1].numel()] * (weight is ours.lm_head.weight))
        return linear(hidden, weight, *rest)

    monkeypatch.setattr(torch.nn.functional, "linear", noting)
    ours(**batch).loss.backward()
    padded_rows = int(batch["attention_mask"][:, -1].eq(0).sum()) * keep_logits  # Each has one more for its padding.
    assert len(projected) == 1 and projected[0] - padded_rows <= distinct_in(batch) < 0.6 * REAL


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_the_routers_loss_counts_each_row(family):
    stock, ours = pair(small(family, "ForCausalLM", output_router_logits=True, router_aux_loss_coef=1.0))
    assert error_of(stock, ours, with_labels(TREE)) < 1e-5
    assert tokens_of(ours, with_labels(TREE)) == distinct_in(TREE)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("family", ["mistral", *(["qwen3_5_text"] if VERSION_5 else [])])
def test_with_lora_and_checkpointing(family, reentrant):
    model = small(family, "ForCausalLM", use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    stock, ours = pair(
        peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    )

    def of_two_batches(model, batch):
        return model(**batch).loss + model(**with_labels(padded(random_rows(1)))).loss

    assert error_of(stock, ours, with_labels(TREE), of_two_batches) < 1e-5
    assert tokens_of(ours, with_labels(TREE), ours.model.model.norm) == distinct_in(TREE)


def test_a_reward_model():
    stock, ours = pair(small("llama", "ForSequenceClassification"))
    batch = TREE | {"labels": torch.arange(len(TREE["input_ids"])) % 2}
    assert error_of(stock, ours, batch) < 1e-5
    assert tokens_of(ours, batch) == distinct_in(batch)


def with_neftune(model):
    model.embed_tokens.neftune_noise_alpha = 5
    utilities = getattr(transformers.integrations, "neftune", transformers.trainer_utils)
    model.embed_tokens.register_forward_hook(utilities.neftune_post_forward_hook)
    return model


def with_random_slopes(model):
    model.layers[0].mlp.act_fn = torch.nn.RReLU()
    return model


def with_lora_dropout(model):
    return peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["v_proj"], lora_dropout=0.1), model)


NOISY = {
    "attention_dropout": lambda: small("llama", attention_dropout=0.1),
    "RReLU": lambda: with_random_slopes(small("llama")),
    "set resid_pdrop=0.0": lambda: small("gpt2", resid_pdrop=0.1),
    "set lora_dropout=0.0": lambda: with_lora_dropout(small("llama")),
    "jitter_noise": lambda: small("mixtral", router_jitter_noise=0.1),
    "neftune": lambda: with_neftune(small("llama")),
}


@pytest.mark.parametrize("reason", NOISY)
def test_noise_is_drawn_for_each_row_and_the_log_says_so(reason):
    ours = fb.unpad(NOISY[reason](), force=True)
    with logged_lines() as lines:
        assert all(passes_of(ours, lambda: ours(**TREE)) == [(1, REAL)] for _ in range(2))
    assert len(lines) == 1 and reason in lines[0]
    assert tokens_of(ours.eval(), TREE) == distinct_in(TREE)


def test_noise_in_the_head_is_drawn_for_each_row():
    config = peft.LoraConfig(target_modules=["lm_head"], lora_dropout=0.5, init_lora_weights=False)
    ours, batch = fb.unpad(peft.get_peft_model(small("llama", "ForCausalLM"), config).train()), padded([[5] * 9] * 2)
    batch = with_labels(batch)
    assert tokens_of(ours, batch) == 9
    assert not torch.equal(*ours(**batch).logits)


def test_a_hook_that_draws_noise_draws_it_for_each_row():
    ours, batch = fb.unpad(small("llama", "ForCausalLM")), with_labels(padded([[5] * 9, [5] * 9, [5]]))
    ours.model.embed_tokens.register_forward_hook(lambda _, __, x: x + torch.randn_like(x))
    with pytest.warns(UserWarning, match="does not know the hook"):
        assert not torch.equal(*ours(**batch).logits[:2])


@needs_version_5
def test_a_call_that_turns_causality_off_shares_nothing():
    stock, ours = pair(small("llama"))
    for more in ({}, {"is_causal": False}):
        assert error_of(stock, ours, TREE | more, loss_on_real_tokens) < 1e-5


@needs_version_5
@pytest.mark.parametrize("family", ["lfm2", "mamba"])
def test_what_mixers_compute_again_does_not_count_as_saved(family):
    ours, batch = fb.unpad(small(family), force=True), padded([[5] * 30] * 4)
    ours(**batch)
    computed, shared = fb.savings(ours).computed, fb.savings(ours).shared
    assert computed + shared == pytest.approx(120, abs=1)
    assert (0 < shared < 90) if family == "lfm2" else not shared


def test_dropout_that_is_set_later_counts_at_once():
    ours = fb.unpad(small("gpt2"), force=True)
    for rate, expected in ((0.0, distinct_in(TREE)), (0.5, REAL), (0.0, distinct_in(TREE))):
        ours.h[1].mlp.dropout.p = rate
        assert tokens_of(ours, TREE) == expected


@pytest.mark.parametrize("differing", ["position_ids", "token_type_ids", "columns"])
def test_equal_ids_with_other_inputs_are_not_shared(differing):
    stock, ours = pair(small("gpt2"))
    batch = padded(
        [list(range(3, 3 + length)) for length in (20, 5, 9)], side="left" if differing == "columns" else "right"
    )
    batch |= {} if differing == "columns" else {differing: torch.arange(3)[:, None].expand(3, 20)}
    with logged_lines() as lines:
        assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5
    assert tokens_of(ours, batch) == 34
    assert len(lines) == 1 and "positions" in lines[0]


def test_each_of_several_equal_embeddings_gets_its_own_gradient():
    gradients = []
    for model in pair(small("llama")):
        for _ in range(2):
            embeddings = model.embed_tokens(TREE["input_ids"]).detach().requires_grad_()
            loss_on_real_tokens(model, TREE | {"input_ids": None, "inputs_embeds": embeddings}).backward()
        gradients.append(embeddings.grad)
    assert relative(*gradients) < 1e-5


@pytest.mark.parametrize("family", ["bert", "modernbert", "bloom"])
def test_a_model_that_cannot_share_is_unpadded_as_before(family):
    stock, ours = pair(small(family))
    batch = padded(random_rows(0, longest=200), stock.config.pad_token_id)
    with logged_lines() as lines:
        assert error_of(stock, ours, batch, loss_on_real_tokens, unpadded=None) < 1e-5  # Groups would not pay.
    assert tokens_of(ours, batch) >= batch["attention_mask"].sum()
    assert [line.endswith('it runs in "groups".') for line in lines] == [True] * (family == "bloom")


@needs_version_5
@pytest.mark.parametrize("family", ["llava", "qwen2_vl"])
def test_equal_placeholders_stand_for_other_images_and_text_alone_is_shared(family):
    from multimodal import processor_of, prompts, vision_model

    stock, ours = pair(vision_model(family).train(), keep_logits=False)
    (processor, image), pictures = (
        processor_of(family),
        [[own[0].resize((16, 16))] for own in prompts(family, [1] * 4)[1]],
    )
    texts = [f"a b c d {image} e f g h {' a' * i}" for i in (0, 1, 2, 30)]
    batch = with_labels(dict(processor(text=texts, images=pictures, padding=True, return_tensors="pt")))
    assert error_of(stock, ours, batch) < 1e-5
    assert tokens_of(ours, batch, ours.model.language_model.norm) == batch["attention_mask"].sum()
    text = with_labels(
        dict(processor(text=[own.replace(image, "") for own in texts], padding=True, return_tensors="pt"))
    )
    assert error_of(stock, ours, text) < 1e-5
    assert tokens_of(ours, text, ours.model.language_model.norm) == distinct_in(text)


def test_it_can_be_turned_off_also_in_copies():
    ours = fb.unpad(small("llama"), share_prefixes=False, force=True)
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert tokens_of(model, TREE) == REAL
    assert tokens_of(fb.unpad(ours, force=True), TREE) == distinct_in(TREE)
    with pytest.raises(ValueError, match="share_prefixes"):
        fb.unpad(ours, share_prefixes="yes")


def test_a_batch_that_shares_little_runs_as_a_plain_line():
    batch = padded([[5, *range(6 + i, 6 + i + length)] for i, length in enumerate((50, 9, 20))])
    assert tokens_of(fb.unpad(small("llama"), force=True), batch) == batch["attention_mask"].sum()


def test_one_rows_nan_reaches_no_row_that_does_not_hold_it():
    ours, batch = (
        fb.unpad(small("llama").eval(), force=True),
        padded([[5] * 9 + [6] * 9, [5] * 9 + [7, 8], [5] * 9 + [9]]),
    )
    with torch.no_grad():
        assert tokens_of(ours, batch) == distinct_in(batch)
        ours.embed_tokens.weight[8] = torch.nan
        assert ours(**batch)[0][[0, 2]].isfinite().all()


@needs_version_5
def test_sharing_waits_for_the_device_once():
    with plain_kernels.registered():
        ours, batch = fb.unpad(small("llama", "ForCausalLM"), keep_logits=False), with_labels(TREE)
        ours(**batch)
        with Waits() as waits, expecting(ours):
            ours(**batch).loss.backward()
    assert waits.count == 1


@needs_version_5
@pytest.mark.parametrize(("family", "has_kernel"), [("llama", False), ("llama", True), ("lfm2", False)])
@pytest.mark.slow
def test_under_compile(family, has_kernel):
    torch.compiler.reset()
    with plain_kernels.registered(notes=False) if has_kernel else nullcontext():
        stock, ours = pair(small(family, use_cache=False))
        ours.compile(backend="eager", dynamic=False)
        for seed in range(3):
            batch = padded(random_rows(seed))
            before = fb.savings(ours).shared
            assert relative(gradient(ours, batch), gradient(stock, batch)) < 1e-5
            repeats = batch["attention_mask"].sum() - distinct_in(batch)
            shared = fb.savings(ours).shared - before
            assert 0 < shared < repeats if family in HYBRIDS else shared == repeats
