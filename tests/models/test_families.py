"""Loss and gradient against the stock model's, family by family."""

from contextlib import nullcontext

import pytest
import torch
from families import (
    FLAT,
    LONG,
    OTHERS,
    VERSION_5,
    backbone,
    batch_of,
    error_of,
    expecting,
    loss_on_real_tokens,
    pair,
    passes_of,
    small,
    tokens_of,
)

import fastbatch as fb

pytestmark = [pytest.mark.filterwarnings("error:fastbatch"), pytest.mark.usefixtures("no_accelerator")]


@pytest.mark.parametrize("family", FLAT + OTHERS)
def test_the_gradient_is_the_stock_one_with_less_work(family):
    (stock, ours), runs_flat = pair(backbone(family)), VERSION_5 and family in FLAT
    for side in ("left", "right"):
        batch = batch_of(stock, side, LONG)
        # In groups, some need their padding on the left.
        assert error_of(stock, ours, batch, loss_on_real_tokens, side == "right" or runs_flat or None) < 1e-5
    computed, real = tokens_of(ours, batch), int(batch["attention_mask"].sum())
    assert computed == real if runs_flat else real <= computed < 0.6 * batch["input_ids"].numel()


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "gpt2", "opt", "gemma3_text", "mixtral"])
def test_groups_serve_what_could_run_flat(family):
    stock, ours = pair(backbone(family), method="groups")
    for side in ("left", "right"):
        batch = batch_of(stock, side, LONG)
        assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5
    assert len(passes_of(ours, lambda: ours(**batch))) > 1


@pytest.mark.parametrize("family", ["convbert", "fnet"])
def test_a_model_that_reads_its_padding_is_left_alone(family):
    with pytest.warns(UserWarning, match="keeps its padding, because .* depend on the padding"):
        stock, ours = pair(small(family))
    ids = batch_of(stock)["input_ids"]
    batch = {"input_ids": ids} if family == "fnet" else batch_of(stock)
    assert torch.equal(ours(**batch)[0], stock(**batch)[0])
    for method in ("flat", "groups"):
        with pytest.raises(ValueError, match=f'method="{method}" cannot serve'):
            fb.unpad(ours, method=method)


@pytest.mark.parametrize("family", ["mpnet", "deberta-v2", "mobilebert", "bloom", "t5"])
def test_flat_by_name_is_refused_where_it_would_be_wrong(family):
    model = backbone(family)
    with pytest.raises(ValueError, match=r'method="flat" cannot serve .* Use method="auto"'):
        fb.unpad(model, method="flat")
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "gpt2", "mistral"])
@pytest.mark.parametrize("method", ["auto", "groups"])
def test_masks_of_any_form(family, attention, method):
    """Padding on both sides, holes, a batch wider than its longest row, and one row alone."""
    stock, ours = pair(small(family, attention=attention), method=method)
    batch = batch_of(stock, lengths=LONG, width=160)
    batch = {name: torch.stack([row.roll(2 * i) for i, row in enumerate(rows)]) for name, rows in batch.items()}
    batch["attention_mask"][0, 20:24] = batch["attention_mask"][2, 9] = 0
    for own in (batch, {name: rows[2:3] for name, rows in batch.items()}):
        assert error_of(stock, ours, own, loss_on_real_tokens) < 1e-5
        assert tokens_of(ours, own) < 0.7 * own["input_ids"].numel()


@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.parametrize("method", ["auto", "groups"])
def test_other_inputs_follow_their_tokens(family, method):
    stock, ours = pair(small(family), method=method)
    batch, generator = batch_of(stock, "left", LONG), torch.Generator().manual_seed(0)
    shape = batch["input_ids"].shape
    batch["position_ids"] = torch.randint(100, shape, generator=generator)
    if family == "bert":
        batch["token_type_ids"] = torch.randint(2, shape, generator=generator)
    assert error_of(stock, ours, batch | {"attention_mask": batch["attention_mask"].bool()}, loss_on_real_tokens) < 1e-5

    def from_embeddings(model, batch):
        embeddings = model.get_input_embeddings()(batch["input_ids"])
        return loss_on_real_tokens(model, batch | {"input_ids": None, "inputs_embeds": embeddings})

    assert error_of(stock, ours, batch | {"position_ids": batch["position_ids"][:1]}, from_embeddings) < 1e-5


def test_rows_that_hold_the_pad_id():
    """RoBERTa counts positions by it."""
    stock, ours = pair(small("roberta"))
    batch = batch_of(stock, lengths=LONG)
    batch["input_ids"][:3, 2:7] = stock.config.pad_token_id
    assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5


def test_rows_that_hold_a_mask_token():
    """ESM scales a row by its share of masks. In transformers 4 that is a share of the padded width."""
    with nullcontext() if VERSION_5 else pytest.warns(UserWarning, match="EsmModel keeps its padding"):
        stock, ours = pair(small("esm", token_dropout=True))
    batch = batch_of(stock, lengths=LONG)
    batch["input_ids"][:3, 2:7] = stock.config.mask_token_id
    assert error_of(stock, ours, batch, loss_on_real_tokens, unpadded=VERSION_5) < 1e-5


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_soft_caps_and_sinks(family):
    changes = {"attn_logit_softcapping": 0.3} if family == "gemma2" else {}
    stock, ours = pair(small(family, attention="eager", **changes))
    batch = batch_of(stock, lengths=LONG)
    assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5
    assert tokens_of(ours, batch) < 0.6 * batch["input_ids"].numel()


def test_a_batch_with_little_padding_or_an_empty_row_is_left_alone():
    stock, ours = pair(small("bert"))
    for lengths in ((40, 40, 39), (9, 9), (30, 0, 4)):
        batch = batch_of(stock, lengths=lengths)
        assert torch.equal(ours(**batch)[0], stock(**batch)[0])


def test_dropout_is_applied():
    ours = fb.unpad(small("bert", attention_probs_dropout_prob=0.5), force=True)
    batch = batch_of(ours, lengths=LONG)
    for training in (True, False):
        assert tokens_of(ours.train(training), batch) < 0.6 * batch["input_ids"].numel()
        assert (loss_on_real_tokens(ours, batch) != loss_on_real_tokens(ours, batch)) == training


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_no_tensor_grows_with_the_square_of_the_line(attention):
    ours = fb.unpad(small("mistral", attention=attention), force=True)
    batch = batch_of(ours, lengths=[200, *[20, 30] * 60])
    loss_on_real_tokens(ours, batch).backward()
    with expecting(ours), torch.profiler.profile(profile_memory=True) as profile:
        loss_on_real_tokens(ours, batch).backward()
    line = int(batch["attention_mask"].sum())
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < line**2 / 2
