"""The demo's fine-tuning: one model and one set of rows, batched in different ways."""

import copy
import tempfile
import time
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from fastbatch.adapters.attach import attach
from fastbatch.cli.counting import named_tokenizer, tokenized
from fastbatch.collators.kinds import Collator
from fastbatch.table.lengths import lengths_of
from fastbatch.table.table import Table

_QUIET = {"save_strategy": "no", "logging_steps": 1, "report_to": [], "disable_tqdm": True}
_SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
_SMALL_BERT = {"num_hidden_layers": 1, "hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 512}


class Result(NamedTuple):
    seconds: float
    padding: float
    accuracy: float
    # Of each step.
    losses: list[float]
    seconds_so_far: list[float]


class _Progress(transformers.ProgressCallback):
    """Trainer's bars, which note the time of each log in place of printing it."""

    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []

    def on_log(self, *_: object, **__: object) -> None:
        self.times.append(time.perf_counter())


class FineTuning:
    def __init__(
        self, texts: list[list[str]], labels: list[str], name: str | None, max_length: int, batch_size: int, epochs: int
    ) -> None:
        transformers.logging.set_verbosity_error()
        transformers.set_seed(0)
        self._tokenizer = tokenizer = named_tokenizer(name) if name else _word_tokenizer(texts)
        if max_length > tokenizer.model_max_length:
            raise ValueError(f"{name} takes at most {tokenizer.model_max_length} tokens. Lower --max-length.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        classes, numbers = np.unique(labels, return_inverse=True)
        self._model = _classifier(name, tokenizer, len(classes), max_length)
        self._max_length = max_length
        sizes = {"per_device_train_batch_size": batch_size, "per_device_eval_batch_size": batch_size}
        schedule = {"num_train_epochs": epochs, "learning_rate": 5e-5 if name else 1e-3}
        pinning = {"dataloader_pin_memory": torch.accelerator.is_available()}
        self._arguments: dict[str, Any] = {**_QUIET, **sizes, **schedule, **pinning}

        self.cut_rows = sum(len(ids) > max_length for ids in tokenized(tokenizer, texts))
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

    def run(self, fixed: bool, strategy: str | None) -> Result:
        """Without a strategy, it is the stock Trainer."""
        collator = Collator(self._tokenizer, padding="max_length" if fixed else True, max_length=self._max_length)
        model, computed = copy.deepcopy(self._model), list[int]()
        model.get_input_embeddings().register_forward_pre_hook(partial(_count_tokens, computed))
        with tempfile.TemporaryDirectory() as folder:
            args = transformers.TrainingArguments(folder, **self._arguments)
            trainer = transformers.Trainer(model, args, train_dataset=self._training, data_collator=collator)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.add_callback(progress := _Progress())
            start = time.perf_counter()
            if strategy is not None:
                attach(trainer, strategy=strategy)
            trainer.train()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds = time.perf_counter() - start
            held_out: Any = self._held_out
            scored = trainer.predict(held_out)
        logits = scored.predictions[0] if isinstance(scored.predictions, tuple) else scored.predictions
        padding = 1 - args.num_train_epochs * lengths_of(self._training).sum() / sum(computed)
        losses = [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]
        accuracy = np.mean(logits.argmax(-1) == scored.label_ids)
        so_far = [logged - start for logged in progress.times[: len(losses)]]
        return Result(seconds, float(padding), float(accuracy), losses, so_far)


def _count_tokens(counts: list[int], embeddings: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
    if embeddings.training:
        counts.append(inputs[0].numel())


def _classifier(name: str | None, tokenizer: Any, classes: int, max_length: int) -> Any:
    """Without dropout, whose draws would fall on other places in each run."""
    shared = {"num_labels": classes, "pad_token_id": tokenizer.pad_token_id}
    sizes = _SMALL_BERT | {"vocab_size": len(tokenizer), "max_position_embeddings": max_length}
    configs, classifier = transformers.AutoConfig, transformers.AutoModelForSequenceClassification
    config = configs.from_pretrained(name, **shared) if name else configs.for_model("bert", **sizes | shared)
    config.update(
        {option: 0.0 for option, rate in vars(config).items() if "drop" in option and isinstance(rate, float)}
    )
    if name:
        return classifier.from_pretrained(name, config=config, ignore_mismatched_sizes=True)
    return classifier.from_config(config)


def _word_tokenizer(texts: list[list[str]]) -> Any:
    """One token for each word that occurs twice in the texts, made without any download."""
    words = Tokenizer(models.WordLevel(unk_token=_SPECIAL["unk_token"]))
    words.normalizer = normalizers.BertNormalizer()
    words.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    special = [*_SPECIAL.values()]
    learner = trainers.WordLevelTrainer(vocab_size=8000, min_frequency=2, special_tokens=special, show_progress=False)
    words.train_from_iterator((text for column in texts for text in column), learner)
    marks = [(mark, words.token_to_id(mark)) for mark in ("[CLS]", "[SEP]")]
    words.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", marks)
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=names, **_SPECIAL)
