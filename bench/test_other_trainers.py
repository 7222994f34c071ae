"""TRL and sentence-transformers, stock and unpadded. The call of `attach` is timed too."""

from functools import partial
from itertools import pairwise

import pytest
import sentence_transformers as st
import sets
import torch
import trl
from datasets import Dataset
from models import MINILM, NO_DROPOUT, QUIET, dolly_rows, dolly_tokenizer, small_llama, training
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import fastbatch as fb

pytestmark = pytest.mark.timeout(1800)
# TRL's own are bfloat16 and gradient checkpointing.
PLAIN = {"bf16": False, "gradient_checkpointing": False, "num_train_epochs": 1, **QUIET}


def race_to_equal_losses(raced, race, make_trainer, peer, others=None):
    contenders = {"fastbatch": training(make_trainer, "unpadded"), peer: training(make_trainer, None)}
    contenders |= {name: training(make, None) for name, make in (others or {}).items()}
    losses = [own.log_history[-1]["train_loss"] for own in raced(race, contenders, 3, prepared=True).values()]
    assert losses == pytest.approx([losses[0]] * len(losses), rel=1e-3)


def test_sft_trainer_on_dolly(raced):
    """At a learning rate of 0, so that the losses can be compared. A step of packs has about the others' tokens."""
    texts = [row["prompt"] + row["output"] for row in dolly_rows(48)]
    data = Dataset.from_dict(dict(dolly_tokenizer()(texts, truncation=True, max_length=512)))

    def trainer(**changes):
        settings = trl.SFTConfig(
            learning_rate=0.0, **{"per_device_train_batch_size": 8, "max_length": 512} | changes, **PLAIN
        )
        return trl.SFTTrainer(small_llama(), settings, train_dataset=data, processing_class=dolly_tokenizer())

    others = {
        "its padding_free": partial(trainer, padding_free=True, max_length=None),
        "its packing": partial(trainer, packing=True, per_device_train_batch_size=2),
    }
    race_to_equal_losses(raced, '"unpadded" SFT on Dolly, 8', trainer, "stock SFTTrainer", others)


def test_sentence_transformers_on_qnli(raced):
    """The pretrained model, with in-batch negatives, under AdamW. Without dropout, so that the losses are equal."""
    rows = [row for row in sets.read_rows("pairs/qnli_dev.tsv") if row["label"] == "entailment"]
    data = Dataset.from_list([{"anchor": row["question"], "positive": row["sentence"]} for row in rows])
    data = data.shuffle(seed=0).select(range(32 * 5))

    def trainer():
        model = st.SentenceTransformer(MINILM, config_kwargs=NO_DROPOUT)
        args = st.SentenceTransformerTrainingArguments(per_device_train_batch_size=32, num_train_epochs=1, **QUIET)
        return st.SentenceTransformerTrainer(model, args, data, loss=MultipleNegativesRankingLoss(model))

    race_to_equal_losses(raced, '"unpadded" MiniLM on QNLI pairs, 32', trainer, "stock SentenceTransformerTrainer")


def test_dpo_on_dolly(raced):
    """A row's own answer is the chosen one, and the next row's the rejected one."""
    pairs = pairwise(dolly_rows(25))
    data = Dataset.from_list(
        [{"prompt": a["prompt"], "chosen": a["output"], "rejected": b["output"]} for a, b in pairs]
    )

    def trainer():
        args = trl.DPOConfig(learning_rate=1e-4, per_device_train_batch_size=8, max_length=512, **PLAIN)
        return trl.DPOTrainer(
            small_llama(), small_llama(), args, train_dataset=data, processing_class=dolly_tokenizer()
        )

    race_to_equal_losses(raced, '"unpadded" DPO on Dolly, 8', trainer, "stock DPOTrainer")


@pytest.mark.parametrize(
    ("name", "path", "column"),
    [("QNLI", "pairs/qnli_dev.tsv", "sentence"), ("Banking77", "single/banking77_train.csv", "text")],
)
def test_embedding(raced, name, path, column):
    """Both start from raw text, at batch 32."""
    texts = [row[column] for row in sets.read_rows(path)][:800]
    stock, ours = st.SentenceTransformer(MINILM).eval(), fb.unpad(st.SentenceTransformer(MINILM).eval())

    def embedded():
        return fb.apply(lambda batch: ours(batch)["sentence_embedding"], texts, ours.preprocess, device=ours.device)

    works = {"fastbatch": embedded, "SentenceTransformer.encode": lambda: torch.from_numpy(stock.encode(texts))}
    torch.testing.assert_close(*raced(f"embed: {name}", works, 3).values())
