"""How planned batches are weighted, under trainers and wrappers that have their own say."""

import pytest
import torch
import transformers
from data_parallel import on_two_devices, use_two_devices
from same_runs import ScaledByHand, run_of
from torch.nn.functional import cross_entropy
from trainer_runs import TASKS, VERSION_5, summed_loss, task_rows, trainer_of, weights_of

import fastbatch as fb

SPLIT = {"strategy": "split", "micro_batches": 5}
PLANS = [{"strategy": "uniform"}, {"balance_ranks": True}, SPLIT]


def one_step(folder, task, accumulated=4, **arguments):
    sizes = {"per_device_train_batch_size": 16 // accumulated, "gradient_accumulation_steps": accumulated}
    model = TASKS[task]()
    model.config.use_cache = False
    return trainer_of(folder, model, task_rows(task, 16), num_train_epochs=1, **sizes | arguments)


def agree(found, expected):
    return (found - expected).norm() < 1e-5 * expected.norm()


class ScaledByItems(transformers.Trainer):
    loss_is_scaled_for_ga = True

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return cross_entropy(model(**inputs).logits, inputs["labels"], reduction="sum") / num_items_in_batch


class ScaledByTheStep(ScaledByItems):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss / self.current_gradient_accumulation_steps


@pytest.mark.skipif(not VERSION_5, reason="transformers 4 has no loss_is_scaled_for_ga")
@pytest.mark.parametrize("options", PLANS, ids=str)
@pytest.mark.parametrize("kind", [ScaledByHand, ScaledByItems, ScaledByTheStep])
def test_a_loss_that_is_scaled_for_accumulation_is_not_scaled_again(tmp_path, kind, options):
    found, expected = (run_of(one_step(tmp_path, "classification", kind=kind), options=o) for o in (options, None))
    assert agree(found[0], expected[0])
    assert found[2][-1]["train_loss"] == pytest.approx(expected[2][-1]["train_loss"], rel=1e-5)


@pytest.mark.parametrize("options", PLANS, ids=str)
@pytest.mark.parametrize(("task", "function"), [("causal", None), ("classification", summed_loss)])
def test_under_data_parallel_a_step_is_the_mean_over_its_labels(tmp_path, monkeypatch, task, function, options):
    extras = {"compute_loss_func": function}
    expected = run_of(one_step(tmp_path, task, 1, extras=extras))[0]
    use_two_devices(monkeypatch)
    trainer = on_two_devices(one_step(tmp_path, task, 2, extras=extras, per_device_train_batch_size=4))
    assert agree(run_of(trainer, options=options)[0], expected)


def zeroing_labels(trainer):
    step = trainer.training_step
    trainer.training_step = lambda model, inputs, *more: step(model, {**inputs, "labels": torch.zeros(4).long()}, *more)
    return trainer


@pytest.mark.parametrize("options", [{}, {"strategy": "uniform"}, {"balance_ranks": True}], ids=str)
def test_training_step_trains_on_the_batch_that_it_is_given(tmp_path, options):
    stock, ours = (one_step(tmp_path, "classification", learning_rate=0.1) for _ in range(2))
    stock.model_accepts_loss_kwargs = ours.model_accepts_loss_kwargs = False
    fb.attach(ours, **options)
    zeroing_labels(stock).train(), zeroing_labels(ours).train()
    torch.testing.assert_close(weights_of(ours.model), weights_of(stock.model))


def test_a_changed_batch_that_stands_for_several_is_refused(tmp_path):
    fb.attach(trainer := one_step(tmp_path, "classification", 1), **SPLIT)
    with pytest.raises(ValueError, match="in a subclass's training_step instead"):
        zeroing_labels(trainer).train()
