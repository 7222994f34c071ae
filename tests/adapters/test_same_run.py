"""`attach(trainer)` gives the run of the stock trainer, without fastbatch, on fewer tokens."""

import functools
import gc
import weakref
from collections import Counter
from contextlib import ExitStack

import numpy as np
import peft
import pytest
import same_runs as runs
import torch
import transformers
from data_parallel import on_two_devices, use_two_devices
from peaks import peak_bytes_added
from processes import run_on_two_ranks
from same_runs import against_stock, assert_same_run, skewed_rows, trainer_for
from torch.nn.functional import cross_entropy
from trainer_runs import TASKS, VERSION_5, tiny, trainer_of, weights_of
from unpadded_runs import smoothed, tokens_trained

import fastbatch as fb


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return run_on_two_ranks("same_runs.py", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(("name", "accumulated"), runs.CASES)
def test_its_batches_losses_metrics_and_weights_are_the_stock_ones(results_of, name, accumulated):
    ranks = results_of(runs.same_run, name, accumulated)
    for rank in ranks:
        assert_same_run(rank, saves=False)
        assert rank["warnings"] == []
    assert sum(rank["tokens"] for rank in ranks) < 0.9 * sum(rank["padded"] for rank in ranks)


def test_a_checkpoint_moves_between_runs_with_and_without_it(results_of):
    for error, rest, expected in (result for rank in results_of(runs.moved) for result in rank):
        assert rest == expected != []
        assert error < 1e-5


@pytest.mark.skipif(not VERSION_5, reason="transformers 4 cannot shard on a CPU")
@pytest.mark.parametrize("accumulated", [1, 2])
def test_under_tensor_parallelism(two_ranks, accumulated):
    for rank in two_ranks:
        assert_same_run(rank["tensor_parallel", accumulated])


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.parametrize("name", ["causal", "summed", "reads logits"])
def test_under_data_parallel(tmp_path, monkeypatch, name, accumulated):
    use_two_devices(monkeypatch)
    arguments = {"per_device_train_batch_size": 4, "dataloader_drop_last": True}
    make = functools.partial(trainer_for, tmp_path, name, accumulated, **arguments)
    assert_same_run(against_stock(lambda: on_two_devices(make()), force=name in runs.FORCED))


@pytest.mark.parametrize("accumulated", [1, 2])
def test_with_an_optimizer_that_steps_in_the_backward_pass(tmp_path, accumulated):
    assert_same_run(against_stock(lambda: trainer_for(tmp_path, "causal", accumulated, optim="lomo")))


@pytest.mark.parametrize("way", ["hook", "closure", "named arguments", "hook on a wrapper", "hook on the last layer"])
def test_code_around_the_model_gets_its_logits(tmp_path, way):
    def add_term(output):
        output["loss"] = output.loss + runs.z_loss(output)
        return output

    def run(attaches):
        trainer, shapes = trainer_for(tmp_path, "causal", max_steps=4), []
        if way == "hook on a wrapper":
            torch.manual_seed(0)
            model = peft.get_peft_model(trainer.model, peft.LoraConfig(task_type="CAUSAL_LM"))
            trainer = trainer_of(tmp_path, model, trainer.train_dataset, learning_rate=0.02, max_steps=4)
        if attaches:
            fb.attach(trainer)
        model, forward = trainer.model, trainer.model.forward
        if way == "closure":
            model.forward = functools.wraps(forward)(lambda **inputs: add_term(forward(**inputs)))
        elif way == "named arguments":
            model.forward = lambda input_ids, attention_mask, labels, num_items_in_batch: add_term(
                forward(input_ids=input_ids, attention_mask=attention_mask, labels=labels)
            )
        elif way == "hook on the last layer":
            model.lm_head.register_forward_hook(lambda _, __, logits: shapes.append(logits.shape))
        else:
            model.register_forward_hook(lambda _, __, output: add_term(output))
        return runs.run_of(trainer)[0], shapes

    (update, shapes), (expected, stock_shapes) = run(True), run(False)
    assert (update - expected).norm() < 1e-5 * expected.norm()
    assert shapes == stock_shapes


@pytest.mark.parametrize("was_unpadded", [False, True])
def test_a_model_that_is_turned_off_after_attach_stays_off(tmp_path, was_unpadded):
    trainer = trainer_for(tmp_path, "classification", max_steps=2)
    fb.unpad(trainer.model, method="auto" if was_unpadded else "off")
    fb.attach(trainer)
    fb.unpad(trainer.model, method="off")
    assert runs.run_of(trainer)[3] == runs.run_of(trainer_for(tmp_path, "classification", max_steps=2))[3]


def rare_and_long(count=320):
    """Each tenth row is long, and of a rare class that its tokens do not show."""
    return [{"input_ids": [5] * (4 if i % 10 else 120), "labels": int(i % 10 == 0)} for i in range(count)]


def weighs_rare_class(outputs, labels, num_items_in_batch=None):
    return cross_entropy(outputs.logits, labels, weight=torch.tensor([1.0, 9.0]))


def weighs_by_hand(outputs, labels, num_items_in_batch=None):
    weights = torch.tensor([1.0, 9.0])[labels]
    return (cross_entropy(outputs.logits, labels, reduction="none") * weights).sum() / weights.sum()


@pytest.mark.parametrize("loss", [weighs_rare_class, weighs_by_hand])
def test_class_weights_hold_by_default_and_grouping_warns_of_them(tmp_path, loss):
    def make():
        arguments = {"per_device_train_batch_size": 32, "learning_rate": 0.02, "num_train_epochs": 1}
        model = tiny("ForSequenceClassification")
        return trainer_of(tmp_path, model, rare_and_long(), extras={"compute_loss_func": loss}, **arguments)

    assert_same_run(against_stock(make, weights_of, rare_and_long(45)))
    with pytest.warns(UserWarning, match=r"class weights can cancel.*fb\.attach\(trainer\) with no option"):
        fb.attach(make(), strategy="uniform")


def test_it_runs_the_loss_the_collator_and_the_dataset_as_often_as_stock(tmp_path):
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, index):
            calls["rows"] += 1
            return skewed_rows()[index]

    def collator(rows):
        calls["collator"] += 1
        return fb.Collator(pad_token_id=0)(rows)

    def loss(outputs, labels, num_items_in_batch):
        calls["loss"] += 1
        return cross_entropy(outputs.logits, labels)

    counts = []
    for attaches in (True, False):
        calls, extras = Counter(), {"compute_loss_func": loss}
        trainer = trainer_of(tmp_path, TASKS["classification"](), Rows(), collator, extras=extras, learning_rate=0.01)
        if attaches:
            fb.attach(trainer)
            assert not calls
        trainer.train(), trainer.evaluate(Rows())
        counts.append(calls)
    assert counts[0] == counts[1] and len(counts[0]) == 3


def test_it_replaces_only_methods_of_the_trainer_and_none_that_makes_batches(tmp_path):
    trainer = trainer_for(tmp_path, "classification")
    before = dict(vars(trainer))
    fb.attach(trainer)
    changed = {name for name, value in vars(trainer).items() if value is not before.get(name)}
    steps = {"training_step", "prediction_step", "compute_loss", "get_batch_samples", "floating_point_ops"}
    loops = {"_inner_training_loop", "evaluate", "predict", "_save_checkpoint"}
    assert changed - {"_signature_columns", "fastbatch_stand_ins", "_clip_grad_norm"} == steps | loops


@pytest.mark.parametrize(
    "options", [{}, {"strategy": "uniform"}, {"max_tokens": 128}, {"balance_ranks": True}], ids=str
)
def test_it_takes_no_more_memory_than_a_step(tmp_path, options):
    def make():
        model, rows = tiny("ForCausalLM", "llama", vocab_size=5000), [{"input_ids": [5] * (128 - i)} for i in range(8)]
        arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 1}
        extras = {"compute_loss_func": smoothed}
        return trainer_of(tmp_path, model, rows, fb.CausalLMCollator(pad_token_id=0), extras=extras, **arguments)

    trainer, cpu = make(), torch.device("cpu")
    assert peak_bytes_added(lambda: fb.attach(trainer, **options), cpu) < 1.1 * peak_bytes_added(make().train, cpu)


@pytest.mark.parametrize("options", [{}, {"strategy": "uniform"}, {"balance_ranks": True}], ids=str)
def test_of_the_models_that_are_made_for_each_run_only_the_last_stays_alive(tmp_path, options):
    models, counts, counting = [], [], ExitStack()

    def model_init():
        counting.close()
        counts.append(counting.enter_context(tokens_trained(model := TASKS["classification"]())))
        models.append(weakref.ref(model))
        return model

    arguments = {"extras": {"model_init": model_init}, "per_device_train_batch_size": 8, "num_train_epochs": 1}
    with counting:
        fb.attach(trainer := trainer_of(tmp_path, None, skewed_rows(), **arguments), **options)
        for _ in range(5):
            trainer.train()
    gc.collect()
    assert [model() is not None for model in models] == [False] * 5 + [True]
    assert 0 < sum(counts[-1]) < 24 * 60


@pytest.mark.filterwarnings("ignore:fastbatch")
@pytest.mark.parametrize("options", [{}, {"strategy": "uniform"}], ids=str)
@pytest.mark.parametrize("case", ["question answering", "class weights", "a NaN"])
def test_an_evaluations_loss_is_the_stock_one(tmp_path, case, options):
    def loss():
        model, rows, extras = tiny("ForSequenceClassification"), rare_and_long(22), None
        if case == "question answering":
            model = tiny("ForQuestionAnswering")
            rows = [{"input_ids": row["input_ids"], "start_positions": 0, "end_positions": 1} for row in skewed_rows()]
        elif case == "class weights":
            extras = {"compute_loss_func": weighs_rare_class}
        else:
            model = tiny("ForSequenceClassification", num_labels=1)
            rows = [{"input_ids": [5 + i] * (20 - i), "labels": np.nan if i == 5 else i / 7} for i in range(12)]
        return trainer_of(tmp_path, model, rows, extras=extras, per_device_eval_batch_size=4)

    stock, ours = loss(), loss()
    fb.attach(ours, **options)
    expected, found = (trainer.evaluate(trainer.train_dataset)["eval_loss"] for trainer in (stock, ours))
    assert np.isfinite(found) if np.isnan(expected) and options else found == pytest.approx(expected, 1e-5, nan_ok=True)


def test_with_hugging_faces_own_collators(tmp_path, tokenizer_of):
    tokenizer = tokenizer_of("bert")

    def make():
        model = tiny("ForMaskedLM", vocab_size=len(tokenizer), hidden_size=4, intermediate_size=4)
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)
        rows = [{"input_ids": row["input_ids"], "attention_mask": [1] * len(row["input_ids"])} for row in skewed_rows()]
        return trainer_of(
            tmp_path, model, rows, collator, per_device_train_batch_size=8, learning_rate=0.02, max_steps=2
        )

    assert_same_run(against_stock(make))
