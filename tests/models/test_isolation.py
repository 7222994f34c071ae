import copy

import pytest
import torch
import transformers
from trainer_runs import VERSION_5, task_rows, tiny, trainer_of

import fastbatch as fb
from fastbatch.models.packing.collator import DECODERS, ENCODERS

ROWS = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in task_rows("packed", 7)]


@pytest.mark.parametrize("capacity", [None, 48])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", sorted(DECODERS | ENCODERS))
def test_packed_logits_and_loss_equal_unpacked_ones(family, attention, capacity):
    if (family, attention) == ("gemma2" if VERSION_5 else "electra", "sdpa"):
        pytest.skip("this transformers has no sdpa for that family")
    model = tiny("ForCausalLM" if family in DECODERS else "ForMaskedLM", family, attention).train()
    if family == "modernbert" and not VERSION_5:
        with pytest.raises(ValueError, match="needs transformers 5"):
            fb.PackingCollator(model=model)
        return
    pad = model.config.pad_token_id
    collator = fb.PackingCollator(pad_token_id=pad, model=model, capacity=capacity)
    rows = ROWS  # Together they are longer than the model's positions.
    if (family, attention, capacity, VERSION_5) == ("gpt2", "eager", None, False):
        with pytest.raises(ValueError, match="at most 128 tokens"):
            collator(rows)
        rows = rows[:5]
    padded, packed = fb.Collator(pad_token_id=pad)(rows), collator(rows)
    expected, found = model(**padded), model(**packed)
    assert packed["position_ids"][0, 0] == (2 if pad else 0)
    torch.testing.assert_close(
        found.logits[packed["input_ids"] != pad], expected.logits[padded["attention_mask"] == 1], atol=1e-4, rtol=0
    )
    torch.testing.assert_close(found.loss, expected.loss, atol=1e-4, rtol=0)
    fb.verify_packing(model, collator)
    assert model.training


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_verify_packing_raises_on_set_ups_that_leak(dtype):
    llama = tiny("ForCausalLM", "llama", initializer_range=0.02).to(dtype)
    fb.verify_packing(llama, fb.PackingCollator())
    for model, collator in (
        (llama, transformers.DataCollatorWithFlattening()),
        (
            llama,
            lambda rows: (
                fb.PackingCollator()(rows) | {"attention_mask": torch.ones(1, sum(len(r["input_ids"]) for r in rows))}
            ),
        ),
        (tiny("ForMaskedLM", "roberta").to(dtype), fb.PackingCollator()),
    ):
        with pytest.raises(ValueError, match=r"leaks|does not take"):
            fb.verify_packing(model, collator)


def test_verify_packing_does_not_take_the_rounding_of_autocast_for_a_leak():
    model = tiny("ForCausalLM", "llama", hidden_size=256)
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)  # As accelerate does.
    fb.verify_packing(model, fb.PackingCollator())
    with pytest.raises(ValueError, match="Packing leaks"):
        fb.verify_packing(model, transformers.DataCollatorWithFlattening())


@pytest.mark.parametrize(
    ("head", "family", "changes"),
    [
        ("ForSequenceClassification", "bert", {}),
        ("ForSequenceClassification", "llama", {}),
        ("ForSeq2SeqLM", "t5", {}),
        ("ForCausalLM", "bert", {"is_decoder": True}),
    ],
)
def test_what_cannot_be_isolated_is_refused_with_the_alternative(head, family, changes):
    with pytest.raises(ValueError, match=r"Use fb\.Collator with fb\.BatchSampler"):
        fb.PackingCollator(model=tiny(head, family, **changes))


def test_attach_fits_a_collator_without_a_model_or_shows_that_it_leaks(tmp_path):
    model, collator = tiny("ForMaskedLM", "roberta"), fb.PackingCollator(capacity=48)
    fb.attach(trainer_of(tmp_path, model, ROWS, collator))
    fb.verify_packing(model, collator)
    with pytest.raises(ValueError, match=r"leaks|does not take"):
        fb.attach(trainer_of(tmp_path, tiny("ForCausalLM", "bloom", "eager"), ROWS, fb.PackingCollator(capacity=48)))
    with pytest.raises(ValueError, match="only PackingSampler fills"):
        fb.attach(trainer_of(tmp_path, model, ROWS, collator), strategy="split")
    with pytest.raises(ValueError, match="capacity 64"):
        fb.attach(trainer_of(tmp_path, model, ROWS, collator), fb.PackingSampler(fb.lengths_of(ROWS), 64))


def test_flash_attention_gets_one_flat_line_with_its_bounds():
    model = tiny("ForCausalLM", "llama")
    model.config._attn_implementation = "flash_attention_2"
    assert fb.PackingCollator(model=model)(ROWS[:1])["cu_seq_lens_k"].tolist() == [0, len(ROWS[0]["input_ids"])]
    with pytest.raises(ValueError, match="one flat line"):
        fb.PackingCollator(model=model, capacity=64)


def test_verify_packing_finds_a_leak_too_weak_to_show_in_the_outputs():
    model = tiny("ForCausalLM", "llama")
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden + 1e-6 * hidden.mean(1, keepdim=True))
    with pytest.raises(ValueError, match="depend on the rows beside it"):
        fb.verify_packing(model, fb.PackingCollator())
    assert all(weight.grad is None for weight in model.parameters())


def test_verify_packing_finds_a_leak_through_a_weight_that_starts_at_zero():
    model = tiny("ForCausalLM", "llama")
    model.gate = torch.nn.Parameter(torch.zeros(()))
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden + model.gate * hidden.mean(1, keepdim=True))
    with pytest.raises(ValueError, match=r"leaks: .*depend on the rows beside it"):
        fb.verify_packing(model, fb.PackingCollator())
    assert model.gate == 0


def test_verify_packing_takes_a_model_that_is_not_from_transformers():
    class Plain(torch.nn.Module):
        def __init__(self, mixes):
            super().__init__()
            self.words, self.mixes = torch.nn.Embedding(30, 4), mixes

        def forward(self, input_ids, **_):
            return self.words(input_ids).cumsum(1) if self.mixes else self.words(input_ids)

    fb.verify_packing(Plain(mixes=False), fb.PackingCollator())
    with pytest.raises(ValueError, match="Packing leaks"):
        fb.verify_packing(Plain(mixes=True), fb.PackingCollator())


def test_fitting_a_copy_to_another_model_leaves_the_collator_as_it_was(tmp_path):
    collator = fb.PackingCollator(capacity=48)
    before = collator(ROWS)
    fb.attach(trainer_of(tmp_path, tiny("ForMaskedLM", "roberta"), ROWS, copy.copy(collator)))
    torch.testing.assert_close(dict(collator(ROWS)), dict(before))


def test_a_decoder_that_attends_both_ways_is_refused_however_its_config_says_so(monkeypatch):
    monkeypatch.setattr(transformers.LlamaConfig, "use_bidirectional_attention", True, raising=False)
    with pytest.raises(ValueError, match="both directions"):
        fb.PackingCollator(model=tiny("ForCausalLM", "llama"))


@pytest.mark.parametrize(
    ("family", "changes"), [("smollm3", {}), ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2})]
)
@pytest.mark.parametrize("capacity", [None, 48])
def test_an_unlisted_family_is_checked_and_accepted(family, changes, capacity):
    model = tiny("ForCausalLM", family, **changes)
    found = model(**fb.PackingCollator(model=model, capacity=capacity)(ROWS)).loss
    torch.testing.assert_close(found, model(**fb.Collator(pad_token_id=0)(ROWS)).loss, atol=1e-4, rtol=0)


def test_an_unlisted_family_that_leaks_gets_one_remedy_with_or_without_the_model(tmp_path):
    model = tiny("ForCausalLM", "lfm2", full_attn_idxs=[1], block_auto_adjust_ff_dim=False)
    for make in (
        lambda: fb.PackingCollator(model=model),
        lambda: fb.attach(trainer_of(tmp_path, model, ROWS, fb.PackingCollator())),
    ):
        with pytest.raises(ValueError, match=r"Packing leaks.*Use fb\.Collator with fb\.BatchSampler") as refusal:
            make()
        assert "model=" not in str(refusal.value)


def test_an_unlisted_family_that_cannot_run_yet_is_left_to_attach():
    with pytest.raises(ValueError, match=r"Leave out model=; fb\.attach then checks"):
        fb.PackingCollator(model=tiny("ForCausalLM", "smollm3").to("meta"))
