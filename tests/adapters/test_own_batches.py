"""A trainer that has its own idea of a batch keeps it."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from torch.utils.data import DataLoader, WeightedRandomSampler
from toys import Recorder, named_rows, names_in
from trainer_runs import VERSION_5, task_rows, tiny, trainer_of, weights_of
from unpadded_runs import inputs_of

import fastbatch as fb

pytestmark = pytest.mark.filterwarnings("error:fastbatch")
ROWS = named_rows(24)
OTHERS = [
    {"strategy": "uniform"},
    {"balance_ranks": True},
    {"strategy": "unpadded", "seed": 1},
    {"strategy": "split"},
    {"max_tokens": 99},
    {"sampler": fb.BatchSampler(fb.lengths_of(ROWS), 4)},
]


class Weighted(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return WeightedRandomSampler([float(row < 3) for row in range(24)], 24)


class Grouped(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return [row for row in range(24) for _ in range(4)]


class GroupedByItsLoader(transformers.Trainer):
    def get_train_dataloader(self):
        batches = [[row] * 4 for row in range(24)]
        return DataLoader(
            self.train_dataset.remove_columns("unused"), batch_sampler=batches, collate_fn=self.data_collator
        )


def rows_trained(folder, kind, **options):
    model = tiny("ForSequenceClassification", num_labels=3)
    trainer = trainer_of(folder, model, ROWS, kind=kind, num_train_epochs=1, learning_rate=0.01)
    if options:
        fb.attach(trainer, **options)
    with inputs_of(model, lambda _, batch: names_in(batch)) as seen:
        trainer.train()
    return seen


@pytest.mark.parametrize("kind", [Weighted, Grouped, GroupedByItsLoader])
def test_unpadded_keeps_the_trainers_batches(tmp_path, kind):
    assert rows_trained(tmp_path, kind, strategy="unpadded") == rows_trained(tmp_path, kind)


@pytest.mark.parametrize("options", OTHERS)
@pytest.mark.parametrize("kind", [Weighted, Grouped, GroupedByItsLoader])
def test_a_choice_that_would_discard_them_is_refused(tmp_path, kind, options):
    trainer = trainer_of(tmp_path, Recorder(), ROWS, kind=kind)
    with pytest.raises(ValueError, match=rf"discard {kind.__name__}'s own .*fb\.attach\(trainer\) with no option"):
        fb.attach(trainer, **options)
    assert "get_train_dataloader" not in vars(trainer)


def test_a_sampler_set_on_the_trainer_or_in_its_arguments_counts_too(tmp_path):
    trainer = trainer_of(tmp_path, Recorder(), ROWS)
    fb.attach(trainer, strategy="uniform")
    fb.attach(trainer, strategy="random")
    trainer._get_train_sampler = lambda *_: range(24)
    with pytest.raises(ValueError, match="would discard"):
        trainer.train()
    order = {"train_sampling_strategy": "sequential"} if VERSION_5 else {"group_by_length": True}
    for with_sampler in (trainer, trainer_of(tmp_path, Recorder(), ROWS, **order)):
        with pytest.raises(ValueError, match="would discard"):
            fb.attach(with_sampler, strategy="uniform")


class OwnStep(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs).loss / self.args.gradient_accumulation_steps
        loss.backward()
        return loss.detach()


class OwnSamples(transformers.Trainer):
    def get_batch_samples(self, *arguments):
        batches, _ = super().get_batch_samples(*arguments)
        return [{**batch, "labels": batch["labels"] * 0} for batch in batches], None


class OwnCount(transformers.Trainer):
    def _get_num_items_in_batch(self, *_):
        return torch.tensor(7)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss / num_items_in_batch


class HandsOn(transformers.Trainer):
    def training_step(self, *arguments):
        return super().training_step(*arguments)


def stepping(folder, kind):
    arguments = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 4, "num_train_epochs": 1}
    model = tiny("ForSequenceClassification", num_labels=3)
    return trainer_of(folder, model, ROWS, kind=kind, learning_rate=0.1, **arguments)


@pytest.mark.parametrize("mean", [None, "rows"])
@pytest.mark.parametrize("kind", [OwnStep, OwnSamples, OwnCount])
def test_a_trainer_that_makes_its_own_steps_keeps_them_on_planned_batches(tmp_path, kind, mean):
    ours, theirs = stepping(tmp_path, kind), stepping(tmp_path, kind)
    with pytest.warns(UserWarning, match="taken to be a mean") if kind is OwnCount and not mean else nullcontext():
        fb.attach(ours, strategy="uniform", loss_mean=mean)
    ours.train(), theirs.train()
    torch.testing.assert_close(weights_of(ours.model), weights_of(theirs.model))


@pytest.mark.parametrize("options", [{"strategy": "split"}, {"max_tokens": 99}, {"balance_ranks": True}])
def test_its_batches_cannot_be_weighted_unless_it_hands_the_step_on(tmp_path, options):
    ours, plain = stepping(tmp_path, HandsOn), stepping(tmp_path, transformers.Trainer)
    for trainer in (ours, plain):
        fb.attach(trainer, **options)
        trainer.train()
    torch.testing.assert_close(weights_of(ours.model), weights_of(plain.model))
    for kind in (OwnStep, OwnSamples, OwnCount):
        with pytest.raises(ValueError, match=r'has its own \w+, so.*"unpadded"'):
            fb.attach(stepping(tmp_path, kind), **options)


def test_a_step_that_is_handed_on_is_weighted_on_uniform_batches_too(tmp_path):
    losses = []
    for kind in (HandsOn, transformers.Trainer):
        model, sizes = tiny("ForSequenceClassification", num_labels=3), {"gradient_accumulation_steps": 3}
        trainer = trainer_of(tmp_path, model, task_rows("classification", 20), kind=kind, max_steps=1, **sizes)
        fb.attach(trainer, strategy="uniform")
        losses.append(trainer.train().training_loss)
    assert losses[0] == pytest.approx(losses[1])


@pytest.mark.parametrize("name", ["get_eval_dataloader", "get_test_dataloader"])
def test_its_own_evaluation_loader_is_called_and_gives_rows_not_packs(tmp_path, name):
    calls, rows = [], task_rows("packed")
    method = {name: lambda own, data=None: calls.append(1) or getattr(transformers.Trainer, name)(own, data)}
    kind = type("Own", (transformers.Trainer,), method)
    trainer = trainer_of(tmp_path, tiny("ForCausalLM", "llama"), rows, fb.PackingCollator(capacity=64), kind)
    fb.attach(trainer)
    assert len(trainer.predict(rows).predictions) == len(rows)
    assert sum(len(batch["input_ids"]) for batch in trainer.get_eval_dataloader(rows)) == len(rows)
    assert calls == [1]
