"""Small models and tokenized data for the training benchmarks."""

import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from datasets import Dataset, disable_progress_bars
from sets import read_rows

import fastbatch as fb

transformers.logging.set_verbosity_error()
disable_progress_bars()

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def renumbered(rows: list[list[int]]) -> tuple[list[list[int]], int]:
    """Ids from 1 up, without gaps: a small model would spend its steps updating embeddings that are never used."""
    used = np.unique(np.concatenate(rows))
    return [(np.searchsorted(used, row) + 1).tolist() for row in rows], len(used) + 1


def classification_set(paths: list[str], texts: list[str], label: str) -> tuple[Dataset, int, int]:
    """The files' rows, one file after another, with the numbers of token ids and of labels."""
    rows = [row for path in paths for row in read_rows(path)]
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")
    ids, vocabulary = renumbered(tokenizer(*([row[name] for row in rows] for name in texts))["input_ids"])
    classes, labels = np.unique([row[label] for row in rows], return_inverse=True)
    return Dataset.from_dict({"input_ids": ids, "labels": labels}), vocabulary, len(classes)


def bert(vocabulary: int, labels: int, layers: int, width: int, seed: int = 0) -> Any:
    transformers.set_seed(seed)
    config = transformers.BertConfig(
        vocab_size=vocabulary,
        num_labels=labels,
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=width // 64,
        intermediate_size=4 * width,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    return transformers.BertForSequenceClassification(config)


def minilm(labels: int = 2, **changes: Any) -> Any:
    transformers.set_seed(0)
    return transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=labels, **changes)


def small_llama(vocabulary: int = 8000) -> Any:
    transformers.set_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, pad_token_id=0, **sizes))


def quiet_trainer(model: Any, data: Dataset, collator: Any, **arguments: Any) -> transformers.Trainer:
    """A Trainer on CUDA where there is one, which neither prints nor saves."""
    args = transformers.TrainingArguments(
        tempfile.gettempdir(),
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=torch.cuda.is_available(),
        **arguments,
    )
    trainer = transformers.Trainer(model, args, train_dataset=data, data_collator=collator)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def wait_for_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def training(make_trainer: Callable[[], Any], strategy: str | None, results: list[Any], _: int) -> Callable[[], None]:
    """Makes a trainer, and returns the work of training it."""
    trainer = make_trainer()

    def work() -> None:
        if strategy:
            fb.attach(trainer, strategy=strategy)
        results.append((trainer.train(), trainer.state))
        wait_for_device()

    return work
