"""Whether the strategy that `compare` names is the fastest in a whole epoch, on three kinds of model."""

import time
from statistics import median

import pytest
import transformers
from datasets import Dataset
from models import bert, dolly_rows, dolly_tokenizer, quiet_trainer, small_llama, tokenized_set, wait_for_device

import fastbatch as fb

pytestmark = pytest.mark.timeout(1800)


def encoder():
    tokenizer = dolly_tokenizer()
    data = tokenized_set("QNLI", tokenizer).select(range(1280))
    return lambda: bert(8000, 2, layers=2, width=128), data, fb.Collator(tokenizer), 32


def decoder():
    tokenizer, texts = dolly_tokenizer(), [row["prompt"] + row["output"] for row in dolly_rows(120)]
    data = Dataset.from_dict(dict(tokenizer(texts, truncation=True, max_length=256)))
    return lambda: small_llama(layers=2, width=128), data, fb.CausalLMCollator(tokenizer), 4


def encoder_decoder():
    tokenizer, rows = dolly_tokenizer(), dolly_rows(240)
    inputs = tokenizer([row["instruction"] + row["input"] for row in rows], truncation=True, max_length=256)
    labels = tokenizer([row["output"] for row in rows], truncation=True, max_length=64)["input_ids"]
    sizes = {"d_model": 128, "d_ff": 512, "num_layers": 1, "num_heads": 2, "vocab_size": 8000}
    config = transformers.T5Config(decoder_start_token_id=0, pad_token_id=0, **sizes)
    data = Dataset.from_dict({**inputs, "labels": labels})
    return lambda: transformers.T5ForConditionalGeneration(config), data, fb.Collator(tokenizer), 8


@pytest.mark.parametrize("task", [encoder, decoder, encoder_decoder])
def test_the_named_strategy(note, task):
    make, data, collator, batch_size = task()

    def trainer():
        return quiet_trainer(make(), data, collator, per_device_train_batch_size=batch_size, num_train_epochs=1)

    comparison = fb.compare(trainer())
    print(comparison)
    found = comparison.to_dict()

    def seconds_of(code):
        exec(code, {"fb": fb, "trainer": (whole := trainer())})
        start = time.perf_counter()
        whole.train()
        wait_for_device()
        assert whole.state.epoch == 1
        return time.perf_counter() - start

    rounds = [{name: seconds_of(own["code"]) for name, own in found["strategies"].items()} for _ in range(5)]
    slower = {name: median(own[found["fastest"]] / own[name] for own in rounds) for name in found["strategies"]}
    print(slower)
    race = f"compare: {task.__name__.replace('_', '-')}, named {found['fastest']}"
    note(race, "its epoch over the fastest's", max(slower.values()))
