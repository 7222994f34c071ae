"""The variable-length kernels: the real one on CUDA, and on a CPU plain functions with the same contracts."""

import copy
import inspect
import warnings
from contextlib import nullcontext
from functools import partial

import plain_kernels
import pytest
import torch
import transformers
from families import VERSION_5, batch_of, gradient, relative, rounds_no_worse_than_stock, small, tokens_of
from torch.nn.attention import varlen as torch_varlen
from trainer_runs import task_rows, tiny, trainer_of
from transformers import modeling_flash_attention_utils as flash_utils

import fastbatch as fb
from fastbatch.models import varlen
from fastbatch.models.attention import LineMask, attend
from fastbatch.models.layout import Layout
from fastbatch.models.patch import View
from fastbatch.models.window import UNLIMITED, Window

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
def use_varlen(monkeypatch):
    """Puts a function in the kernel's place, and returns a list that gets the tokens of each call."""

    def use(kernel=plain_kernels.varlen_attn):
        monkeypatch.setattr(torch_varlen, "varlen_attn", counting(kernel, calls := []))
        return calls

    monkeypatch.setattr(varlen, "DEVICES", ("cpu",))
    monkeypatch.setattr(varlen, "TAKES_ENABLE_GQA", True)
    varlen.passes_trial.cache_clear()
    yield use
    varlen.passes_trial.cache_clear()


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


def test_the_stand_in_takes_the_real_kernels_arguments():
    ours, theirs = (inspect.signature(module.varlen_attn).parameters for module in (plain_kernels, torch_varlen))
    assert ours.keys() - theirs.keys() == (set() if varlen.TAKES_ENABLE_GQA else {"enable_gqa"})
    assert all(theirs[name].kind == ours[name].kind for name in ours.keys() & theirs.keys())
    assert list(ours)[:7] == list(theirs)[:7]
    assert theirs["window_size"].default == (-1, -1)


@pytest.mark.parametrize("family", FAMILIES)
def test_varlen_gets_the_real_tokens_alone(use_varlen, family):
    calls, stock = use_varlen(), small(family)
    ours, batch = fb.unpad(copy.deepcopy(stock), method="flat"), batch_of(stock, lengths=LENGTHS)
    assert rounds_no_worse_than_stock(stock, ours, batch)
    assert calls[-2:] == [sum(LENGTHS)] * 2


def test_varlen_without_enable_gqa_is_used(use_varlen, monkeypatch):
    def older(*args, scale, window_size):
        return plain_kernels.varlen_attn(*args, scale=scale, window_size=window_size, enable_gqa=True)

    calls, stock = use_varlen(older), small("llama")
    monkeypatch.setattr(varlen, "TAKES_ENABLE_GQA", False)
    ours, batch = fb.unpad(copy.deepcopy(stock), method="flat"), batch_of(stock, lengths=LENGTHS)
    assert rounds_no_worse_than_stock(stock, ours, batch)
    assert calls[-2:] == [sum(LENGTHS)] * 2


@pytest.mark.parametrize(
    ("family", "changes", "dtype"),
    [("llama", {}, None), ("llama", {"attention_dropout": 0.1}, torch.bfloat16), ("gemma2", {}, torch.bfloat16)],
    ids=["float32", "dropout", "soft cap"],
)
def test_varlen_is_not_given_what_it_cannot_do(use_varlen, family, changes, dtype):
    calls, ours = use_varlen(), fb.unpad(small(family, **changes), method="flat")
    gradient(ours, batch_of(ours, lengths=LENGTHS), dtype)
    assert sum(LENGTHS) not in calls


def leaks(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, **options):
    whole = cu_seq_q[[0, -1]]
    return plain_kernels.varlen_attn(query, key, value, whole, whole, len(query), len(query), **options)


def ignores_the_window(*args, window_size, **options):
    return plain_kernels.varlen_attn(*args, window_size=(-1, window_size[1]), **options)


def loses_a_gradient(query, key, value, *args, **options):
    return plain_kernels.varlen_attn(query, key.detach() + 0 * key, value, *args, **options)


def is_not_built(*_, **__):
    raise RuntimeError("no kernel for this device")


@pytest.mark.parametrize("kernel", [leaks, ignores_the_window, loses_a_gradient, is_not_built])
def test_a_kernel_that_fails_its_trial_is_not_used(use_varlen, kernel):
    calls, stock = use_varlen(kernel), small("mistral", sliding_window=50)
    ours, batch = fb.unpad(copy.deepcopy(stock), method="flat"), batch_of(stock, lengths=LENGTHS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert rounds_no_worse_than_stock(stock, ours, batch)
    assert any("varlen_attn gives wrong results" in str(w.message) for w in caught) == (kernel is not is_not_built)
    assert len(calls) == 1


@needs_version_5
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", [*FAMILIES, "gemma2"])
def test_a_model_that_uses_flash_attention_keeps_it(use_flash, family, side):
    calls, plain = use_flash(), small(family)
    stock, batch = with_flash(plain).bfloat16(), batch_of(plain, side, LENGTHS)
    ours, exact = fb.unpad(copy.deepcopy(stock), method="flat"), gradient(plain, batch)
    stock_error = relative(gradient(stock, batch), exact)
    calls.clear()
    assert relative(gradient(ours, batch), exact) < 1.5 * stock_error < 0.1
    # BERT's pooler reads the first column, which on the left is a pad that no kernel can keep.
    assert calls[-2:] == [sum(LENGTHS)] * 2 or (family, side) == ("bert", "left")
    assert tokens_of(ours, batch) <= sum(LENGTHS) + len(LENGTHS)


@needs_version_5
def test_flash_attention_that_loses_the_rows_bounds_is_not_used(use_flash, monkeypatch):
    """As GPT-2's did in transformers 4."""
    calls, plain, flash = use_flash(), small("llama"), transformers.AttentionInterface()["flash_attention_2"]

    def forgetful(*args, cu_seq_lens_q=None, cu_seq_lens_k=None, position_ids=None, **options):
        return flash(*args, **options)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flash_attention_2", forgetful)
    stock, batch = with_flash(plain).bfloat16(), batch_of(plain, lengths=LENGTHS)
    ours, exact = fb.unpad(copy.deepcopy(stock), method="flat"), gradient(plain, batch)
    stock_error = relative(gradient(stock, batch), exact)
    gradient(ours, batch)
    calls.clear()
    assert relative(gradient(ours, batch), exact) < 1.5 * stock_error < 0.1
    assert sum(LENGTHS) not in calls


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", FAMILIES)
def test_on_cuda(family, dtype):
    stock = small(family).cuda()
    batch = {name: value.cuda() for name, value in batch_of(stock, lengths=LENGTHS).items()}
    ours = fb.unpad(copy.deepcopy(stock), method="flat")
    assert relative(gradient(ours, batch), gradient(stock, batch)) < 1e-4
    assert rounds_no_worse_than_stock(stock, ours, batch, dtype)


@needs_version_5
def test_varlen_under_compile_gets_the_real_tokens_alone(use_varlen):
    calls = []
    use_varlen(torch.compiler.disable(counting(plain_kernels.varlen_attn, calls)))
    stock = small("mistral")
    torch.compiler.reset()
    ours = torch.compile(fb.unpad(copy.deepcopy(stock)), backend="eager")
    for lengths in (LENGTHS, (50, 3, 8)):
        assert rounds_no_worse_than_stock(stock, ours, batch_of(stock, lengths=lengths))
        assert calls[-1] == sum(lengths)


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


@pytest.mark.parametrize("kernel", [False, True])
def test_attention_follows_a_layout_in_which_rows_share_tokens(use_varlen, kernel):
    """Two rows of 5 and 4 tokens, of which the first 3 are the same."""
    calls, places = use_varlen(), torch.tensor([[0, 1, 2, 3, 4], [0, 1, 2, 5, 5]])
    real, offsets = torch.arange(5) < torch.tensor([[5], [4]]), partial(torch.tensor, dtype=torch.int32)
    layout = Layout(
        torch.tensor([0, 1, 2, 3, 4, 8]), places, offsets([0, 5, 6]), offsets([0, 5, 9]), 5, 5, places[real], None
    )
    mask = LineMask(layout, Window(UNLIMITED, 0), real, False, kernel, (), {})
    parts = torch.randn(3, 1, 2, 6, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    found = attend(View(small("llama").layers[0].self_attn), *parts, mask)[0]
    by_row = (part[0][:, places].transpose(0, 1).float() for part in parts)
    expected = torch.nn.functional.scaled_dot_product_attention(*by_row, is_causal=True).transpose(1, 2)
    assert relative(layout.scatter(found[0])[real], expected[real]) < 0.01
    assert (6 in calls) == kernel
