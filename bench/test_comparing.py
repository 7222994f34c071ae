"""Whether the strategy that `compare` names is the fastest in a whole epoch, on three kinds of model."""

from functools import partial
from statistics import median

import pytest
import transformers
from datasets import Dataset
from models import bert, dolly_rows, dolly_tokenizer, small_llama, tokenized_set
from turns import Job, runs_in_turns

import fastbatch as fb

pytestmark = pytest.mark.timeout(1800)
CALLS = 3
# Even in turns, one epoch can be a tenth off.
EPOCHS = 3


def encoder():
    tokenizer = dolly_tokenizer()
    data = tokenized_set("QNLI", tokenizer)
    return partial(bert, 8000, 2, layers=2, width=128), data, fb.Collator(tokenizer), 32


def decoder():
    tokenizer, texts = dolly_tokenizer(), [row["prompt"] + row["output"] for row in dolly_rows(600)]
    data = Dataset.from_dict(dict(tokenizer(texts, truncation=True, max_length=256)))
    return partial(small_llama, layers=2, width=128), data, fb.CausalLMCollator(tokenizer), 4


def encoder_decoder():
    tokenizer, rows = dolly_tokenizer(), dolly_rows(1200)
    inputs = tokenizer([row["instruction"] + row["input"] for row in rows], truncation=True, max_length=256)
    labels = tokenizer([row["output"] for row in rows], truncation=True, max_length=64)["input_ids"]
    sizes = {"d_model": 128, "d_ff": 512, "num_layers": 1, "num_heads": 2, "vocab_size": 8000}
    config = transformers.T5Config(decoder_start_token_id=0, pad_token_id=0, **sizes)
    data = Dataset.from_dict({**inputs, "labels": labels})
    return partial(transformers.T5ForConditionalGeneration, config), data, fb.Collator(tokenizer), 8


@pytest.mark.parametrize("task", [encoder, decoder, encoder_decoder])
def test_the_named_strategy(note, task):
    """`compare` is called several times, and its worst advice counts."""
    job = Job(*task())
    comparisons = [fb.compare(job.trainer()) for _ in range(CALLS)]
    found = [comparison.to_dict() for comparison in comparisons]
    strategies = found[0]["strategies"]
    codes = {name: own["code"] for name, own in strategies.items()}
    epochs = [{name: sum(run.seconds) for name, run in runs_in_turns(job, codes).items()} for _ in range(EPOCHS)]
    seconds = {name: median(own[name] for own in epochs) for name in strategies}
    print(*comparisons, *epochs, sep="\n")
    keeping = [name for name, own in strategies.items() if own["stock_gradient"]]
    for advice, among in (("fastest", strategies), ("fastest_with_stock_gradient", keeping)):
        worst = max((own[advice] for own in found), key=seconds.get)
        race = f"compare: {task.__name__.replace('_', '-')}, {worst} as {advice.replace('_', ' ')}"
        note(race, "its epoch over the fastest's", seconds[worst] / min(map(seconds.get, among)))
