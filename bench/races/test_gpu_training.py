"""An epoch through Trainer on a GPU, in bfloat16 under AdamW, with models of real sizes and random weights."""

import copy
import gc
import time
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from races.models import MINILM, dolly_rows, dolly_tokenizer, large_llama, quiet_trainer, tokenized_set, wait_for_device
from results import OURS

import fastbatch as fb
from fastbatch.comparing.memory import peak_bytes_added

pytestmark = [pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"), pytest.mark.timeout(1200)]

ROUNDS = 3
CAPACITY = 1024
PEERS = {"stock Trainer": "random", "group_by_length": "group_by_length"}


@pytest.fixture
def race(compared, note):
    """A contender is a collator and a batch size. A learning rate of 0 lets the losses be compared."""

    def run(name, model, data, contenders):
        runs = {contender: [] for contender in contenders}

        def prepare(contender, number):
            gc.collect()
            collator, batch_size = contenders[contender]
            trainer = quiet_trainer(
                copy.deepcopy(model),
                data,
                collator,
                bf16=True,
                learning_rate=0.0,
                seed=number,
                num_train_epochs=1,
                per_device_train_batch_size=batch_size,
                train_sampling_strategy=PEERS.get(contender, "random"),
            )
            start = time.perf_counter()
            if contender not in PEERS:
                fb.attach(trainer, **{} if contender == "packing" else {"strategy": contender})
            wait_for_device()
            # In a list, so that the work lets go of it before the next contender's memory is measured.
            return partial(train, [trainer], runs[contender], time.perf_counter() - start)

        # Each run has other batches, so that it pays for its own new shapes.
        for contender in contenders:
            prepare(contender, ROUNDS)()
        ours, seconds = [contender for contender in contenders if contender not in PEERS], {name: [] for name in runs}
        for number, contender in product(range(ROUNDS), contenders):
            work, start = prepare(contender, number), time.perf_counter()
            work()
            seconds[contender].append(time.perf_counter() - start)
        for contender in ours:
            compared(f"{name}, {contender}", {OURS: seconds[contender]} | {peer: seconds[peer] for peer in PEERS})
        for contender, results in runs.items():
            losses, steps, peaks, attaching = zip(*results[1:], strict=True)
            assert losses == pytest.approx([runs["stock Trainer"][0][0]] * ROUNDS, rel=0.02)
            note(f"{name}, {contender}", "steps", max(steps))
            note(f"{name}, {contender}", "GB at the peak, beside the weights", max(peaks) / 1e9)
            note(f"{name}, {contender}", "seconds of attach", min(attaching))

    return run


def train(trainers, results, attaching):
    trainer = trainers.pop()
    peak = peak_bytes_added(trainer.train, trainer.args.device)
    wait_for_device()
    assert trainer.state.epoch == 1
    results.append((trainer.state.log_history[-1]["train_loss"], trainer.state.global_step, peak, attaching))


@pytest.mark.parametrize(
    ("name", "batch_size", "rows"), [("QNLI", 32, 2560), ("QNLI", 256, 5376), ("IMDb", 32, 1696)], ids=str
)
def test_bert_base(race, name, batch_size, rows):
    """With its dropout, as it comes. The tokenizer is MiniLM's, which is BERT's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    transformers.set_seed(0)
    with torch.device("cuda"):
        model = transformers.BertForSequenceClassification(transformers.BertConfig())
    contenders = dict.fromkeys(PEERS, (transformers.DataCollatorWithPadding(tokenizer), batch_size))
    contenders |= dict.fromkeys(["uniform", "unpadded"], (fb.Collator(tokenizer), batch_size))
    race(f"BERT-base on {name}, {batch_size}", model, tokenized_set(name, tokenizer).select(range(rows)), contenders)


def test_llama_on_dolly(race, batch_size=16, rows=384):
    """A step of packs has about the others' real tokens."""
    tokenizer, texts = dolly_tokenizer(), [row["prompt"] + row["output"] for row in dolly_rows(rows)]
    data = Dataset.from_dict(dict(tokenizer(texts, truncation=True, max_length=CAPACITY)))
    transformers.set_seed(0)
    with torch.device("cuda"):
        model = large_llama()
    packs = round(batch_size * np.mean(fb.lengths_of(data)) / CAPACITY)
    contenders = dict.fromkeys(PEERS, (transformers.DataCollatorForLanguageModeling(tokenizer, False), batch_size))
    contenders |= dict.fromkeys(["uniform", "unpadded"], (fb.CausalLMCollator(tokenizer), batch_size))
    contenders["packing"] = fb.PackingCollator(model=model, capacity=CAPACITY), packs
    race(f"Llama 1.1B on Dolly, {batch_size}", model, data, contenders)
