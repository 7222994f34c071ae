import copy
import random
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import samples
import torch
import transformers

import fastbatch as fb

OPTIONS = [
    {},
    {"padding": "longest", "pad_to_multiple_of": 8},
    {"padding": True, "max_length": 5},
    {"padding": "max_length", "max_length": 131},
    {"padding": transformers.utils.PaddingStrategy.MAX_LENGTH, "max_length": 131, "pad_to_multiple_of": 4},
    {"padding": "max_length"},
    {"padding": False, "pad_to_multiple_of": 8},
    {"return_tensors": "np"},
]
TAGGING = partial(fb.Collator, label_padding="inputs")
pytestmark = pytest.mark.filterwarnings("ignore:`max_length` is ignored")


@pytest.fixture(scope="module")
def pairs():
    return [{"question": first, "sentence": rest} for first, rest in samples.prompts_and_answers()[:12]]


def encoded(tokenizer, *texts, **options):
    return dict(tokenizer(*texts, truncation=True, max_length=128, **options))


def converted(value, kind):
    return list(map(kind, value)) if isinstance(value, list) and isinstance(value[0], list) else kind(value)


def classification(tokenizer, pairs):
    rows = [
        encoded(tokenizer, p["question"], p["sentence"], return_special_tokens_mask=True)
        | {"label": len(p["question"]) % 3}
        for p in pairs
    ]
    return rows, transformers.DataCollatorWithPadding, "auto"


def regression(tokenizer, pairs):
    rows = [
        {"input_ids": encoded(tokenizer, p["sentence"])["input_ids"], "label_ids": i / 3} for i, p in enumerate(pairs)
    ]
    return rows, transformers.DataCollatorWithPadding, "none"


def seq2seq(tokenizer, pairs):
    rows = [
        encoded(tokenizer, p["sentence"]) | {"labels": encoded(tokenizer, p["question"])["input_ids"]} for p in pairs
    ]
    return rows, transformers.DataCollatorForSeq2Seq, "longest"


def token_labels(tokenizer, pairs):
    rows = []
    for words in (pair["sentence"].split() for pair in pairs):
        tokens = tokenizer(words, add_special_tokens=False)["input_ids"]
        tagged = [(token, len(word)) for word, pieces in zip(words, tokens, strict=True) for token in pieces][:128]
        rows.append({"input_ids": [token for token, _ in tagged], "labels": [tag for _, tag in tagged]})
    return rows, transformers.DataCollatorForTokenClassification, "inputs"


def multiple_choice(tokenizer, pairs):
    rows = [
        encoded(tokenizer, [p["question"]] * 3, [q["sentence"] for q in pairs[i : i + 3]]) | {"label": i % 3}
        for i, p in enumerate(pairs[:9])
    ]
    return rows, transformers.DataCollatorForMultipleChoice, "auto"


@pytest.mark.parametrize("task", [classification, regression, seq2seq, token_labels, multiple_choice])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_same_batches(pairs, tokenizer_of, name, side, task):
    tokenizer = tokenizer_of(name, side)
    all_rows, stock, label_padding = task(tokenizer, pairs)
    for options in OPTIONS:
        rows = all_rows
        if options.get("padding") is False:
            rows = [{k: [v[0]] * 3 if task is multiple_choice and k != "label" else v for k, v in rows[0].items()}] * 2
        expected = stock(tokenizer, **options | {"return_tensors": "pt"})(copy.deepcopy(rows))
        collator, untouched = fb.Collator(tokenizer, label_padding=label_padding, **options), copy.deepcopy(rows)
        for given in (
            rows,
            [{k: converted(v, np.array) for k, v in row.items()} for row in rows],
            [{k: converted(v, torch.tensor) for k, v in row.items()} for row in rows],
            fb.Table(rows).__getitems__(range(len(rows))),
            fb.Table(pa.Table.from_pylist(rows)).__getitems__(range(len(rows))),
        ):
            batch = collator(given)
            assert {type(value) for value in batch.values()} == {
                np.ndarray if "return_tensors" in options else torch.Tensor
            }
            torch.testing.assert_close(
                {k: torch.as_tensor(v) for k, v in batch.items()}, dict(expected), rtol=0, atol=0
            )
        assert rows == untouched


def test_decoder_input_ids_and_the_label_pad(pairs, tokenizer_of):
    tokenizer = tokenizer_of("t5")
    config = transformers.T5Config(d_model=4, d_ff=4, d_kv=4, num_layers=1, num_heads=1, decoder_start_token_id=0)
    options = {"model": transformers.T5ForConditionalGeneration(config), "label_pad_token_id": 0}
    rows = seq2seq(tokenizer, pairs)[0]
    torch.testing.assert_close(
        dict(fb.Collator(tokenizer, **options)(rows)),
        dict(transformers.DataCollatorForSeq2Seq(tokenizer, **options)(rows)),
    )


@pytest.mark.parametrize("side", ["right", "left"])
def test_causal_labels(pairs, tokenizer_of, side):
    tokenizer = tokenizer_of("gpt2", side)
    rows = [encoded(tokenizer, pair["sentence"]) for pair in pairs]
    expected = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False, pad_to_multiple_of=8)(rows)
    torch.testing.assert_close(dict(fb.CausalLMCollator(tokenizer, pad_to_multiple_of=8)(rows)), dict(expected))


def test_flattening(pairs, tokenizer_of):
    rows = [encoded(tokenizer_of("gpt2"), pair["sentence"]) for pair in pairs]
    expected = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows)
    torch.testing.assert_close(dict(fb.PackingCollator()(rows)), expected | {"use_cache": False})


@pytest.mark.parametrize("seed", range(60))
def test_random_batches_equal_those_of_every_stock_collator(tokenizer_of, seed):
    """Stock collators pad only the columns that they know, so each further column goes through `tokenizer.pad`."""
    generator = random.Random(seed)
    tokenizer = tokenizer_of(generator.choice(["bert", "gpt2", "t5"]), generator.choice(["left", "right"]))
    options = {"pad_to_multiple_of": generator.choice([None, 1, 3, 8])}
    fixed = generator.choice([{}, {"padding": "max_length", "max_length": generator.randint(12, 20)}])

    def values(count):
        return [generator.randint(5, 999) for _ in range(count)]

    known = generator.sample(["attention_mask", "token_type_ids", "special_tokens_mask"], generator.randint(0, 3))
    lengths = generator.sample(range(1, 13), generator.randint(2, 6))
    rows = [{"input_ids": values(n)} | {name: [1] * n for name in known} for n in lengths]
    extras = [{"tags": values(n), "weights": [*map(float, values(n))]} for n in lengths]
    cases = [
        (transformers.DataCollatorWithPadding, fb.Collator, fixed, lambda n: {"label": n / 2}),
        (transformers.DataCollatorForSeq2Seq, fb.Collator, fixed, lambda n: {"labels": values(13 - n)}),
        (transformers.DataCollatorForTokenClassification, TAGGING, fixed, lambda n: {"labels": values(n)}),
        (partial(transformers.DataCollatorForLanguageModeling, mlm=False), fb.CausalLMCollator, {}, lambda n: {}),
        (lambda own, **more: partial(own.pad, return_tensors="pt", **more), fb.Collator, fixed, lambda n: {"id": n}),
    ]
    for stock, ours, width, more in cases:
        given = [row | more(n) for row, n in zip(rows, lengths, strict=True)]
        expected = dict(stock(tokenizer, **options, **width)(copy.deepcopy(given)))
        batch = ours(tokenizer, **options, **width)([row | own for row, own in zip(given, extras, strict=True)])
        for name in extras[0]:
            padded = tokenizer.pad([{"input_ids": [*map(int, own[name])]} for own in extras], **options, **width)[
                "input_ids"
            ]
            as_ours = [[0 if own == tokenizer.pad_token_id else own for own in row] for row in padded]
            assert batch.pop(name).tolist() == as_ours
        if ours is fb.CausalLMCollator:  # Listed: the stock one drops it.
            batch.pop("special_tokens_mask", None)
        torch.testing.assert_close(dict(batch), expected, rtol=0, atol=0)
