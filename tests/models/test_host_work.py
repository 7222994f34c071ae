"""On a GPU the host often decides a step's time. These count its work on the paths that a GPU takes."""

import copy
import inspect
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import plain_kernels
import pytest
import torch
import transformers
from families import (
    FLAT,
    LONG,
    VERSION_5,
    backbone,
    batch_of,
    error_of,
    expecting,
    loss_on_real_tokens,
    pair,
    passes_of,
    small,
)
from host_work import Operators, Waits, attention_shapes

import fastbatch as fb
from fastbatch._core.layout import KEEP_NONE
from fastbatch.models.attention import cudnn
from fastbatch.models.layout import prices
from fastbatch.models.layout.line import Margin
from fastbatch.models.running.flat import Flat
from fastbatch.models.running.groups import Grouped
from fastbatch.models.running.method import Setting

pytestmark = pytest.mark.filterwarnings("error:fastbatch")
needs_version_5 = pytest.mark.skipif(not VERSION_5, reason="encoders run flat only under transformers 5")
DROPOUTS = {
    "bert": "attention_probs_dropout_prob",
    "roberta": "attention_probs_dropout_prob",
    "gpt2": "attn_pdrop",
    "llama": "attention_dropout",
}
# Its tensors hold nothing, and it is no CPU.
ELSEWHERE = torch.device("meta")


def training_pass(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**batch).loss
    loss.backward()


def labelled(model, lengths=LONG):
    batch = batch_of(model, lengths=lengths)
    of_tokens = batch["input_ids"].where(batch["attention_mask"].bool(), -100)
    return batch | {"labels": of_tokens if model.can_generate() else batch["input_ids"][:, 0] % 2}


@needs_version_5
@pytest.mark.parametrize("family", DROPOUTS)
def test_a_training_pass_has_no_more_operators_or_waits_than_the_stock_one(family):
    """The stock model has no attention dropout here, with which a CPU would not fuse its attention as a GPU does."""
    head = "ForCausalLM" if family in ("gpt2", "llama") else "ForSequenceClassification"
    stock, ours = (small(family, head, num_hidden_layers=12, **{DROPOUTS[family]: rate}) for rate in (0.0, 0.1))
    batch, work = labelled(stock), []
    with plain_kernels.registered():
        for model in (stock, fb.unpad(ours, keep_logits=False)):
            training_pass(model, batch)
            with Operators() as operators, Waits() as waits:
                training_pass(model, batch)
            work.append((operators.names, waits.count))
    (stock_operators, stock_waits), (our_operators, our_waits) = work
    assert [name for name in our_operators if "attention" in name] == [
        f"_flash_attention_{way}.default" for way in ("forward", "backward") for _ in range(12)
    ]
    assert len(our_operators) <= len(stock_operators)
    assert our_waits == 1 <= stock_waits


@needs_version_5
@pytest.mark.parametrize("family", FLAT)
def test_no_flat_family_waits_more_often_than_its_stock_model(family):
    counts = []
    for model in pair(backbone(family)):
        batch = batch_of(model, lengths=LONG)
        for _ in range(2):  # The first has the check.
            with Waits() as waits, expecting(model, unpadded=bool(counts)):
                hidden = model(**batch)[0]
            (hidden * batch["attention_mask"][..., None]).sum().backward()
        counts.append(waits.count)
    assert counts[1] <= max(counts[0], 1)


@pytest.mark.parametrize(("family", "head"), [("llama", "ForCausalLM"), ("deberta-v2", "ForSequenceClassification")])
def test_a_pass_walks_no_modules_and_looks_up_no_signature(family, head):
    def lookups(model):
        batch = labelled(model)
        training_pass(model, batch)
        with (
            expecting(model, unpadded=model is ours),
            mock.patch.object(inspect, "signature", wraps=inspect.signature) as signature,
            mock.patch.object(torch.nn.Module, "named_modules", autospec=True, side_effect=walk) as walks,
        ):
            training_pass(model, batch)
        return signature.call_count, walks.call_count

    walk, (stock, ours) = torch.nn.Module.named_modules, pair(small(family, head), keep_logits=False)
    assert all(np.less_equal(lookups(ours), lookups(stock)))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", *(["bert", "modernbert"] if VERSION_5 else [])])
@pytest.mark.parametrize("route", ["groups", "padded rows"])
def test_each_way_to_attend_without_a_kernel_is_right(monkeypatch, route, family, side):
    lay_out = Flat.lay_out
    if route == "padded rows":
        monkeypatch.setattr(Flat, "lay_out", lambda *given: lay_out(*given)._replace(groups=None))
    stock, ours = pair(small(family), method="flat")
    batch = batch_of(stock, side, (250, 9, 70, 9, 3, 31))
    assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5
    if family == "llama":
        shapes = {(rows, width) for (rows, _, width, _), _ in attention_shapes(lambda: ours(**batch))}
        assert shapes == {(6, 250)} if route == "padded rows" else (1, 250) in shapes and 1 < len(shapes) < 5


def test_in_evaluation_one_rows_nan_reaches_no_other_row_of_a_short_line():
    ours, mask = fb.unpad(small("llama").eval(), force=True), torch.arange(12) < torch.tensor([[12], [3], [4]])
    embeddings = torch.randn(3, 12, 32)
    ours(inputs_embeds=embeddings, attention_mask=mask)  # The check draws its rows from these.
    embeddings[0] = torch.nan
    with torch.no_grad(), expecting(ours):
        output = ours(inputs_embeds=embeddings, attention_mask=mask)[0] * mask[..., None]
    assert output[1:].isfinite().all()


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("family", ["falcon", "bert"])
def test_groups_keep_away_from_cudnn(monkeypatch, no_accelerator, family, checkpoints):
    monkeypatch.setattr(cudnn, "DEVICES", ("cpu",))
    stock, ours = pair(backbone(family), method="groups")
    batch, seen = batch_of(stock, lengths=LONG), []
    if checkpoints:
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5
    real = torch.nn.functional.scaled_dot_product_attention

    def noting(*args, **kwargs):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return real(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda model: loss_on_real_tokens(model, batch).backward(), [ours] * 3))
    assert len(seen) >= 12 * (1 + checkpoints) and not any(seen)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.fixture
def on_an_h100(monkeypatch):
    """The prices of BERT-base in bfloat16."""
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: mock.Mock(multi_processor_count=132))
    with ELSEWHERE:
        return prices.prices_of(transformers.BertModel(transformers.BertConfig()).bfloat16(), torch.device("cuda"))


def skewed(rows, width):
    return np.arange(width) < np.where(np.arange(rows) % 16, width // 4, width)[:, None]


def test_a_pass_is_priced_at_about_what_an_h100_measured(on_an_h100):
    assert (on_an_h100.host + on_an_h100.weights) / on_an_h100.token == pytest.approx(15_454, rel=0.2)


@pytest.mark.parametrize(("rows", "width", "groups"), [(32, 128, 1), (160, 128, 1), (256, 512, 2)])
def test_auto_cuts_a_batch_only_where_the_device_and_not_the_host_decides(on_an_h100, rows, width, groups):
    method = Grouped(None, Margin(KEEP_NONE), False, on_an_h100, False)
    assert len(method.lay_out(skewed(rows, width), Setting(ELSEWHERE, True, True)).groups.shapes) == groups


@pytest.mark.parametrize(
    ("rows", "has_kernel", "window", "is_unpadded"),
    [
        (32, True, None, True),
        (32, True, 128, True),
        (32, True, 64, False),
        (32, False, None, False),
        (512, False, None, True),
    ],
)
def test_auto_gathers_for_attention_only_where_that_pays(on_an_h100, rows, has_kernel, window, is_unpadded):
    method = Flat(None, Margin(KEEP_NONE), False, on_an_h100, True, has_kernel, window)
    layout = method.lay_out(skewed(rows, 128), Setting(ELSEWHERE, True, True))
    assert (layout is not None) == is_unpadded
    assert layout is None or layout.groups is None  # So SDPA gets the stock shape.


def test_on_a_cpu_a_narrow_model_is_not_cut_where_a_wide_one_is():
    def passes(**sizes):
        model = fb.unpad(copy.deepcopy(small("deberta-v2", "ForSequenceClassification", **sizes)))
        batch = labelled(model, (60, 9, 4, 12, 3, 7))
        return len(passes_of(model, lambda: model(**batch)))

    assert passes(num_hidden_layers=12) == 1 < passes(hidden_size=512, pooler_hidden_size=512, intermediate_size=2048)
