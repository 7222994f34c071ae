"""Batches of unequal size give the gradient of random ones, or a warning that names the strategy that does."""

import warnings
from collections import deque

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from toys import Recorder, Stream, named_rows
from trainer_runs import TASKS, summed_loss, task_rows, tiny, trainer_of, weights_of
from unpadded_runs import LOSSES, logged_lines

import fastbatch as fb

UNEVEN = [{"strategy": "split", "micro_batches": 3}, {"max_tokens": 70}]


def mean_over_rows(outputs, labels, num_items_in_batch=None):
    losses = cross_entropy(outputs.logits.mT, labels, reduction="none")
    return (losses.sum(1) / (labels >= 0).sum(1).clamp(min=1)).mean()


def warnings_of(trainer, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fb.attach(trainer, **options)
        trainer.train()
    return [str(own.message) for own in caught if "fastbatch" in str(own.message)]


def one_step(folder, task, function, rows=14, **arguments):
    arguments = {"per_device_train_batch_size": rows, "num_train_epochs": 1, "learning_rate": 0.1} | arguments
    return trainer_of(folder, TASKS[task](), task_rows(task), extras={"compute_loss_func": function}, **arguments)


@pytest.mark.parametrize("options", UNEVEN, ids=str)
@pytest.mark.parametrize("loss", [*LOSSES, "mean over rows"])
def test_the_gradient_is_that_of_a_random_batch_or_there_is_a_warning(tmp_path, loss, options):
    task, function, is_mean = LOSSES.get(loss, ("token classification", mean_over_rows, True))
    ours = one_step(tmp_path, task, function, gradient_accumulation_steps=16 if "max_tokens" in options else 1)
    theirs, before = one_step(tmp_path, task, function), weights_of(ours.model)
    said = warnings_of(ours, force=function is not None and task != "classification", **options)
    fb.attach(theirs, strategy="random")
    fb.unpad(theirs.model, method="off")
    theirs.train()
    error = (weights_of(ours.model) - weights_of(theirs.model)).norm() / (weights_of(theirs.model) - before).norm()
    assert (error < 1e-4, len(said)) == (is_mean, not is_mean)
    assert all("is not a mean over rows or labels" in own and '"unpadded"' in own for own in said)


@pytest.mark.parametrize("strategy", ["random", "uniform"])
def test_accumulated_batches_of_a_mean_over_rows_count_by_their_rows(tmp_path, strategy):
    ours = one_step(tmp_path, "token classification", mean_over_rows, 7, gradient_accumulation_steps=2)
    theirs = one_step(tmp_path, "token classification", mean_over_rows)
    assert not warnings_of(ours, strategy=strategy, force=True)
    theirs.train()
    torch.testing.assert_close(weights_of(ours.model), weights_of(theirs.model))


@pytest.mark.parametrize("options", UNEVEN, ids=str)
def test_question_answering_is_warned_of_since_its_loss_reads_the_padding(tmp_path, options):
    rows = [{"input_ids": row["input_ids"], "start_positions": 0, "end_positions": 1} for row in task_rows("causal")]
    (said,) = warnings_of(trainer_of(tmp_path, tiny("ForQuestionAnswering"), rows, learning_rate=0.01), **options)
    assert '"unpadded"' in said


def test_a_model_without_a_backbone_is_tried_by_its_own_weights(tmp_path):
    class Summing(Recorder):
        def forward(self, input_ids, attention_mask, labels):
            return {"loss": super().forward(input_ids, attention_mask, labels)["loss"] * len(labels)}

    assert not warnings_of(trainer_of(tmp_path, Recorder(dropout=0.5), named_rows(30)), max_tokens=70)
    assert len(warnings_of(trainer_of(tmp_path, Summing(), named_rows(30)), max_tokens=70)) == 1


def test_a_loss_that_cannot_be_tried_is_trusted_only_if_it_is_a_stock_heads(tmp_path):
    masker = fb.MaskedLMCollator(pad_token_id=0, mask_token_id=1, vocab_size=60)
    masked = trainer_of(tmp_path, tiny("ForMaskedLM"), task_rows("packed"), masker, learning_rate=0.01)
    assert not warnings_of(masked, max_tokens=70)
    for function in (None, LOSSES["contrastive"][1]):
        arguments = {"extras": {"compute_loss_func": function}, "max_steps": 1}
        trainer = trainer_of(tmp_path, TASKS["classification"](), Stream(task_rows("classification")), **arguments)
        assert ["could not be shown" in own for own in warnings_of(trainer, max_tokens=70)] == [True] * bool(function)


def test_a_loss_of_the_users_is_told_of_even_where_it_seems_to_be_a_mean(tmp_path):
    with logged_lines() as lines:
        assert not warnings_of(one_step(tmp_path, "classification", summed_loss), strategy="uniform")
        assert not warnings_of(one_step(tmp_path, "classification", None), strategy="uniform")
    assert ["grouping changes it" in line for line in lines if "computed" not in line] == [False, True, False]


def test_a_models_own_class_weights_are_warned_of_under_grouping(tmp_path):
    class Weighing(Recorder):
        def forward(self, input_ids, attention_mask, labels):
            logits = super().forward(input_ids, attention_mask)["logits"]
            return {"loss": cross_entropy(logits, labels, weight=torch.tensor([1.0, 5.0, 0.2]))}

    assert len(warnings_of(trainer_of(tmp_path, Weighing(), named_rows(30)), strategy="uniform")) == 1
    assert not warnings_of(trainer_of(tmp_path, Recorder(), named_rows(30)), strategy="uniform")


def test_the_trial_makes_as_many_passes_whichever_rows_have_labels(tmp_path):
    """Ranks that share weights wait for each other in every pass, and mask their rows differently."""

    def passes(fewest_labelled_rows):
        def collator(rows):
            batch = fb.Collator(pad_token_id=0)(rows)
            return batch if len(rows) >= fewest_labelled_rows else {**batch, "labels": batch["labels"].fill_(-100)}

        extras, calls = {"compute_loss_func": LOSSES["reads logits"][1]}, []
        trainer = trainer_of(tmp_path, TASKS["causal"](), task_rows("causal"), collator, extras=extras)
        trainer.model.lm_head.register_forward_pre_hook(lambda *_: calls.append(1))
        fb.attach(trainer, max_tokens=200)
        return len(calls)

    assert passes(1) == passes(2) > 0


def test_the_trial_leaves_no_trace_on_the_trainer_or_the_collator(tmp_path):
    class WithBank(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.bank.append(self.state.global_step)
            return model(**inputs).loss

    tried, unused = (fb.MaskedLMCollator(pad_token_id=0, mask_token_id=1, vocab_size=60) for _ in range(2))
    rows = [{"input_ids": [5] * (20 + 9 * i)} for i in range(8)]
    trainer = trainer_of(tmp_path, tiny("ForMaskedLM"), rows, tried, WithBank)
    trainer.bank, state = deque(maxlen=99), torch.get_rng_state()
    with pytest.warns(UserWarning, match="could not be shown"):  # Its masks are random.
        fb.attach(trainer, strategy="uniform")
    assert not trainer.bank and torch.equal(torch.get_rng_state(), state)
    assert torch.equal(tried(rows)["labels"], unused(rows)["labels"])


def test_a_stock_head_is_not_tried_unless_it_was_changed(tmp_path):
    def weighted(logits, labels, **_):
        return cross_entropy(logits[:, :-1].mT, labels[:, 1:], weight=torch.arange(60.0))

    trainer, calls = one_step(tmp_path, "causal", None), []
    trainer.model.register_forward_pre_hook(lambda *_: calls.append(1))
    fb.attach(trainer, max_tokens=200)
    assert not calls
    trainer.model.loss_function = weighted
    assert ["is not a mean" in own for own in warnings_of(trainer, strategy="uniform", force=True)] == [True]
