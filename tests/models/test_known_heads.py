"""The table of stock heads: its names exist, and a head of each kind of code does what the table says."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from families import VERSION_5, batch_of, error_of, expecting, pair, relative, small
from multimodal import TEXT

from fastbatch.models.known import heads

CLASSIFIER, CHOICE, CAUSAL = "ForSequenceClassification", "ForMultipleChoice", "ForCausalLM"
MASKED, CONDITIONAL = "ForMaskedLM", "ForConditionalGeneration"
EOS = 2
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
CHANGES = {
    "bamba": {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8, "attn_layer_indices": [1]},
    "codegen": {"rotary_dim": 4},
    "gptj": {"rotary_dim": 4},
    "minicpm3": LATENT | {"num_key_value_heads": 4},
    "phimoe": {"router_jitter_noise": 0.0},
    "rembert": {"input_embedding_size": 16, "output_embedding_size": 16},
}


def cases(quick, slow):
    return [*quick.split(), *(pytest.param(family, marks=pytest.mark.slow) for family in slow.split())]


def head_of(model_type, head, **changes):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("This version of transformers lacks the family.")
    return small(model_type, head, **CHANGES.get(model_type, {}) | changes)


def family_of(model):
    return re.split("For[A-Z]|LMHeadModel", type(model).__name__)[0]


def classified(model):
    """A batch with a label for each row. Rows end with the token that BART and T5 read."""
    batch = batch_of(model)
    batch["input_ids"][torch.arange(6), batch["attention_mask"].sum(1) - 1] = EOS
    return batch | {"labels": torch.tensor([0, 1, 1, 0, 1, 0])}


def choices(model):
    return {name: x.view(3, 2, -1) for name, x in batch_of(model).items()} | {"labels": torch.tensor([0, 1, 1])}


def partly_labelled(model):
    batch = batch_of(model)
    has_label = batch["attention_mask"].bool() & (torch.arange(21) % 3 != 2)
    return batch | {"labels": batch_of(model, seed=1)["input_ids"].where(has_label, -100)}


def assert_skips_logits(model, unpadded=True):
    stock, ours = pair(model, method="groups" if unpadded else "auto", keep_logits=False)
    batch = partly_labelled(model)
    assert error_of(stock, ours, batch, unpadded=unpadded) < 1e-4
    assert ours(**batch).logits is None


def test_each_name_is_a_class_of_transformers():
    """Version 5 has every listed class but one, so version 4 need only have that."""
    only_in_4 = {"LED": CLASSIFIER}
    if not VERSION_5:
        assert all(hasattr(transformers, family + suffix) for family, suffix in only_in_4.items())
        return
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    defined = {name for file in files for name in re.findall(r"^class (\w+)", file.read_text("utf-8"), re.MULTILINE)}
    tables = [(CLASSIFIER, heads.FIRST_TOKEN | heads.LAST_TOKEN), ("", heads.READS_ALL_PLACES)]
    tables += [*heads.SKIPS_LOGITS.items(), *heads.SKIPS_LOGITS_FROM_5.items()]
    listed = {family + suffix for suffix, families in tables for family in families}
    assert listed - defined == {family + suffix for family, suffix in only_in_4.items()}


def test_no_head_has_two_entries_that_disagree():
    assert heads.FIRST_TOKEN.isdisjoint(heads.LAST_TOKEN)
    always, from_5 = (
        {family + suffix for suffix, families in table.items() for family in families}
        for table in (heads.SKIPS_LOGITS, heads.SKIPS_LOGITS_FROM_5)
    )
    assert always.isdisjoint(from_5)
    assert heads.READS_ALL_PLACES.isdisjoint(always | from_5)


@pytest.mark.parametrize(
    "model_type",
    cases(
        "bart ernie mpt", "t5 mbart deberta eurobert roformer megatron-bert ctrl gptj gpt_bigcode modernbert-decoder"
    ),
)
def test_a_listed_classifier_has_the_stock_gradient(model_type):
    stock, ours = pair(head_of(model_type, CLASSIFIER), method="groups")
    assert family_of(stock) in heads.FIRST_TOKEN | heads.LAST_TOKEN
    assert error_of(stock, ours, classified(stock)) < 1e-4


@pytest.mark.parametrize("model_type", cases("roberta", "albert distilbert deberta-v2 modernbert mpnet"))
def test_listed_multiple_choice_has_the_stock_gradient(model_type):
    stock, ours = pair(head_of(model_type, CHOICE), method="groups")
    assert family_of(stock) in heads.FIRST_TOKEN
    assert error_of(stock, ours, choices(stock)) < 1e-4


@pytest.mark.parametrize(("model_type", "summary"), [("electra", "mean"), ("roformer", "last")])
def test_multiple_choice_that_can_read_padding_keeps_it(model_type, summary):
    stock, ours = pair(head_of(model_type, CHOICE, summary_type=summary))
    with pytest.warns(UserWarning, match="keeps its padding"):
        assert error_of(stock, ours, choices(stock), unpadded=False) < 1e-6


@pytest.mark.parametrize(
    "model_type",
    cases(
        "cohere gemma2", "granite biogpt bloom codegen falcon gpt_neox_japanese minicpm3 xglm ctrl modernbert-decoder"
    ),
)
def test_a_listed_causal_head_skips_logits(model_type):
    assert_skips_logits(head_of(model_type, CAUSAL))


@pytest.mark.parametrize("model_type", cases("bart", "bert electra roberta trocr"))
def test_a_listed_head_that_is_made_a_decoder_skips_logits(model_type):
    assert_skips_logits(head_of(model_type, CAUSAL, is_decoder=True))


@pytest.mark.parametrize("model_type", cases("olmoe", "granitemoe phimoe qwen2_moe"))
def test_a_listed_mixture_skips_logits_and_keeps_its_auxiliary_loss(model_type):
    model = head_of(model_type, CAUSAL, output_router_logits=True, router_aux_loss_coef=1.0)
    assert model(**partly_labelled(model)).aux_loss > 0
    assert_skips_logits(model)


@pytest.mark.parametrize("model_type", cases("albert", "deberta-v2 distilbert electra esm eurobert mobilebert rembert"))
def test_a_listed_masked_head_skips_logits(model_type):
    assert_skips_logits(head_of(model_type, MASKED))


@pytest.mark.parametrize("model_type", cases("mbart", "bart blenderbot m2m_100 mt5 pegasus plbart umt5"))
def test_a_listed_encoder_decoder_skips_logits(model_type):
    assert_skips_logits(head_of(model_type, "ForSeq2SeqLM"))


@pytest.mark.parametrize("keep_logits", [True, False])
def test_a_decoder_that_masks_its_own_pads_still_does(keep_logits):
    """Without a mask, T5Gemma's decoder hides the pads that stand for ignored labels inside a row."""
    sizes = TEXT | {"head_dim": 8}
    transformers.set_seed(0)
    config = transformers.T5GemmaConfig(encoder=sizes, decoder=sizes, vocab_size=sizes["vocab_size"])
    model = transformers.T5GemmaForConditionalGeneration(config).train()
    stock, ours = pair(model, method="groups", keep_logits=keep_logits)
    assert error_of(stock, ours, partly_labelled(stock)) < 1e-4


def with_vision(family, model_type):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"model_type": "siglip_vision_model", "image_size": 16, "patch_size": 4}
    text = small(model_type).config
    config = getattr(transformers, f"{family}Config")(text_config=text.to_dict(), vision_config=vision)
    config.pad_token_id = text.pad_token_id
    return getattr(transformers, family + CONDITIONAL)(config).train()


@pytest.mark.parametrize(("family", "model_type"), [("Llava", "llama"), ("AyaVision", "cohere2")])
def test_a_listed_head_with_vision_skips_logits(family, model_type):
    assert_skips_logits(with_vision(family, model_type), unpadded=None)


@pytest.mark.filterwarnings("ignore:.*keeps its logits")
@pytest.mark.parametrize("family", ["Gemma3", "ModernBert"])
def test_some_heads_skip_logits_only_from_version_5(family):
    model = with_vision(family, "gemma3_text") if family == "Gemma3" else small("modernbert", MASKED)
    stock, ours = pair(model, keep_logits=False)
    batch = partly_labelled(model)
    if family == "Gemma3":
        batch["token_type_ids"] = torch.zeros_like(batch["input_ids"])
    assert error_of(stock, ours, batch, unpadded=None) < 1e-4
    assert (ours(**batch).logits is None) == VERSION_5


def test_an_encoder_decoder_that_is_all_one_backbone_keeps_its_padding():
    stock, ours = pair(head_of("fsmt", "ForSeq2SeqLM", src_vocab_size=64, tgt_vocab_size=64))
    with pytest.warns(UserWarning, match="keeps its padding"):
        assert error_of(stock, ours, partly_labelled(stock), unpadded=False) < 1e-6


@pytest.mark.slow
def test_a_loss_over_every_place_keeps_its_padding_and_its_logits():
    stock, ours = pair(head_of("bamba", CAUSAL, z_loss_coefficient=0.1), keep_logits=False)
    batch = partly_labelled(stock)
    with pytest.warns(UserWarning, match="keeps its padding"), expecting(ours, unpadded=False):
        output = ours(**batch)
    expected = stock(**batch)
    assert relative(output.loss, expected.loss) < 1e-6
    assert relative(output.logits, expected.logits) < 1e-6
