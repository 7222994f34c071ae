"""Through Trainer, on CUDA where there is one."""

import time
from functools import partial

import numpy as np
import pytest
import sets
import transformers
from datasets import Dataset
from models import bert, classification_set, minilm, quiet_trainer, renumbered, wait_for_device

import fastbatch as fb

ROWS = 768


@pytest.fixture(scope="module")
def qnli():
    data, vocabulary, labels = classification_set(["pairs/qnli_dev.tsv"], ["question", "sentence"], "label")
    return data, lambda: bert(vocabulary, labels, layers=2, width=256)


@pytest.fixture(scope="module")
def stock_collator():
    return transformers.DataCollatorWithPadding(
        transformers.AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")
    )


def train(trainer):
    result = trainer.train()
    wait_for_device()
    return result


@pytest.mark.parametrize("contender", ["fastbatch", "stock Trainer"])
def test_predict(timed, qnli, stock_collator, contender):
    data, make_model = qnli
    ours = contender == "fastbatch"
    trainer = quiet_trainer(
        make_model(), None, fb.Collator(pad_token_id=0) if ours else stock_collator, per_device_eval_batch_size=64
    )
    expected = trainer.predict(data.select(range(256))).predictions
    if ours:
        fb.attach(trainer)
    found = timed("predict on QNLI", contender, lambda: trainer.predict(data), 1).predictions
    assert len(found) == len(data)
    np.testing.assert_allclose(found[:256], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("race", "contender"),
    [("uniform", name) for name in ("fastbatch", "padded to 256", "random", "group_by_length")]
    + [("split", "fastbatch"), ("split", "random")],
)
@pytest.mark.usefixtures("in_turns")
def test_train(timed, qnli, stock_collator, race, contender):
    """The peers of "uniform" are the stock Trainer's. That of "split" is our "random", which has the same steps."""
    data, make_model = qnli
    ours = contender == "fastbatch" or race == "split"
    collator = fb.Collator(pad_token_id=0) if ours else stock_collator
    if contender == "padded to 256":
        collator = transformers.DataCollatorWithPadding(stock_collator.tokenizer, "max_length", 256)
    trainer = quiet_trainer(
        make_model(),
        data.select(range(ROWS)),
        collator,
        per_device_train_batch_size=64,
        num_train_epochs=1,
        train_sampling_strategy="group_by_length" if contender == "group_by_length" else "random",
    )
    if ours:
        fb.attach(trainer, strategy=race if contender == "fastbatch" else "random")
    result = timed(f"train on QNLI, {race}", contender, lambda: train(trainer), 1)
    assert result.global_step == ROWS // 64
    assert result.training_loss == pytest.approx(np.log(2), abs=0.05)


@pytest.mark.parametrize("batch_size", [4, 8, 16, 32, 64, 128])
def test_split_at_every_batch_size(raced, note, batch_size):
    """The pretrained MiniLM on Banking77, whose short rows make a pass's fixed cost count most."""
    data, _, labels = classification_set(["single/banking77_train.csv"], ["text"], "category")
    steps, losses, passes = max(192 // batch_size, 3), {}, {}

    def prepare(strategy, part):
        rows = data.shuffle(seed=part).select(range(steps * batch_size))
        model = minilm(labels, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        arguments = {"per_device_train_batch_size": batch_size, "num_train_epochs": 1}
        trainer = quiet_trainer(model, rows, fb.Collator(pad_token_id=0), **arguments)
        fb.attach(trainer, strategy=strategy)
        passes[strategy] = sum(len(draw) if isinstance(draw, list) else 1 for draw in trainer.get_train_dataloader())
        return lambda: losses.update({strategy: train(trainer).training_loss})

    race = f"split where it pays: MiniLM on Banking77, {batch_size}"
    raced(race, {"fastbatch": partial(prepare, "split"), "random": partial(prepare, "random")}, 3)
    assert losses["split"] == pytest.approx(losses["random"], rel=1e-4)
    note(race, "passes a step", passes["split"] / steps)


@pytest.mark.parametrize("method", ["random", "uniform", "packing"])
def test_causal_tokens_per_second(note, method):
    """About 2,000 real tokens a step for each."""
    texts = [row["prompt"] + row["output"] for row in sets.read_rows("instruct/dolly_dev.jsonl")[:400]]
    ids, vocabulary = renumbered(
        transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")(texts)["input_ids"]
    )
    table = fb.Table(Dataset.from_dict({"input_ids": ids})).split(512)
    transformers.set_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, **sizes))
    packs = method == "packing"
    collator = fb.PackingCollator(model=model, capacity=512) if packs else fb.CausalLMCollator(pad_token_id=0)
    trainer = quiet_trainer(
        model, table, collator, per_device_train_batch_size=4 if packs else 14, num_train_epochs=1, learning_rate=3e-3
    )
    fb.attach(trainer, **{} if packs else {"strategy": method})
    start = time.perf_counter()
    assert train(trainer).training_loss < np.log(vocabulary) - 1
    note(
        "train a causal model on Dolly",
        f"real tokens a second, {method}",
        round(fb.lengths_of(table).sum() / (time.perf_counter() - start)),
    )
