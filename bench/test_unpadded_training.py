"""strategy="unpadded" through Trainer and SFTTrainer, on CUDA where there is one. The time includes `attach`."""

import tempfile
from functools import partial
from itertools import cycle

import numpy as np
import pytest
import sets
import torch
import transformers
from datasets import Dataset
from models import MINILM, minilm, quiet_trainer, renumbered, small_llama, training

import fastbatch as fb

pytestmark = pytest.mark.timeout(1200)


@pytest.mark.parametrize(("batch_size", "steps"), [(32, 100), (8, 120)])
def test_minilm_on_banking77(raced, batch_size, steps):
    """The pretrained model as it comes, with its dropout, under AdamW."""
    rows = sets.read_rows("single/banking77_train.csv")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    classes, labels = np.unique([row["category"] for row in rows], return_inverse=True)
    data = Dataset.from_dict({**tokenizer([row["text"] for row in rows]), "labels": labels})
    data = data.shuffle(seed=0).select(range(batch_size * steps)).flatten_indices()

    def trainer_with(collator):
        return quiet_trainer(
            minilm(len(classes)), data, collator, per_device_train_batch_size=batch_size, num_train_epochs=1
        )

    ours, stock = (
        partial(trainer_with, kind(tokenizer)) for kind in (fb.Collator, transformers.DataCollatorWithPadding)
    )
    results = []
    contenders = {"fastbatch": (ours, "unpadded"), "stock Trainer": (stock, None), '"uniform"': (ours, "uniform")}
    race = {name: partial(training, *contender, results) for name, contender in contenders.items()}
    raced(f"train MiniLM on Banking77, {batch_size}", race, rounds=3)
    for result, _ in results:
        assert result.global_step == steps
        assert result.training_loss == pytest.approx(results[0][0].training_loss, rel=0.01)


def test_sft_trainer_on_dolly(raced):
    """At a learning rate of 0, so that the losses can be compared. A step of packs has about the others' tokens."""
    import trl

    texts = [row["prompt"] + row["output"] for row in sets.read_rows("instruct/dolly_dev.jsonl")[:256]]
    tokenized = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")(
        texts, truncation=True, max_length=512
    )
    ids, vocabulary = renumbered(tokenized["input_ids"])
    data, pads_with_0 = Dataset.from_dict({"input_ids": ids}), transformers.AutoTokenizer.from_pretrained(MINILM)

    def trainer_with(**changes):
        arguments = {"per_device_train_batch_size": 8, "max_length": 512} | changes
        settings = trl.SFTConfig(
            tempfile.gettempdir(),
            num_train_epochs=1,
            learning_rate=0.0,
            bf16=False,
            gradient_checkpointing=False,
            dataloader_pin_memory=torch.cuda.is_available(),
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **arguments,
        )
        trainer = trl.SFTTrainer(small_llama(vocabulary), settings, train_dataset=data, processing_class=pads_with_0)
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    contenders = {
        "fastbatch": (trainer_with, "unpadded"),
        "stock SFTTrainer": (trainer_with, None),
        "its padding_free": (partial(trainer_with, padding_free=True, max_length=None), None),
        "its packing": (partial(trainer_with, packing=True, per_device_train_batch_size=2), None),
    }
    results = []
    race = {name: partial(training, *contender, results) for name, contender in contenders.items()}
    raced("SFTTrainer on Dolly", race, rounds=3)
    for name, (result, state) in zip(cycle(contenders), results):
        # TRL's count is higher for packs.
        extra = float(state.log_history[-1]["num_tokens"]) / sum(map(len, ids)) - 1
        assert 0 <= extra <= (0.02 if name == "its packing" else 0)
        assert result.training_loss == pytest.approx(results[0][0].training_loss, rel=1e-3)
