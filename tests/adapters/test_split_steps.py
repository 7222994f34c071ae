"""Under `attach`, "split" cuts a step as far as that pays, and the step keeps its update."""

import numpy as np
import pytest
import samples
import torch
import transformers
from paddings import logged_padding, padding_in
from toys import Recorder, named_rows, names_in
from trainer_runs import tiny, trainer_of, weights_of
from unpadded_runs import inputs_of

import fastbatch as fb

pytestmark = pytest.mark.filterwarnings("error:fastbatch")
# A model whose tokens cost enough for a step to be worth cutting.
WIDE = {"vocab_size": 201, "hidden_size": 128, "intermediate_size": 512, "initializer_range": 0.02}


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_split_cuts_a_step_only_where_that_pays(tmp_path, attached, two_threads):
    lengths = samples.seeded_lengths("Banking77")[::8]
    rows = [{"input_ids": [5] * n, "labels": 0} for n in lengths]
    model = transformers.AutoModelForSequenceClassification.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def passes(batch_size, **options):
        trainer = trainer_of(tmp_path, model, rows, per_device_train_batch_size=batch_size)
        batches, line = attached(trainer, strategy="split", **options)
        assert logged_padding(line) == padding_in(batches)
        return len(batches) / -(-len(rows) // batch_size)

    assert passes(4) < 1.1
    assert passes(8) < 2
    assert 2.5 < passes(64) < passes(128)
    assert passes(8, micro_batches=4) == pytest.approx(4, abs=0.02)


def test_steps_that_are_cut_unequally_keep_their_rows_and_update(tmp_path, two_threads):
    def run(strategy):
        rows, model = named_rows(200, longest=100), tiny("ForSequenceClassification", num_labels=3, **WIDE)
        arguments = {"per_device_train_batch_size": 12, "num_train_epochs": 1, "learning_rate": 0.001}
        trainer = trainer_of(tmp_path, model, rows, **arguments)
        fb.attach(trainer, strategy=strategy)
        with inputs_of(model, lambda _, batch: (trainer.state.global_step, names_in(batch))) as seen:
            trainer.train()
        return weights_of(model), [[rows for at, rows in seen if at == step] for step in range(17)]

    (expected, steps), (found, pieces) = run("random"), run("split")
    torch.testing.assert_close(found, expected)
    assert [sorted(np.concatenate(own)) for own in pieces] == [sorted(own) for (own,) in steps]
    assert len(set(map(len, pieces))) > 1


def test_the_line_says_when_split_cuts_nothing(tmp_path, attached):
    assert "No step is large enough" in attached(trainer_of(tmp_path, Recorder(), named_rows(30)), strategy="split")[1]
