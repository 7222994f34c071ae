"""Micro-batches stay apart where unknown code runs between them, and `force=True` serves no part to a wrong call."""

import itertools

import peft
import pytest
import torch
import transformers
from merged_runs import (
    ANY_STEP,
    accumulating,
    assert_apart,
    assert_merged,
    assert_one_pass_a_step,
    assert_same,
    lora,
    model_for,
    run_of,
    same_runs,
)
from torch.nn.functional import cross_entropy

import fastbatch as fb

pytestmark = pytest.mark.slow
FORCED = {"force": True, **ANY_STEP}
# The outputs are one for each row, so the user's code may read them, and only the rule for merging is at stake.
TASK = "classification"


def classifier(**changes):
    return model_for(TASK, "llama", use_cache=False, **changes)


def with_two_adapters():
    model = peft.get_peft_model(classifier(), lora())
    model.add_adapter("other", lora())
    model.base_model.set_adapter(["default", "other"])  # So that the optimizer gets the weights of both.
    return model


def plain(model, inputs, number):
    return model(**inputs).loss


def twice(model, inputs, number):
    """As R-Drop does."""
    first, second = model(**inputs), model(**inputs)
    return first.loss + 2 * second.loss + (first.logits - second.logits).square().mean()


def switches_adapters(model, inputs, number):
    model.set_adapter("other" if number % 2 else "default")
    return model(**inputs).loss


def distils_from_the_base(model, inputs, number):
    with torch.no_grad(), model.disable_adapter():
        teacher = model(**inputs).logits
    output = model(**inputs)
    return output.loss + (output.logits - teacher).square().mean()


def turns_adapters_off_at_times(model, inputs, number):
    if number % 4 == 1:
        with model.disable_adapter():
            return model(**inputs).loss.requires_grad_()
    return model(**inputs).loss


def looks_without_gradients_first(model, inputs, number):
    with torch.no_grad():
        weight = model(**inputs).loss
    return weight * model(**inputs).loss


def looks_under_autocast_first(model, inputs, number):
    if number % 4 == 0:
        with torch.autocast("cpu", torch.bfloat16):
            model(**inputs)
    return model(**inputs).loss


def looks_with_dropout_first(model, inputs, number):
    if number % 4 == 0:
        model.train()(**inputs)
    return model.eval()(**inputs).loss


def changes_the_ids(model, inputs, number):
    if number % 4 in (1, 3):
        inputs = {**inputs, "input_ids": inputs["input_ids"].where(inputs["input_ids"] != 7, 8)}
    return model(**inputs).loss


def changes_the_ids_in_place(model, inputs, number):
    if number % 4 in (1, 3):
        inputs["input_ids"][:, 1] = 3 + number
    return model(**inputs).loss


def changes_the_mask(model, inputs, number):
    mask = inputs["attention_mask"].clone()
    mask[:, 0] = number % 4 != 2
    return model(**{**inputs, "attention_mask": mask}).loss


def adds_positions(model, inputs, number):
    positions = torch.arange(inputs["input_ids"].shape[1]).expand_as(inputs["input_ids"])
    return model(**inputs, **{"position_ids": 2 * positions} if number % 4 == 2 else {}).loss


def scales_by_its_gradient(model, inputs, number):
    loss = model(**inputs).loss
    (gradient,) = torch.autograd.grad(loss, model.get_input_embeddings().weight, retain_graph=True)
    return loss / (1 + gradient.norm())


# A loss, and what makes its model.
LOSSES = {
    plain: classifier,
    twice: classifier,
    switches_adapters: with_two_adapters,
    distils_from_the_base: lambda: peft.get_peft_model(classifier(), lora()),
    turns_adapters_off_at_times: lambda: peft.get_peft_model(classifier(), lora()),
    looks_without_gradients_first: classifier,
    looks_under_autocast_first: classifier,
    looks_with_dropout_first: lambda: classifier(attention_dropout=0.5),
    changes_the_ids: classifier,
    changes_the_ids_in_place: classifier,
    changes_the_mask: classifier,
    adds_positions: classifier,
}


def with_compute_loss(folder, loss, model=None, **arguments):
    """`loss` takes the model, its inputs, and the number of the micro-batch in the run."""
    numbers = itertools.count()

    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss(model, inputs, next(numbers))

    model = model or LOSSES.get(loss, classifier)()
    return accumulating(folder, TASK, model, kind=OwnLoss, learning_rate=0.005, **arguments)


@pytest.mark.parametrize("loss", [plain, twice, switches_adapters, scales_by_its_gradient])
def test_an_own_compute_loss_keeps_them_apart(tmp_path, loss):
    ours, stock = same_runs(lambda: with_compute_loss(tmp_path, loss), **ANY_STEP)
    assert_apart(ours, stock)
    assert "compute_loss" in ours.why_apart()
    assert "force=True" in ours.why_apart()


@pytest.mark.parametrize("loss", LOSSES)
def test_with_force_a_part_goes_only_to_the_call_that_it_was_made_for(tmp_path, loss):
    ours, _ = same_runs(lambda: with_compute_loss(tmp_path, loss), **FORCED)
    assert ours.most_rows() > 2


def test_with_force_a_checkpointed_pass_is_computed_again_under_its_own_adapters(tmp_path):
    arguments = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
    ours, _ = same_runs(lambda: with_compute_loss(tmp_path, switches_adapters, **arguments), **FORCED)
    assert ours.most_rows() > 2


def test_with_force_two_calls_get_two_draws_of_dropout(tmp_path):
    differences = []

    def loss(model, inputs, number):
        first, second = model(**inputs), model(**inputs)
        differences.append(float((first.logits - second.logits).detach().norm()))
        return first.loss + second.loss

    assert run_of(with_compute_loss(tmp_path, loss, classifier(attention_dropout=0.5)), FORCED).most_rows() == 8
    assert len(differences) == 14
    assert min(differences) > 1e-3


def test_with_force_a_gradient_that_a_loss_asks_for_is_not_wrong_in_silence(tmp_path):
    with pytest.raises(RuntimeError):
        run_of(with_compute_loss(tmp_path, scales_by_its_gradient), FORCED)


class OwnStep(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model.train()(**inputs).loss
        self.accelerator.backward(loss / 4)
        return loss.detach()


def test_an_own_training_step_keeps_them_apart_unless_forced(tmp_path):
    def make():
        return accumulating(tmp_path, TASK, kind=OwnStep)

    ours, stock = same_runs(make)
    assert_apart(ours, stock)
    assert "training_step" in ours.why_apart()
    assert_merged(*same_runs(make, force=True))


@pytest.mark.parametrize("when", ["before attach", "after attach"])
@pytest.mark.parametrize("name", ["training_step", "compute_loss"])
def test_a_method_that_is_replaced_on_the_trainer_itself_keeps_them_apart(tmp_path, name, when):
    trainer = accumulating(tmp_path, TASK)
    if when == "after attach":
        fb.attach(trainer)
    method = getattr(trainer, name)
    setattr(trainer, name, lambda *arguments, **options: method(*arguments, **options))
    ours, stock = run_of(trainer, {} if when == "before attach" else None), run_of(accumulating(tmp_path, TASK))
    assert_same(ours, stock)
    assert_apart(ours, stock)
    assert name in ours.why_apart()


def test_a_subclass_with_nothing_between_micro_batches_merges(tmp_path):
    class OwnLog(transformers.Trainer):
        def log(self, logs, *arguments):
            super().log(logs | {"own": 1.0}, *arguments)

    assert_merged(*same_runs(lambda: accumulating(tmp_path, kind=OwnLog)))


class Clipping(transformers.TrainerCallback):
    def on_substep_end(self, *_, model, **__):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)


@pytest.mark.parametrize("when", ["before attach", "after attach"])
def test_clipping_in_on_substep_end_keeps_them_apart(tmp_path, when):
    ours, stock = accumulating(tmp_path), accumulating(tmp_path)
    if when == "after attach":
        fb.attach(ours)
    ours.add_callback(Clipping), stock.add_callback(Clipping)
    ours, stock = run_of(ours, {} if when == "before attach" else None), run_of(stock)
    assert_same(ours, stock)
    assert_apart(ours, stock)
    assert "on_substep_end" in ours.why_apart()


def test_with_force_on_substep_end_is_called_as_often_as_in_stock(tmp_path):
    calls = []

    class Counting(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            calls.append(state.global_step)

    assert_merged(*same_runs(lambda: accumulating(tmp_path, extras={"callbacks": [Counting]}), force=True))
    assert calls == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3] * 2


def test_an_optimizer_that_steps_in_the_backward_pass_keeps_them_apart(tmp_path):
    ours, stock = same_runs(lambda: accumulating(tmp_path, optim="lomo"))
    assert_apart(ours, stock)
    assert "backward" in ours.why_apart()


def test_hooks_that_step_each_weight_in_the_backward_pass_keep_them_apart(tmp_path):
    """That is how PyTorch's tutorial fuses the optimizer into the backward pass."""

    def step(weight):
        weight.data -= 0.02 * weight.grad
        weight.grad.zero_()

    def make():
        trainer = accumulating(tmp_path)
        for weight in trainer.model.parameters():
            weight.register_post_accumulate_grad_hook(step)
        return trainer

    ours, stock = same_runs(make)
    assert_apart(ours, stock)
    assert ours.why_apart()


def test_a_model_that_keeps_its_padding_keeps_its_micro_batches(tmp_path):
    def make():
        model = model_for()
        model.model.layers[0].register_forward_pre_hook(lambda _, args: (args[0] - args[0].mean(), *args[1:]))
        return accumulating(tmp_path, model=model)

    ours, stock = same_runs(make, **ANY_STEP)
    assert ours.tokens() == stock.tokens()


# Which micro-batches of each step are left out.
LEFT_OUT = [(0,), (1,), (3,), (2, 3), (0, 1, 2)]


@pytest.mark.parametrize("left_out", LEFT_OUT, ids=str)
def test_a_loss_that_ignores_some_outputs_loses_no_other_gradient(tmp_path, left_out):
    """Clipping shows that the gradient is whole in time."""

    def make():
        numbers = itertools.count()

        def loss(outputs, labels, num_items_in_batch):
            is_left_out = next(numbers) % 4 in left_out
            return torch.zeros((), requires_grad=True) * 1 if is_left_out else cross_entropy(outputs.logits, labels)

        arguments = {"max_grad_norm": 0.5, "learning_rate": 0.1, "max_steps": 3}
        return accumulating(tmp_path, TASK, classifier(), extras={"compute_loss_func": loss}, **arguments)

    assert_one_pass_a_step(same_runs(make, **ANY_STEP)[0])


@pytest.mark.parametrize("left_out", LEFT_OUT, ids=str)
@pytest.mark.parametrize("how", ["never calls the model", "never calls backward", "raises"])
def test_with_force_a_micro_batch_that_is_skipped_loses_no_other_gradient(tmp_path, how, left_out):
    class Skipping(transformers.Trainer):
        number = -1

        def training_step(self, model, inputs, num_items_in_batch=None):
            self.number += 1
            if self.number % 4 in left_out and how != "raises":
                return model(**inputs).loss.detach() if how == "never calls backward" else torch.zeros(())
            try:
                return super().training_step(model, inputs, num_items_in_batch)
            except torch.OutOfMemoryError:
                return torch.zeros(())

        def compute_loss(self, model, inputs, **options):
            loss = super().compute_loss(model, inputs, **options)
            if self.number % 4 in left_out:
                raise torch.OutOfMemoryError
            return loss

    arguments = {"kind": Skipping, "max_grad_norm": 0.5, "learning_rate": 0.1, "max_steps": 3}
    ours, _ = same_runs(lambda: accumulating(tmp_path, TASK, classifier(), **arguments), **FORCED)
    assert ours.most_rows() > 2 or (how, left_out) == ("never calls the model", (0, 1, 2))


def test_an_error_inside_a_step_reaches_the_user_and_leaves_nothing_behind(tmp_path):
    def run(attaches):
        numbers = itertools.count()

        def loss(outputs, labels, num_items_in_batch):
            if next(numbers) == 5:
                raise KeyError("the user's")
            return cross_entropy(outputs.logits, labels)

        trainer = accumulating(tmp_path, TASK, classifier(), extras={"compute_loss_func": loss}, learning_rate=0.005)
        if attaches:
            fb.attach(trainer, **ANY_STEP)
        with pytest.raises(KeyError, match="the user's"):
            trainer.train()
        return run_of(trainer)

    ours = run(True)
    assert_same(ours, run(False))
    assert_one_pass_a_step(ours)


def test_an_epoch_that_is_stopped_inside_a_step_keeps_that_gradient(tmp_path):
    """Trainer leaves after the step's first micro-batch, whose gradient then joins the next epoch's first step."""

    class Stopping(transformers.TrainerCallback):
        has_stopped = False

        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1 and not self.has_stopped:
                control.should_epoch_stop = self.has_stopped = True

    ours, _ = same_runs(
        lambda: accumulating(tmp_path, extras={"callbacks": [Stopping]}, num_train_epochs=2), **ANY_STEP
    )
    assert ours.most_rows() == 8


def test_no_pass_outlives_an_optimizer_step_inside_the_fetched_micro_batches(tmp_path):
    class FetchesTwoSteps(transformers.Trainer):
        def get_batch_samples(self, epoch_iterator, num_batches, device):
            return super().get_batch_samples(epoch_iterator, 2 * num_batches, device)

    ours, _ = same_runs(lambda: accumulating(tmp_path, kind=FetchesTwoSteps, max_steps=2), **ANY_STEP)
    assert ours.most_rows() <= 2
