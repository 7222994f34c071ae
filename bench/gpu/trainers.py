"""Builds the stock trainer of a job, set up as a contender asks."""

import tempfile
from importlib import import_module
from typing import Any

import torch
import transformers

from gpu import data, models
from gpu.jobs import Entry

_MODULES = {
    "classifier": ["transformers.trainer", "transformers.models.bert.modeling_bert"],
    "sft": ["peft", "trl.trainer.sft_trainer", "transformers.models.llama.modeling_llama"],
    "dpo": ["peft", "trl.trainer.dpo_trainer", "transformers.models.llama.modeling_llama"],
    "embeddings": ["sentence_transformers", "transformers.models.bert.modeling_bert"],
}


def import_libraries(entry: Entry) -> None:
    """Does the slow imports, so that no timing includes them."""
    for module in _MODULES[entry.job.trainer] + ["liger_kernel.transformers"] * ("liger" in entry.words):
        import_module(module)


def make_trainer(entry: Entry) -> tuple[Any, float]:
    """Returns the trainer, and the real tokens of its mean step. The steps make one epoch, unless rows are packed."""
    job, packs = entry.job, "packing" in entry.words
    batch_size = min(job.batch_size, 4) if entry.tiny else job.batch_size
    arguments = {
        "output_dir": tempfile.gettempdir(),
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "bf16": models.CUDA,
        "dataloader_pin_memory": models.CUDA,
        "max_steps": entry.steps,
        "learning_rate": 1e-5,
        "per_device_train_batch_size": 1 if packs else batch_size,
        "gradient_accumulation_steps": 1 if packs else job.accumulation,
        "gradient_checkpointing": job.trainer in ("sft", "dpo"),
        "use_liger_kernel": "liger" in entry.words,
        "torch_compile": "compile" in entry.words,
    }
    # Packs are full only if there are many rows to choose from.
    rows = entry.steps * batch_size * job.accumulation * (8 if packs else 1)
    lengths = data.lengths_of_columns(job.data, rows, entry.tiny)
    transformers.set_seed(0)
    torch.backends.cuda.enable_cudnn_sdp("nocudnn" not in entry.words)
    make = {"classifier": _classifier, "sft": _sft, "dpo": _dpo, "embeddings": _embeddings}[job.trainer]
    trainer = make(entry, lengths, arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    steps_in_epoch = len(trainer.train_dataset) if packs else entry.steps
    return trainer, data.real_tokens(lengths) / steps_in_epoch


def _classifier(entry: Entry, lengths: dict[str, Any], arguments: dict[str, Any]) -> Any:
    rows = data.token_columns(lengths)["input_ids"]
    return transformers.Trainer(
        models.bert(entry, transformers.AutoModelForSequenceClassification),
        transformers.TrainingArguments(**arguments),
        train_dataset=[{"input_ids": row, "attention_mask": [1] * len(row), "label": row[0] % 2} for row in rows],
        data_collator=transformers.DataCollatorWithPadding(data.make_tokenizer()),
    )


def _sft(entry: Entry, lengths: dict[str, Any], arguments: dict[str, Any]) -> Any:
    import datasets
    import trl

    model = models.llama_with_lora(entry)
    if "padding_free" in entry.words:
        config = trl.SFTConfig(padding_free=True, max_length=None, **arguments)
    else:
        max_length = data.MAX_LENGTH // 8 if entry.tiny else data.MAX_LENGTH
        config = trl.SFTConfig(packing="packing" in entry.words, max_length=max_length, **arguments)
    if entry.words & {"padding_free", "packing"} and models.CUDA and "unsloth" not in entry.words:
        models.use_flash_by_positions(model)
    dataset = datasets.Dataset.from_dict(data.token_columns(lengths))
    return trl.SFTTrainer(model=model, args=config, train_dataset=dataset, processing_class=data.make_tokenizer())


def _dpo(entry: Entry, lengths: dict[str, Any], arguments: dict[str, Any]) -> Any:
    import datasets
    import trl

    return trl.DPOTrainer(
        models.llama_with_lora(entry),
        args=trl.DPOConfig(max_length=data.MAX_LENGTH, **arguments),
        train_dataset=datasets.Dataset.from_dict(data.text_columns(lengths)),
        processing_class=data.make_tokenizer(),
    )


def _embeddings(entry: Entry, lengths: dict[str, Any], arguments: dict[str, Any]) -> Any:
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    with tempfile.TemporaryDirectory() as folder:
        models.bert(entry, transformers.AutoModel).save_pretrained(folder)
        data.make_tokenizer().save_pretrained(folder)
        model = st.SentenceTransformer(folder)
    return st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments(**arguments),
        train_dataset=datasets.Dataset.from_dict(data.text_columns(lengths)),
        loss=MultipleNegativesRankingLoss(model),
    )
