"""Batches of unequal size give the gradient of random ones, or a message that says when they do not."""

import warnings

import pytest
import torch
from torch.nn.functional import cross_entropy
from toys import Recorder, Stream, named_rows, names_in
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


def error_against_a_random_batch(folder, task, function, **options):
    """The update's relative error, and the warnings."""
    ours = one_step(folder, task, function, gradient_accumulation_steps=16 if "max_tokens" in options else 1)
    theirs, before = one_step(folder, task, function), weights_of(ours.model)
    said = warnings_of(ours, force=function is not None and task != "classification", **options)
    fb.attach(theirs, strategy="random")
    fb.unpad(theirs.model, method="off")
    theirs.train()
    return (weights_of(ours.model) - weights_of(theirs.model)).norm() / (weights_of(theirs.model) - before).norm(), said


@pytest.mark.parametrize("options", UNEVEN, ids=str)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_mean_has_the_gradient_of_a_random_batch_and_a_loss_of_the_users_is_told_of(tmp_path, loss, options):
    task, function, is_mean = LOSSES[loss]
    error, said = error_against_a_random_batch(tmp_path, task, function, **options)
    assert (error < 1e-4) == is_mean
    assert ['loss_mean="rows"' in own and "grouping changes it" in own for own in said] == [True] * bool(function)


@pytest.mark.parametrize("options", UNEVEN, ids=str)
@pytest.mark.parametrize("mean", ["rows", "labels"])
def test_a_named_mean_is_weighted_so_and_nothing_is_said(tmp_path, mean, options):
    task, function, _ = LOSSES["reads logits"] if mean == "labels" else ("token classification", mean_over_rows, True)
    with logged_lines() as lines:
        error, said = error_against_a_random_batch(tmp_path, task, function, loss_mean=mean, **options)
    assert error < 1e-4 and not said
    assert not any("grouping changes it" in line for line in lines)


def test_a_named_mean_leaves_num_items_in_batch_a_count_of_labels(tmp_path):
    found = []
    for mean in ("rows", "labels"):
        fb.attach(trainer := one_step(tmp_path, "causal", None, max_steps=1), strategy="uniform", loss_mean=mean)
        found.append(trainer.train().training_loss)
    assert found[0] == pytest.approx(found[1])


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.parametrize("hold", [list, Stream])
def test_on_random_batches_a_loss_is_warned_of_once_and_only_where_they_are_weighted(tmp_path, hold, accumulated):
    arguments = {"gradient_accumulation_steps": accumulated, "max_steps": 2, "learning_rate": 0.01}
    model, rows = TASKS["token classification"](), hold(task_rows("token classification"))
    trainer = trainer_of(tmp_path, model, rows, extras={"compute_loss_func": mean_over_rows}, **arguments)
    assert len(warnings_of(trainer, strategy="random", force=True)) == accumulated - 1


def test_a_plan_that_plain_attach_finishes_keeps_its_named_mean(tmp_path):
    def trained(options, checkpoint=None):
        arguments = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
        trainer = one_step(tmp_path, "token classification", mean_over_rows, 3, **arguments)
        fb.attach(trainer, force=True, **options)
        trainer.train(checkpoint)
        return weights_of(trainer.model)

    unbroken = trained({"strategy": "random", "loss_mean": "rows"})
    torch.testing.assert_close(trained({}, str(tmp_path / "checkpoint-1")), unbroken)


@pytest.mark.parametrize("strategy", ["random", "uniform"])
def test_accumulated_batches_of_a_mean_over_rows_count_by_their_rows(tmp_path, strategy):
    ours = one_step(tmp_path, "token classification", mean_over_rows, 7, gradient_accumulation_steps=2)
    theirs = one_step(tmp_path, "token classification", mean_over_rows)
    assert not warnings_of(ours, strategy=strategy, force=True, loss_mean="rows")
    theirs.train()
    torch.testing.assert_close(weights_of(ours.model), weights_of(theirs.model))


@pytest.mark.parametrize("options", UNEVEN, ids=str)
def test_question_answering_is_warned_of_since_its_loss_reads_the_padding(tmp_path, options):
    rows = [{"input_ids": row["input_ids"], "start_positions": 0, "end_positions": 1} for row in task_rows("causal")]
    (said,) = warnings_of(trainer_of(tmp_path, tiny("ForQuestionAnswering"), rows, learning_rate=0.01), **options)
    assert '"unpadded"' in said


@pytest.mark.parametrize("has_loss", [True, False])
def test_a_routers_loss_is_warned_of(tmp_path, has_loss):
    model = tiny("ForCausalLM", "mixtral", output_router_logits=has_loss)
    said = warnings_of(trainer_of(tmp_path, model, task_rows("causal"), max_steps=1), max_tokens=70)
    assert any("with a router's loss" in own for own in said) == has_loss


def test_a_loss_of_the_users_is_warned_of_under_grouping(tmp_path):
    (said,) = warnings_of(one_step(tmp_path, "classification", summed_loss), strategy="uniform")
    assert "grouping changes it" in said
    assert not warnings_of(one_step(tmp_path, "classification", None), strategy="uniform")


@pytest.mark.parametrize("mean", [None, "rows"])
def test_evaluation_keeps_the_datasets_order_for_a_loss_that_is_unknown(tmp_path, mean):
    rows = named_rows(30)
    fb.attach(trainer := trainer_of(tmp_path, Recorder(), None), strategy="uniform", loss_mean=mean)
    order = [row for batch in trainer.get_eval_dataloader(rows) for row in names_in(batch)]
    assert (order == sorted(order)) == (mean is None)


def test_a_stock_head_is_unknown_once_it_is_changed_and_no_loss_is_run(tmp_path):
    trainer, calls = one_step(tmp_path, "causal", None), []
    trainer.model.register_forward_pre_hook(lambda *_: calls.append(1))
    for is_changed in (False, True):
        if is_changed:
            trainer.model.loss_function = lambda logits, labels, **_: cross_entropy(logits.mT, labels)
        with logged_lines() as lines:
            fb.attach(trainer, max_tokens=200)
        assert any("grouping changes it" in line for line in lines) == is_changed
    assert not calls
