"""The demo's fine-tuning: one model and one set of rows, batched in different ways."""

import copy
import tempfile
import time
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from fastbatch.adapters.attach import attach
from fastbatch.cli.counting import token_counts
from fastbatch.cli.tokenizing import named_tokenizer, word_tokenizer
from fastbatch.collators.kinds import Collator
from fastbatch.models.unpad import unpadded_backbones
from fastbatch.table.table import Table

_QUIET = {"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True}
_SMALL_BERT = {"num_hidden_layers": 1, "hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 512}


class Result(NamedTuple):
    seconds: float
    padding: float
    accuracy: float


class _Progress(transformers.ProgressCallback):
    """Trainer's bars without its closing line of metrics."""

    def on_log(self, *_: object, **__: object) -> None:
        return


class FineTuning:
    def __init__(
        self, texts: list[list[str]], labels: list[str], name: str | None, max_length: int, batch_size: int, epochs: int
    ) -> None:
        transformers.logging.set_verbosity_error()
        transformers.set_seed(0)
        self._tokenizer = tokenizer = named_tokenizer(name) if name else word_tokenizer(texts)
        if max_length > tokenizer.model_max_length:
            raise ValueError(f"{name} takes at most {tokenizer.model_max_length} tokens. Lower --max-length.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        classes, numbers = np.unique(labels, return_inverse=True)
        self._model = _classifier(name, tokenizer, len(classes), max_length)
        self._max_length = max_length
        sizes = {"per_device_train_batch_size": batch_size, "per_device_eval_batch_size": batch_size}
        schedule = {"num_train_epochs": epochs, "learning_rate": 5e-5 if name else 1e-3}
        self._arguments: dict[str, Any] = {**_QUIET, **sizes, **schedule}

        self.cut_rows = sum(length > max_length for length in token_counts(tokenizer, texts))
        columns = {**tokenizer(*texts, truncation=True, max_length=max_length), "labels": numbers.tolist()}
        order = np.random.default_rng(0).permutation(len(labels)).tolist()
        self.held_out_rows = len(labels) // 10
        self._held_out, self._training = (
            Table({column: [values[row] for row in rows] for column, values in columns.items()})
            for rows in (order[: self.held_out_rows], order[self.held_out_rows :])
        )
        # The first pass through a model pays for start-up, which would count against the first run.
        warm_up = Collator(tokenizer)(self._training.__getitems__([0, 1]))
        copy.deepcopy(self._model)(**warm_up).loss.backward()

    def run(self, fixed: bool, strategy: str) -> Result:
        collator = Collator(self._tokenizer, padding="max_length" if fixed else True, max_length=self._max_length)
        with tempfile.TemporaryDirectory() as folder:
            model, args = copy.deepcopy(self._model), transformers.TrainingArguments(folder, **self._arguments)
            trainer = transformers.Trainer(model, args, train_dataset=self._training, data_collator=collator)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.add_callback(_Progress())
            start = time.perf_counter()
            attach(trainer, strategy=strategy)
            seconds = time.perf_counter() - start
            padding = _padding_computed(trainer)
            start = time.perf_counter()
            trainer.train()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds += time.perf_counter() - start
            held_out: Any = self._held_out
            scored = trainer.predict(held_out)
        logits = scored.predictions[0] if isinstance(scored.predictions, tuple) else scored.predictions
        return Result(seconds, padding, float(np.mean(logits.argmax(-1) == scored.label_ids)))


def _padding_computed(trainer: Any) -> float:
    """Its share of the tokens that go through the model in the first epoch, which `attach` describes too."""
    masks = [batch["attention_mask"].bool().numpy() for batch in trainer.get_train_dataloader()]
    unpadded = next(iter(unpadded_backbones(trainer.model)), None)
    computed = (unpadded.tokens_computed(mask, trainer.args.device) if unpadded else mask.size for mask in masks)
    return float(1 - sum(mask.sum() for mask in masks) / sum(computed))


def _classifier(name: str | None, tokenizer: Any, classes: int, max_length: int) -> Any:
    shared = {"num_labels": classes, "pad_token_id": tokenizer.pad_token_id}
    classifier = transformers.AutoModelForSequenceClassification
    if name:
        return classifier.from_pretrained(name, ignore_mismatched_sizes=True, **shared)
    sizes = _SMALL_BERT | {"vocab_size": len(tokenizer), "max_position_embeddings": max_length}
    return classifier.from_config(
        transformers.AutoConfig.for_model("bert", attention_probs_dropout_prob=0.0, **sizes | shared)
    )
