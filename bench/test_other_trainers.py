"""sentence-transformers and TRL's preference training, stock and unpadded. The time includes `attach`."""

import tempfile
from functools import partial
from itertools import pairwise

import pytest
import sentence_transformers as st
import sets
import torch
import transformers
import trl
from datasets import Dataset
from models import MINILM, small_llama, training
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import fastbatch as fb

pytestmark = pytest.mark.timeout(1800)
QUIET = {
    "output_dir": tempfile.gettempdir(),
    "num_train_epochs": 1,
    "dataloader_pin_memory": torch.cuda.is_available(),
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}


def losses_of(raced, race, peer, make_trainer):
    """Races the stock trainer against the unpadded one, and gives each run's loss."""

    def quiet():
        trainer = make_trainer()
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    results = []
    contenders = {"fastbatch": "unpadded", peer: None}
    raced(race, {name: partial(training, quiet, own, results) for name, own in contenders.items()}, rounds=3)
    return [result.training_loss for result, _ in results]


def test_sentence_transformers_on_qnli(raced):
    """The pretrained model, with in-batch negatives, under AdamW. Without dropout, so that the losses are equal."""
    rows = [row for row in sets.read_rows("pairs/qnli_dev.tsv") if row["label"] == "entailment"]
    data = Dataset.from_list([{"anchor": row["question"], "positive": row["sentence"]} for row in rows])
    data = data.shuffle(seed=0).select(range(32 * 20))

    def trainer():
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        model = st.SentenceTransformer(MINILM, config_kwargs=no_dropout)
        args = st.SentenceTransformerTrainingArguments(per_device_train_batch_size=32, **QUIET)
        return st.SentenceTransformerTrainer(model, args, data, loss=MultipleNegativesRankingLoss(model))

    losses = losses_of(raced, "MiniLM on QNLI's pairs, 32", "stock SentenceTransformerTrainer", trainer)
    assert losses == pytest.approx([losses[0]] * len(losses), rel=1e-3)


def test_dpo_on_dolly(raced):
    """A row's own answer is the chosen one, and the next row's the rejected one."""
    rows = sets.read_rows("instruct/dolly_dev.jsonl")
    gpt2 = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")
    tokenizer = gpt2.train_new_from_iterator([row["prompt"] + row["output"] for row in rows], 8000)
    pairs = pairwise(rows[:97])
    data = Dataset.from_list(
        [{"prompt": a["prompt"], "chosen": a["output"], "rejected": b["output"]} for a, b in pairs]
    )

    def trainer():
        sizes = {"per_device_train_batch_size": 8, "max_length": 512}
        args = trl.DPOConfig(bf16=False, gradient_checkpointing=False, learning_rate=1e-4, **sizes, **QUIET)
        return trl.DPOTrainer(small_llama(), small_llama(), args, train_dataset=data, processing_class=tokenizer)

    losses = losses_of(raced, "DPO on Dolly, 8", "stock DPOTrainer", trainer)
    assert losses == pytest.approx([losses[0]] * len(losses), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "path", "column"),
    [("QNLI", "pairs/qnli_dev.tsv", "sentence"), ("Banking77", "single/banking77_train.csv", "text")],
)
def test_embedding(raced, name, path, column):
    """Both start from raw text, at batch 32."""
    texts, found = [row[column] for row in sets.read_rows(path)][:2000], {}
    stock, ours = st.SentenceTransformer(MINILM).eval(), fb.unpad(st.SentenceTransformer(MINILM).eval())

    def embedded():
        return fb.apply(lambda batch: ours(batch)["sentence_embedding"], texts, ours.preprocess, device=ours.device)

    works = {"fastbatch": embedded, "SentenceTransformer.encode": lambda: torch.from_numpy(stock.encode(texts))}
    raced(f"embed: {name}", {who: lambda _, who=who: lambda: found.update({who: works[who]()}) for who in works}, 5)
    torch.testing.assert_close(*found.values())
