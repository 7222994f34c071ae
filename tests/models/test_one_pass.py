"""Models that mix tokens outside attention, or that bring their own masks, still make one pass a batch."""

import pickle

import pytest
import torch
import transformers
from families import (
    HYBRIDS,
    LONG,
    VERSION_5,
    batch_of,
    error_of,
    loss_on_real_tokens,
    pair,
    passes_of,
    small,
    with_labels,
)

if not VERSION_5:
    pytest.skip("under transformers 4 these run in groups", allow_module_level=True)
pytestmark = [pytest.mark.filterwarnings("error:fastbatch"), pytest.mark.usefixtures("no_accelerator")]


def last_norm(model):
    return [part for part in model.children() if "Norm" in type(part).__name__][-1]


def is_one_line(model, batch, backbone):
    return passes_of(model, lambda: model(**batch), last_norm(backbone)) == [(1, batch["attention_mask"].sum())]


@pytest.mark.parametrize("in_groups", [True, False])
@pytest.mark.parametrize("family", HYBRIDS)
def test_mixers_get_whole_rows(monkeypatch, family, in_groups):
    """Biases let padding on the left into a mixer's state, which the stock model has too."""
    if not in_groups:
        monkeypatch.setattr("fastbatch.models.attention.mixers.has_shards", lambda _: True)
    monkeypatch.setattr("fastbatch.models.attention.mixers.Costs", lambda *_: (1, 1, 0))
    stock, ours = pair(small(family, **{"conv_bias": True} if family == "lfm2" else {}), method="flat")
    for model in (stock, ours):
        for name, weight in model.named_parameters():
            weight.data += 0.3 * (name.endswith("bias") and "dt_" not in name)
    right, left = (batch_of(stock, side, (70, 9, 33, 12, 3)) for side in ("right", "left"))
    both = {name: torch.stack([row.roll(3 * i) for i, row in enumerate(rows)]) for name, rows in right.items()}
    holed = right | {"attention_mask": right["attention_mask"].index_fill(1, torch.tensor(1), 0)}
    for batch in (holed, left, both, right):
        assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5
    assert is_one_line(ours, right, ours)


def test_a_pickled_hybrid_stays_unpadded():
    stock, ours = pair(small("lfm2"))
    ours, batch = pickle.loads(pickle.dumps(ours)), batch_of(stock, lengths=LONG)
    assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5
    assert is_one_line(ours, batch, ours)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_gemma_3_with_images_whose_tokens_see_each_other(side, attention):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 16, "patch_size": 4}
    text = small("gemma3_text").config.to_dict()
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=1
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=attention).train()
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    stock, ours = pair(model)
    batch = batch_of(stock.model.language_model, side, (150, 9, 70, 12))
    counted = batch["attention_mask"].cumsum(1) * batch["attention_mask"]
    is_image = (counted > 2) & (counted < 7)
    batch = with_labels(batch | {"input_ids": batch["input_ids"].masked_fill(is_image, 1)})
    batch["labels"][is_image | (counted == 1)] = -100
    batch |= {"token_type_ids": is_image.long(), "pixel_values": torch.randn(4, 3, 16, 16)}
    assert error_of(stock, ours, batch) < 1e-5
    assert is_one_line(ours, batch, ours.model.language_model)


def test_ready_masks_are_checked_also_in_a_batch_that_needs_none():
    """Or a rank whose batch has no padding would leave the others waiting in their check."""
    stock, ours = pair(small("gemma3_text"))
    batch = batch_of(stock, lengths=(5, 5)) | {"attention_mask": dict.fromkeys(stock.config.layer_types)}
    assert passes_of(ours, lambda: ours(**batch), of_checks=True)
    assert torch.equal(ours(**batch)[0], stock(**batch)[0])
    assert ours.fastbatch_patch.support.method.has_ready_masks
