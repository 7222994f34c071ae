"""Trainer runs a step's micro-batches in few passes, and its run stays the stock one."""

import itertools

import datasets
import peft
import pytest
import torch
import transformers
from merged_runs import (
    ANY_STEP,
    VOCABULARY,
    accumulating,
    assert_apart,
    assert_merged,
    assert_one_pass_a_step,
    assert_same,
    lora,
    model_for,
    rows_of,
    run_of,
    same_runs,
    skewed_lengths,
    steps_of,
)
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode
from toys import Stream
from trainer_runs import tiny
from unpadded_runs import class_weighted, contrastive, smoothed

import fastbatch as fb

TASKS = ["causal", "classification", "token classification"]
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": None}
ROUTERS_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 1.0}


def without_first_labels(task):
    """After padding on the left, a pad would predict the first token, and its batch would keep the padding."""
    return [row | {"labels": [-100, *row["labels"][1:]]} for row in rows_of(skewed_lengths(), task)]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("task", ["causal", "token classification"])
def test_with_padding_on_either_side(tmp_path, task, side):
    collator, rows = fb.Collator(pad_token_id=0, padding_side=side), without_first_labels(task)
    assert_merged(*same_runs(lambda: accumulating(tmp_path, task, rows=rows, collator=collator)))


@pytest.mark.parametrize("task", TASKS)
def test_a_short_last_step_in_each_of_two_epochs(tmp_path, task):
    """It has three micro-batches, and the last of them has one row."""
    rows = rows_of(skewed_lengths(13), task)
    ours, _ = same_runs(lambda: accumulating(tmp_path, task, rows=rows, num_train_epochs=2), **ANY_STEP)
    assert_one_pass_a_step(ours)
    assert ours.logged_passes() == (4, 14)


def test_a_last_step_of_one_micro_batch(tmp_path):
    ours, _ = same_runs(lambda: accumulating(tmp_path, rows=rows_of(skewed_lengths(18))), **ANY_STEP)
    assert_one_pass_a_step(ours)
    assert ours.logged_passes() == (3, 9)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("method", ["flat", "groups"])
def test_with_the_method_of_an_earlier_unpad(tmp_path, task, method):
    family = {"family": "llama", "use_cache": False}  # Under transformers 4, BERT has only "groups".
    stock = run_of(accumulating(tmp_path, task, model_for(task, **family)))
    ours = run_of(accumulating(tmp_path, task, fb.unpad(model_for(task, **family), method=method)), ANY_STEP)
    assert_same(ours, stock)
    assert_one_pass_a_step(ours)
    assert f'"{method}"' in ours.lines[-1]


@pytest.mark.parametrize("has_mask", [True, False])
def test_batches_of_one_row_have_no_padding_and_gain_too(tmp_path, has_mask):
    rows = [
        row | {"attention_mask": [1] * len(row["labels"])} if has_mask else row for row in rows_of(skewed_lengths())
    ]
    collator = transformers.default_data_collator
    assert_merged(*same_runs(lambda: accumulating(tmp_path, rows=rows, collator=collator, **steps_of(1, 8))))


@pytest.mark.parametrize("loss", [class_weighted, contrastive])
def test_a_compute_loss_func_that_depends_on_the_cut_needs_no_override(tmp_path, loss):
    def make():
        model = model_for("classification")
        if loss is contrastive:  # It divides by small norms, so in float32 the stock run's own rounding reaches 1e-5.
            model.double()
        return accumulating(tmp_path, "classification", model, extras={"compute_loss_func": loss}, **steps_of(3, 3))

    assert_merged(*same_runs(make))


def test_a_compute_loss_func_that_gets_logits_for_each_place_merges_when_it_is_unpadded(tmp_path):
    def make():
        return accumulating(tmp_path, extras={"compute_loss_func": smoothed})

    assert_apart(*same_runs(make))
    assert_merged(*same_runs(make, force=True))


@pytest.mark.parametrize("reader", [4, 5, 7])
def test_a_micro_batch_whose_loss_reads_a_pad_runs_by_itself(tmp_path, reader):
    """It is the first, the second or the last of the second step."""
    collator, rows = fb.Collator(pad_token_id=0, padding_side="left"), without_first_labels("causal")
    for row in rows[2 * reader : 2 * reader + 2]:
        row["labels"] = row["input_ids"]
    ours, stock = same_runs(lambda: accumulating(tmp_path, rows=rows, collator=collator), **ANY_STEP)
    assert ours.starts()[0] == [0, max(reader - 4, 1)]
    assert ours.tokens()[0][reader - 4] == stock.tokens()[0][reader - 4]


def test_with_label_smoothing(tmp_path):
    assert_merged(*same_runs(lambda: accumulating(tmp_path, label_smoothing_factor=0.1)))


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_routers_loss_is_that_of_each_micro_batch(tmp_path, side):
    def make():
        model = model_for(family="mixtral", **EXPERTS, **ROUTERS_LOSS)
        collator = fb.Collator(pad_token_id=0, padding_side=side)
        return accumulating(tmp_path, model=model, rows=without_first_labels("causal"), collator=collator)

    assert_merged(*same_runs(make))


@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_with_checkpointing(tmp_path, reentrant, with_lora):
    def make():
        model = model_for()
        if with_lora:
            model.enable_input_require_grads()
            model = peft.get_peft_model(model, lora(task_type="CAUSAL_LM"))
        arguments = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
        return accumulating(tmp_path, model=model, **arguments)

    assert_merged(*same_runs(make))


def test_with_a_frozen_backbone(tmp_path):
    def make():
        model = model_for()
        model.model.requires_grad_(False)
        return accumulating(tmp_path, model=model)

    assert_merged(*same_runs(make))


def test_clipping_sees_the_whole_steps_gradient(tmp_path):
    ours, stock = same_runs(lambda: accumulating(tmp_path, max_grad_norm=0.2, learning_rate=0.3))
    assert_merged(ours, stock)
    assert all(entry["grad_norm"] > 0.2 for entry in stock.figures[:-1])


@pytest.mark.parametrize("overflows", [None, 4, 7])
def test_with_a_gradient_scaler(tmp_path, overflows):
    """An overflow in the second step's first or last micro-batch skips that step, and halves the scale."""
    scalers = []

    def make():
        calls = itertools.count()

        def loss(outputs, labels, num_items_in_batch):
            return cross_entropy(outputs.logits, labels) * (torch.nan if next(calls) == overflows else 1)

        trainer = accumulating(tmp_path, "classification", extras={"compute_loss_func": loss})
        scalers.append(torch.amp.GradScaler("cpu", init_scale=1024.0))
        trainer.accelerator.scaler = scalers[-1]
        return trainer

    assert_one_pass_a_step(same_runs(make, **ANY_STEP)[0])
    assert [scaler.get_scale() for scaler in scalers] == [1024 if overflows is None else 512] * 2


def test_a_stream_that_ends_inside_a_step(tmp_path):
    assert_merged(*same_runs(lambda: accumulating(tmp_path, rows=Stream(rows_of(skewed_lengths(22))), max_steps=4)))


def test_token_types_and_positions_go_with_their_rows(tmp_path):
    """All micro-batches of a step have the same ids, so only these inputs tell them apart."""
    pair = rows_of([30, 5], "classification")
    rows = [
        pair[i % 2]
        | {"token_type_ids": [int(n > i % 5) for n in range(length)], "position_ids": list(range(i, i + length))}
        for i, length in enumerate([30, 5] * 12)
    ]
    collator = fb.Collator(pad_token_id=0, pad_values={"position_ids": 0})
    ours, _ = same_runs(lambda: accumulating(tmp_path, "classification", rows=rows, collator=collator), **ANY_STEP)
    assert_one_pass_a_step(ours)


def test_batches_of_embeddings_in_the_place_of_ids_stay_apart(tmp_path):
    table = torch.randn(VOCABULARY, 16, generator=torch.Generator().manual_seed(0))

    def collator(rows):
        batch = dict(fb.Collator(pad_token_id=0)(rows))
        return {"inputs_embeds": table[batch.pop("input_ids")], **batch}

    ours, _ = same_runs(lambda: accumulating(tmp_path, collator=collator), **ANY_STEP)
    assert ours.logged_passes() == (14, 14)
    assert "ids" in ours.why_apart()


def test_each_micro_batch_gets_its_own_inner_hidden_states(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        assert [states.shape[:2] for states in outputs.hidden_states] == [labels.shape] * 3
        inner = sum(states[labels >= 0].square().mean() for states in outputs.hidden_states[:2])
        return smoothed(outputs, labels, num_items_in_batch) + inner

    def make():
        return accumulating(tmp_path, model=model_for(output_hidden_states=True), extras={"compute_loss_func": loss})

    assert_merged(*same_runs(make, force=True))


def test_a_masked_language_model(tmp_path):
    rows = [row | {"labels": [n if n % 2 else -100 for n in row["labels"]]} for row in rows_of(skewed_lengths())]
    assert_merged(*same_runs(lambda: accumulating(tmp_path, model=tiny("ForMaskedLM", vocab_size=200), rows=rows)))


def test_micro_batches_that_are_alike_each_count(tmp_path):
    rows = rows_of([20, 5]) * 12
    assert_one_pass_a_step(same_runs(lambda: accumulating(tmp_path, rows=rows), **ANY_STEP)[0])


def test_a_micro_batch_without_labels(tmp_path):
    rows = rows_of(skewed_lengths())
    for i in (8, 9, 22, 23):  # The second step's first micro-batch, and the third step's last.
        rows[i]["labels"] = [-100] * len(rows[i]["labels"])
    assert_one_pass_a_step(same_runs(lambda: accumulating(tmp_path, rows=rows), **ANY_STEP)[0])


class LargestNoise(TorchFunctionMode):
    """Makes each uniform draw its upper bound, so that runs with equally strong noise are equal."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.uniform_ and len(args) == 3:
            return args[0].fill_(args[2])
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("method", ["flat", "groups"])
def test_neftunes_noise_is_that_of_each_micro_batchs_own_width(tmp_path, method):
    stock = accumulating(tmp_path, neftune_noise_alpha=5.0)
    ours = accumulating(tmp_path, model=fb.unpad(model_for(), method=method), neftune_noise_alpha=5.0)
    with LargestNoise():
        stock, ours = run_of(stock), run_of(ours, ANY_STEP)
    assert_same(ours, stock)
    assert_one_pass_a_step(ours)
    assert not torch.allclose(stock.update, run_of(accumulating(tmp_path)).update, atol=1e-3)


def test_evaluations_checkpoints_and_counts_of_tokens_are_the_stock_ones(tmp_path):
    folders = iter([tmp_path / "stock", tmp_path / "ours"])

    def make():
        arguments = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 2}
        extras = {"eval_dataset": datasets.Dataset.from_list(rows_of(skewed_lengths(6)))}
        return accumulating(next(folders), extras=extras, include_num_input_tokens_seen=True, **arguments)

    assert_merged(*same_runs(make))
    for name in ("checkpoint-2", "checkpoint-4"):
        ours, stock = (
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / run / name).state_dict()
            for run in ("ours", "stock")
        )
        torch.testing.assert_close(ours, stock, rtol=0, atol=1e-6)


@pytest.mark.parametrize("options", [{"strategy": "uniform"}, {"max_tokens": 100}], ids=str)
def test_other_batches_merge_too(tmp_path, options):
    def run(more):
        trainer = accumulating(tmp_path)
        del trainer._get_train_sampler
        return run_of(trainer, options | more)

    ours, apart = run(ANY_STEP), run({"pass_tokens": 0})
    assert_same(ours, apart)
    assert_merged(ours, apart)
