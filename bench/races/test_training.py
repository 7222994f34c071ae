"""Through Trainer, on CUDA where there is one. A round is a short run, with its call of `attach`."""

from functools import partial

import numpy as np
import pytest
import transformers
from races.models import MINILM, NO_DROPOUT, minilm, quiet_trainer, tokenized_set, training
from results import OURS

import fastbatch as fb

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MINILM)


@pytest.fixture(scope="module")
def banking(tokenizer):
    return tokenized_set("Banking77", tokenizer).shuffle(seed=0).flatten_indices()


def trainer_of(data, collator, batch_size, **changes):
    arguments = {"per_device_train_batch_size": batch_size, "num_train_epochs": 1}
    return quiet_trainer(minilm(77, **changes), data, collator, **arguments)


@pytest.mark.parametrize(("batch_size", "steps"), [(32, 30), (8, 40)])
def test_minilm_on_banking77(raced, tokenizer, banking, batch_size, steps):
    """The pretrained model as it comes, with its dropout, under AdamW."""
    data = banking.select(range(batch_size * steps))
    make = partial(trainer_of, data, transformers.DataCollatorWithPadding(tokenizer), batch_size)
    contenders = {OURS: training(make, "unpadded"), "stock Trainer": training(make, None)}
    contenders |= {'`strategy="uniform"`': training(make, "uniform")} if batch_size == 32 else {}
    states = raced(f"MiniLM on Banking77, batch {batch_size}", contenders, 3, prepared=True).values()
    assert {state.global_step for state in states} == {steps}
    losses = [state.log_history[-1]["train_loss"] for state in states]
    assert losses == pytest.approx([losses[0]] * len(losses), rel=0.01)


@pytest.mark.parametrize("batch_size", [8, 32, 128])
def test_split(raced, tokenizer, banking, batch_size):
    """Banking77's short rows make a pass's fixed cost count most. The peer is our "random", with the same steps."""
    data = banking.select(range(max(64, 2 * batch_size)))

    def make():
        trainer = trainer_of(data, fb.Collator(tokenizer), batch_size, num_hidden_layers=3, **NO_DROPOUT)
        # "split" is for a model that keeps its padding, as one with a hook of the user's own does.
        trainer.model.bert.encoder.layer[0].register_forward_hook(lambda *_: None)
        return trainer

    contenders = {OURS: training(make, "split"), '`"random"`': training(make, "random")}
    with pytest.warns(UserWarning, match="keeps its padding"):
        ours, theirs = raced(f'`"split"` on Banking77, batch {batch_size}', contenders, 5, prepared=True).values()
    assert ours.log_history[-1]["train_loss"] == pytest.approx(theirs.log_history[-1]["train_loss"], rel=1e-4)


def test_predict(raced, tokenizer):
    data, collator = (
        tokenized_set("QNLI", tokenizer).select(range(512)),
        transformers.DataCollatorWithPadding(tokenizer),
    )
    ours, stock = (
        quiet_trainer(minilm(num_hidden_layers=3), None, collator, per_device_eval_batch_size=32) for _ in range(2)
    )
    fb.attach(ours)
    works = {OURS: partial(ours.predict, data), "stock Trainer": partial(stock.predict, data)}
    np.testing.assert_allclose(*(own.predictions for own in raced("`predict` on QNLI", works, 3).values()), atol=1e-5)
