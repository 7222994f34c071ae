"""Nothing that a collator adds reaches a loss."""

import numpy as np
import pytest
import torch
import transformers
from trainer_runs import tiny, trainer_of

import fastbatch as fb

QUESTIONS = [
    {"input_ids": [[5 + i, 9 + c] * (c + 1) for c in range(n)], "labels": 1} for i, n in enumerate((3, 4, 5, 3))
]


@pytest.mark.parametrize("hold", [list, lambda rows: fb.Table(rows).__getitems__(range(4))])
@pytest.mark.parametrize("name", ["input_ids", "negative_input_ids"])
def test_filler_choices_are_refused(name, hold):
    with pytest.raises(ValueError, match=f"'{name}', row 0.* has 3 choices.*ShapeSampler.*pad_choices"):
        fb.Collator(pad_token_id=0)(hold([{name: row["input_ids"]} for row in QUESTIONS]))


def test_the_remedy_gives_each_question_its_own_loss():
    model, collator = tiny("ForMultipleChoice").eval(), fb.Collator(pad_token_id=0)
    sampler = fb.ShapeSampler([(len(row["input_ids"]), 1) for row in QUESTIONS], 4)
    total = sum(len(rows) * model(**collator([QUESTIONS[row] for row in rows])).loss for rows in sampler)
    torch.testing.assert_close(total, sum(model(**collator([row])).loss for row in QUESTIONS))


def mixtral(**options):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.MixtralConfig(vocab_size=60, num_hidden_layers=2, num_local_experts=4, **sizes, **options)
    return transformers.MixtralForCausalLM(config)


@pytest.mark.parametrize("options", [{}, {"capacity": 16}, {"pad_to_multiple_of": 8}], ids=str)
def test_a_packed_mixture_of_experts_has_the_stock_auxiliary_loss(options):
    model = mixtral(output_router_logits=True, router_aux_loss_coef=1.0).eval()
    rows = [{"input_ids": list(range(n, 3 * n))} for n in (2, 5, 3, 7)]
    found = model(**fb.PackingCollator(model=model, **options)(rows))
    expected = model(**fb.CausalLMCollator(pad_token_id=0)(rows))
    torch.testing.assert_close((found.aux_loss, found.loss), (expected.aux_loss, expected.loss))


def test_a_trainer_that_asks_for_that_loss_gets_no_filler_either(tmp_path, attached):
    rows = [{"input_ids": [5] * n} for n in (2, 5, 3, 7)]
    for asks in (False, True):
        trainer = trainer_of(tmp_path, mixtral(), rows, fb.PackingCollator(capacity=16))
        trainer.aux_loss_enabled = asks  # As TRL's trainers have it.
        batches, line = attached(trainer, seed=0)
        assert sum(batch["input_ids"].numel() for batch in batches) == (17 if asks else 32)
        assert ("0.0% now" in line) == asks


@pytest.mark.parametrize("step", [2, 3])
def test_a_spectrograms_frames_fill_the_decoders_last_step(step):
    sizes = {"hidden_size": 16, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "speech_decoder_postnet_units": 8}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_layers": 1, "decoder_layers": 1}
    model = transformers.SpeechT5ForTextToSpeech(transformers.SpeechT5Config(reduction_factor=step, **sizes, **heads))
    rows = [
        {"input_ids": [5] * (n // 2), "labels": np.ones((n, 80), np.float32), "decoder_attention_mask": [1] * n}
        for n in (13, 4)
    ]
    batch = fb.Collator(pad_token_id=1, model=model)(rows)
    assert batch["labels"].shape[1] == batch["decoder_attention_mask"].shape[1] == 13 + -13 % step
    assert (batch["labels"][..., 0] != -100).sum(1).tolist() == [13, 4]
    assert model(**batch).loss.isfinite()
