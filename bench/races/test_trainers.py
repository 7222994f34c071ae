"""TRL and sentence-transformers, with and without `fb.attach(trainer)`, whose call is timed too."""

from functools import partial

import pytest
import sentence_transformers as st
import sets
import torch
import trl
from datasets import Dataset
from races import prefix_sets
from races.models import MINILM, NO_DROPOUT, QUIET, dolly_rows, dolly_tokenizer, small_llama, training
from results import OURS
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import fastbatch as fb

pytestmark = pytest.mark.timeout(1800)
# TRL's own are bfloat16 and gradient checkpointing.
PLAIN = {"bf16": False, "gradient_checkpointing": False, "num_train_epochs": 1, **QUIET}


@pytest.fixture(autouse=True)
def head_as_on_a_gpu(monkeypatch):
    """TRL's head scores only the labelled places there, but all places on a CPU."""
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda _: True)


@pytest.fixture
def race(raced):
    """The trainers must agree on a figure of their logs."""

    def run(name, make, peer, others=None, figure="train_loss"):
        contenders = {OURS: training(make, "unpadded"), peer: training(make, None)}
        contenders |= {other: training(make_other, None) for other, make_other in (others or {}).items()}
        states = raced(name, contenders, 3, prepared=True).values()
        figures = [[entry[figure] for entry in state.log_history if figure in entry] for state in states]
        assert figures[0] and all(other == pytest.approx(figures[0], rel=2e-3) for other in figures)

    return run


def test_sft(race):
    """At a learning rate of 0, so that the losses can be compared. A step of packs has about the others' tokens."""
    texts = [row["prompt"] + row["output"] for row in dolly_rows(48)]
    data = Dataset.from_dict(dict(dolly_tokenizer()(texts, truncation=True, max_length=512)))

    def trainer(**changes):
        sizes = {"per_device_train_batch_size": 8, "max_length": 512} | changes
        args = trl.SFTConfig(learning_rate=0.0, **sizes, **PLAIN)
        return trl.SFTTrainer(small_llama(), args, train_dataset=data, processing_class=dolly_tokenizer())

    others = {
        "TRL's padding_free": partial(trainer, padding_free=True, max_length=None),
        "TRL's packing": partial(trainer, packing=True, per_device_train_batch_size=2),
    }
    race("SFT on Dolly", trainer, "stock SFTTrainer", others)


def wider_llama():
    model = small_llama(2, 512)
    model.config.max_position_embeddings = 8192
    return model


def test_dpo(race):
    pairs, tokenizer = prefix_sets.pairs()[::13][:16], prefix_sets.tokenizer()
    data = Dataset.from_list([{"prompt": a[0], "chosen": a[1], "rejected": b[1]} for a, b in pairs])

    def trainer():
        args = trl.DPOConfig(learning_rate=1e-5, per_device_train_batch_size=4, **PLAIN)
        return trl.DPOTrainer(wider_llama(), wider_llama(), args, train_dataset=data, processing_class=tokenizer)

    race("DPO on OpenAssistant", trainer, "stock DPOTrainer")


def lengths(completions, **_):
    return [*map(len, completions)]


@pytest.mark.parametrize("examples", [0, 4])
def test_grpos_update(race, examples):
    """Stored answers stand in for generation."""
    tokenizer, groups = prefix_sets.tokenizer(), prefix_sets.groups(examples)[: 4 if examples else 16]
    answers = {rows[0][0]: [tokenizer.encode(text) for _, text in rows] for rows in groups}
    data = Dataset.from_dict({"prompt": [rows[0][0] for rows in groups]})

    def rollouts(prompts, _):
        stored = [answers[prompt][i % 4] for i, prompt in enumerate(prompts)]
        return {"prompt_ids": tokenizer(prompts)["input_ids"], "completion_ids": stored, "logprobs": None}

    def trainer():
        sizes = {"num_generations": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}
        args = trl.GRPOConfig(max_completion_length=1024, logging_steps=1, **sizes, **PLAIN)
        made = trl.GRPOTrainer(wider_llama(), lengths, args, train_dataset=data, processing_class=tokenizer)
        made.rollout_func = rollouts
        return made

    name = "the same after four worked examples" if examples else "GRPO's update on GSM8K"
    race(name, trainer, "stock GRPOTrainer", figure="grad_norm")


def test_training_embeddings(race):
    """The pretrained model, with in-batch negatives. Without dropout, so that the losses are equal."""
    rows = [row for row in sets.read_rows("pairs/qnli_dev.tsv") if row["label"] == "entailment"]
    data = Dataset.from_list([{"anchor": row["question"], "positive": row["sentence"]} for row in rows])
    data = data.shuffle(seed=0).select(range(32 * 5))

    def trainer():
        model = st.SentenceTransformer(MINILM, config_kwargs=NO_DROPOUT)
        args = st.SentenceTransformerTrainingArguments(per_device_train_batch_size=32, num_train_epochs=1, **QUIET)
        return st.SentenceTransformerTrainer(model, args, data, loss=MultipleNegativesRankingLoss(model))

    race("embeddings on QNLI", trainer, "stock SentenceTransformerTrainer")


def test_embedding_texts(raced):
    """Both start from raw text, at batch 32. It is forced, as our own code gets each token's embedding too."""
    texts = [row["sentence"] for row in sets.read_rows("pairs/qnli_dev.tsv")][:800]
    stock, ours = st.SentenceTransformer(MINILM).eval(), fb.unpad(st.SentenceTransformer(MINILM).eval(), force=True)

    def embedded():
        return fb.apply(lambda batch: ours(batch)["sentence_embedding"], texts, ours.preprocess, device=ours.device)

    works = {OURS: embedded, "SentenceTransformer.encode": lambda: torch.from_numpy(stock.encode(texts))}
    torch.testing.assert_close(*raced("fb.apply on 800 of QNLI's texts", works, 3).values())
