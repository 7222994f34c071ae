"""Small models and tokenized data for the training benchmarks."""

import tempfile
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import transformers
from datasets import Dataset, disable_progress_bars
from sets import LABELLED_SETS, read_rows

import fastbatch as fb

transformers.logging.set_verbosity_error()
disable_progress_bars()

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
QUIET = {
    "output_dir": tempfile.gettempdir(),
    "dataloader_pin_memory": torch.cuda.is_available(),
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}


def tokenized_set(name: str, tokenizer: Any) -> Dataset:
    """All that the tokenizer gives, and a label."""
    path, texts, label = LABELLED_SETS[name]
    rows = read_rows(path)
    tokenized = tokenizer(*([row[column] for row in rows] for column in texts), truncation=True)
    return Dataset.from_dict({**tokenized, "label": np.unique([row[label] for row in rows], return_inverse=True)[1]})


def dolly_rows(count: int | None = None) -> list[dict[str, str]]:
    return read_rows("instruct/dolly_dev.jsonl")[:count]


@cache
def dolly_tokenizer() -> Any:
    """GPT-2's kind, with 8,000 tokens: a small model would spend its steps on the others."""
    gpt2 = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")
    return gpt2.train_new_from_iterator(
        [row["prompt"] + row["output"] for row in dolly_rows()], 8000, show_progress=False
    )


def bert(vocabulary: int, labels: int, layers: int, width: int, seed: int = 0) -> Any:
    transformers.set_seed(seed)
    config = transformers.BertConfig(
        vocab_size=vocabulary,
        num_labels=labels,
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=width // 64,
        intermediate_size=4 * width,
        **NO_DROPOUT,
    )
    return transformers.BertForSequenceClassification(config)


def minilm(labels: int = 2, seed: int = 0, **changes: Any) -> Any:
    transformers.set_seed(seed)
    return transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=labels, **changes)


def small_llama(layers: int = 4, width: int = 256) -> Any:
    transformers.set_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width * 43 // 16, "num_attention_heads": width // 64}
    config = transformers.LlamaConfig(vocab_size=8000, pad_token_id=0, num_hidden_layers=layers, **sizes)
    return transformers.LlamaForCausalLM(config)


def large_llama() -> Any:
    """TinyLlama's sizes, 1.1 billion weights."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(pad_token_id=0, use_cache=False, **sizes))


def quiet_trainer(model: Any, data: Dataset, collator: Any, **arguments: Any) -> transformers.Trainer:
    """A Trainer on CUDA where there is one, which neither prints nor saves."""
    args = transformers.TrainingArguments(logging_strategy="no", **QUIET, **arguments)
    trainer = transformers.Trainer(model, args, train_dataset=data, data_collator=collator)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def wait_for_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def training(make_trainer: Callable[[], Any], strategy: str | None) -> Callable[[int], Callable[[], Any]]:
    """A contender that makes a trainer before each round. Its work attaches, trains and gives the final state."""

    def train(trainer: Any) -> Any:
        if strategy:
            fb.attach(trainer, strategy=strategy)
        trainer.train()
        wait_for_device()
        return trainer.state

    def prepare(_: int) -> Callable[[], Any]:
        trainer = make_trainer()
        trainer.remove_callback(transformers.PrinterCallback)
        return partial(train, trainer)

    return prepare
