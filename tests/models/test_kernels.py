"""The variable-length kernels, by plain functions with the same contracts. `test_cuda.py` has the real ones."""

import copy
import inspect
from contextlib import ExitStack, nullcontext
from functools import partial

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
    loss_on_real_tokens,
    relative,
    rounds_no_worse_than_stock,
    small,
    tokens_of,
    with_labels,
)
from kernel_checks import check_kernel
from torch.nn.attention import SDPBackend, sdpa_kernel
from trainer_runs import task_rows, tiny, trainer_of, weights_of
from transformers import modeling_flash_attention_utils as flash_utils
from transformers.integrations import flash_attention

import fastbatch as fb
from fastbatch.models.attention import varlen
from fastbatch.models.attention.attend import attend
from fastbatch.models.attention.line_mask import LineMask
from fastbatch.models.layout.line import Layout
from fastbatch.models.layout.window import UNLIMITED, Window
from fastbatch.models.patching.view import View

pytestmark = pytest.mark.filterwarnings("error:fastbatch")
needs_version_5 = pytest.mark.skipif(not VERSION_5, reason="the stand-in is for transformers 5's flash path")
LENGTHS = (90, 9, 20, 12, 3, 31)
# Both ways, causal with grouped keys, a causal window, and a window on both sides.
FAMILIES = ["llama", "mistral", *(["bert", "modernbert"] if VERSION_5 else [])]


def counting(kernel, calls):
    def counted(*args, **kwargs):
        calls.append(len(args[0] if args else kwargs["q"]))
        return kernel(*args, **kwargs)

    counted.__signature__ = inspect.signature(kernel)
    return counted


@pytest.fixture
def use_kernels():
    with ExitStack() as stack:
        yield lambda **instead: stack.enter_context(plain_kernels.registered(**instead))


def on_the_line(calls, tokens=None):
    """The kernels that got the real tokens, which the check does not have."""
    return [name for name, given in calls if given["query"].shape[-3] == (tokens or sum(LENGTHS))]


@pytest.fixture
def use_flash(monkeypatch):
    def use(kernel=plain_kernels.flash_attn_varlen_func):
        kernels = plain_kernels.flash_attn_func, counting(kernel, calls := []), *([None] if VERSION_5 else [])
        found = *kernels, flash_utils._pad_input, flash_utils._unpad_input
        monkeypatch.setattr(flash_utils, "_lazy_imports", lambda *_, **__: found)
        monkeypatch.setattr(flash_utils, "_loaded_implementation" if VERSION_5 else "_flash_fn", None)
        return calls

    return use


def with_flash(model):
    model = copy.deepcopy(model)
    model.config._attn_implementation_internal = "flash_attention_2"
    return model


@pytest.mark.parametrize("name", plain_kernels.OPERATORS)
def test_a_stand_in_has_the_real_operators_arguments(name):
    real = getattr(torch.ops.aten, plain_kernels.OPERATORS[name]).default._schema.arguments
    ours = list(inspect.signature(getattr(plain_kernels, name)).parameters)
    assert ours == [argument.name for argument in real[: len(ours)]]


@pytest.mark.parametrize(
    ("family", "changes"), [*((family, {}) for family in FAMILIES), ("llama", {"head_dim": 12})], ids=str
)
def test_in_half_precision_each_layer_makes_one_call_on_the_real_tokens(use_kernels, family, changes):
    calls, stock = use_kernels(), small(family, **changes)
    ours, batch = fb.unpad(copy.deepcopy(stock), force=True), batch_of(stock, lengths=LENGTHS)
    assert rounds_no_worse_than_stock(stock, ours, batch)
    assert on_the_line(calls) == ["flash_forward"] * 2 + ["flash_backward"] * 2
    assert calls[-1][1]["key"].shape[1] == getattr(stock.config, "num_key_value_heads", 4)


@pytest.mark.parametrize(
    ("family", "changes", "layers"),
    [
        ("llama", {}, 2),
        ("mistral", {"sliding_window": 200}, 2),
        ("mistral", {}, 0),
        *([("bert", {}, 2), ("modernbert", {}, 1)] if VERSION_5 else []),
    ],
    ids=str,
)
def test_in_float32_a_kernel_runs_the_layers_that_no_window_limits(use_kernels, family, changes, layers):
    calls, stock = use_kernels(), small(family, **changes)
    ours, batch = fb.unpad(copy.deepcopy(stock), force=True), batch_of(stock, lengths=LENGTHS)
    assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5
    assert on_the_line(calls) == 2 * (["efficient_forward"] * layers + ["efficient_backward"] * layers)


@pytest.mark.parametrize(
    ("family", "changes", "dtype"),
    [("llama", {"attention_dropout": 0.1}, None), ("gemma2", {}, torch.bfloat16)],
    ids=["dropout in float32", "soft cap"],
)
def test_no_kernel_is_given_what_it_cannot_do(use_kernels, family, changes, dtype):
    calls, ours = use_kernels(), fb.unpad(small(family, **changes), method="flat", force=True)
    with expecting(ours):
        gradient(ours, batch_of(ours, lengths=LENGTHS), dtype)
    assert on_the_line(calls) == []


def test_no_kernel_runs_that_the_user_has_turned_off(use_kernels):
    calls, ours = use_kernels(), fb.unpad(small("llama"), force=True)
    with sdpa_kernel(SDPBackend.MATH), expecting(ours):
        gradient(ours, batch_of(ours, lengths=LENGTHS), torch.bfloat16)
    assert on_the_line(calls) == []


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_goes_to_the_kernel_and_the_check_leaves_the_random_state_alone(use_kernels, reentrant):
    calls, model = use_kernels(), fb.unpad(small("mistral", "ForCausalLM", attention_dropout=0.2).bfloat16())
    batch, gradients = with_labels(batch_of(model, lengths=LENGTHS)), []
    checkpointed = fb.unpad(copy.deepcopy(model), keep_logits=False)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    # The first has the check, inside a checkpoint.
    for own in (checkpointed, fb.unpad(model, keep_logits=False)):
        torch.manual_seed(0)
        own(**batch).loss.backward()
        gradients.append(gradient_of(own))
    assert torch.equal(*gradients)
    assert [(name, given["dropout_p"]) for name, given in calls[-2:]] == [("flash_backward", 0.2)] * 2
    assert on_the_line(calls[-2:]) == ["flash_backward"] * 2


def leaks(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, *more, **options):
    whole = cum_seq_q[[0, -1]]
    return plain_kernels.flash_forward(query, key, value, whole, whole, len(query), len(query), *more, **options)


def forgets_the_window(*args, window_size_left, **options):
    return plain_kernels.flash_backward(*args, **options)


def loses_a_gradient(*args, **options):
    query, key, value = plain_kernels.flash_backward(*args, **options)
    return query, 0 * key, value


def draws_another_mask(*args, **options):
    return plain_kernels.flash_backward(*args[:12], torch.tensor([7, 0]), *args[13:], **options)


def with_dropout(name, place, change):
    def kernel(*args, **options):
        return getattr(plain_kernels, name)(*args[:place], change(args[place]), *args[place + 1 :], **options)

    return kernel


FAULTS = {
    "leaks": {"flash_forward": leaks},
    "forgets the window": {"flash_backward": forgets_the_window},
    "loses a gradient": {"flash_backward": loses_a_gradient},
    "draws another mask": {"flash_backward": draws_another_mask},
    "drops nothing": {
        name: with_dropout(name, place, lambda _: 0.0) for name, place in (("flash_forward", 7), ("flash_backward", 10))
    },
}


@pytest.mark.parametrize("has_dropout", [False, True])
@pytest.mark.parametrize("sides", [(-1, -1), (-1, 0), (3, 0), (3, 3)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_kernel_is_called_so_that_it_gives_plain_attention(use_kernels, dtype, sides, has_dropout):
    use_kernels()
    check_kernel("cpu", dtype, (4, 2, 12, 8), sides, has_dropout, has_more_keys=True)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_test_of_the_real_kernels_would_find_a_wrong_one(use_kernels, fault):
    use_kernels(**FAULTS[fault])
    with pytest.raises(AssertionError, match="differs"):
        check_kernel("cpu", torch.bfloat16, (4, 2, 8, 8), (3, 0), has_dropout=True, has_more_keys=False)


@pytest.mark.parametrize(
    ("capability", "dtype", "size", "has_dropout", "kernel"),
    [
        ((7, 5), torch.float16, 64, False, "efficient"),
        ((7, 5), torch.float16, 64, True, None),
        ((7, 5), torch.bfloat16, 64, False, None),
        ((8, 9), torch.bfloat16, 192, True, "flash"),
        ((8, 9), torch.bfloat16, 224, False, "efficient"),
        ((8, 9), torch.bfloat16, 256, False, "flash"),
        ((12, 0), torch.bfloat16, 256, True, None),
        ((9, 0), torch.bfloat16, 224, True, "flash"),
        ((9, 0), torch.bfloat16, 512, False, "efficient"),
    ],
    ids=str,
)
def test_a_device_gets_a_kernel_that_is_built_for_it(
    use_kernels, monkeypatch, capability, dtype, size, has_dropout, kernel
):
    use_kernels()
    monkeypatch.setattr(varlen, "_capability", lambda device: capability)
    places, offsets = torch.arange(3), torch.tensor([0, 3], dtype=torch.int32)
    layout = Layout(places, places[None], offsets, offsets, 3, 3, None, None)
    found = varlen.kernel_for([torch.zeros(1, 2, 3, size, dtype=dtype)] * 3, layout, Window(UNLIMITED, 0), has_dropout)
    assert (found and ("flash" if found.is_flash else "efficient")) == kernel


def test_a_kernel_that_cannot_run_is_not_used(use_kernels):
    def missing(*_, **__):
        raise RuntimeError("no kernel image is available")

    calls, stock = use_kernels(flash_forward=missing), small("llama")
    ours = fb.unpad(copy.deepcopy(stock), method="flat", force=True)
    assert rounds_no_worse_than_stock(stock, ours, batch_of(stock, lengths=LENGTHS))
    assert on_the_line(calls) == []


@needs_version_5
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", [*FAMILIES, "gemma2"])
def test_a_model_that_uses_flash_attention_keeps_it(use_flash, family, side):
    calls, plain = use_flash(), small(family)
    stock, batch = with_flash(plain).bfloat16(), batch_of(plain, side, LENGTHS)
    ours, exact = fb.unpad(copy.deepcopy(stock), method="flat", force=True), gradient(plain, batch)
    stock_error = relative(gradient(stock, batch), exact)
    calls.clear()
    assert relative(gradient(ours, batch), exact) < 1.5 * stock_error < 0.1
    # BERT's pooler reads the first column, which on the left is a pad that no kernel can keep.
    assert calls[-2:] == [sum(LENGTHS)] * 2 or (family, side) == ("bert", "left")
    assert tokens_of(ours, batch) <= sum(LENGTHS) + len(LENGTHS)


@needs_version_5
def test_flash_attention_that_loses_the_rows_bounds_is_not_used(use_flash, monkeypatch):
    """As GPT-2's did in transformers 4."""
    calls, plain, flash = use_flash(), small("llama"), flash_attention._flash_attention_forward

    def forgetful(*args, cu_seq_lens_q=None, cu_seq_lens_k=None, position_ids=None, **options):
        return flash(*args, **options)

    monkeypatch.setattr(flash_attention, "_flash_attention_forward", forgetful)
    stock, batch = with_flash(plain).bfloat16(), batch_of(plain, lengths=LENGTHS)
    ours, exact = fb.unpad(copy.deepcopy(stock), method="flat", force=True), gradient(plain, batch)
    stock_error = relative(gradient(stock, batch), exact)
    gradient(ours, batch)
    calls.clear()
    with expecting(ours):
        assert relative(gradient(ours, batch), exact) < 1.5 * stock_error < 0.1
    assert sum(LENGTHS) not in calls


@pytest.mark.parametrize("leaks", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_packs_under_flash_attention_are_checked_once_the_model_is_prepared(use_flash, tmp_path, family, leaks):
    def ignoring_bounds(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False, **options):
        return plain_kernels.flash_attn_func(q[None], k[None], v[None], causal=causal)[0]

    calls = use_flash(ignoring_bounds if leaks else plain_kernels.flash_attn_varlen_func)
    model = with_flash(tiny("ForCausalLM", family, initializer_range=0.1).bfloat16())
    trainer = trainer_of(tmp_path, model, task_rows("packed"), fb.PackingCollator(), max_steps=1)
    too_old = family == "gpt2" and not VERSION_5
    with pytest.raises(ValueError, match="5.3 there" if too_old else "leaks") if leaks or too_old else nullcontext():
        fb.attach(trainer)
        assert not calls
        trainer.train()
    assert trainer.state.global_step == (not leaks and not too_old)


def test_documents_that_flash_attention_parts_by_their_positions_stay_apart_in_a_step(use_flash, tmp_path):
    use_flash()
    ids = torch.randint(5, 50, (4, 12), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [{"input_ids": x, "labels": x, "attention_mask": [1] * 12, "position_ids": [*range(6)] * 2} for x in ids]
    model, updates = with_flash(tiny("ForCausalLM", "llama", initializer_range=0.2).bfloat16()), []
    for attaches in (False, True):
        steps = {"max_steps": 1, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
        trainer = trainer_of(tmp_path, copy.deepcopy(model), rows, transformers.default_data_collator, **steps)
        if attaches:
            fb.attach(trainer, pass_tokens=100)
        trainer.train()
        updates.append(weights_of(trainer.model) - weights_of(model))
    assert updates[0].any() and torch.equal(*updates)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kernel", [False, True])
def test_attention_follows_a_layout_in_which_rows_share_tokens(use_kernels, kernel, dtype):
    """Two rows of 5 and 4 tokens, of which the first 3 are the same."""
    calls, places = use_kernels(), torch.tensor([[0, 1, 2, 3, 4], [0, 1, 2, 5, 5]])
    real, offsets = torch.arange(5) < torch.tensor([[5], [4]]), partial(torch.tensor, dtype=torch.int32)
    layout = Layout(
        torch.tensor([0, 1, 2, 3, 4, 8]), places, offsets([0, 5, 6]), offsets([0, 5, 9]), 5, 5, places[real], None
    )
    mask = LineMask(layout, Window(UNLIMITED, 0), real, "sdpa", kernel, (), {}, {})
    parts = torch.randn(3, 1, 2, 6, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    found = attend(View(small("llama").layers[0].self_attn), *parts, mask)[0]
    by_row = (part[0][:, places].transpose(0, 1).float() for part in parts)
    expected = torch.nn.functional.scaled_dot_product_attention(*by_row, is_causal=True).transpose(1, 2)
    assert relative(layout.scatter(found[0])[real], expected[real]) < 0.01
    assert len(on_the_line(calls, 6)) == kernel
