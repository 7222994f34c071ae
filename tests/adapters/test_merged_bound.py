"""How many tokens a pass may hold: the default bound, `pass_tokens`, memory, checkpoints and the log."""

import re

import peft
import pytest
import samples
import torch
from merged_runs import (
    ANY_STEP,
    FIRST_NAME,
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
from peaks import peak_bytes_added
from trainer_runs import VERSION_5, trainer_of, weights_of
from unpadded_runs import logged_lines

import fastbatch as fb

pytestmark = pytest.mark.slow
# Steps of four micro-batches of 2. The bound is 24, then 60 from the third step's last micro-batch, and then 120.
GROWING = [12, 3, 4, 5, 6, 2, 3, 3, *[9, 3, 8, 4, 7, 6, 2, 9], *[9, 3, 8, 4, 7, 6, 30, 2], *[9, 3, 8, 4, 7, 6, 2, 9]]
GROWING += [20, 19, 60, 2, 18, 17, 16, 15, *[14, 13] * 4]


def fewest_passes(sizes, bound):
    """The passes that micro-batches of these sizes take, in their order."""
    passes = room = 0
    for size in sizes:
        if size > room:
            passes, room = passes + 1, bound
        room -= size
    return passes


def in_groups(values, size):
    return [values[start : start + size] for start in range(0, len(values), size)]


def bounds_of(lengths, batch, micro_batches):
    """For each step, the tokens of the largest padded micro-batch so far."""
    padded = [len(rows) * max(rows) for rows in in_groups(lengths, batch)]
    return [max(padded[: start + micro_batches]) for start in range(0, len(padded), micro_batches)]


@pytest.mark.parametrize(("batch", "micro_batches"), [(2, 4), (1, 8)])
def test_passes_are_as_few_as_fit_in_the_largest_padded_micro_batch_so_far(tmp_path, batch, micro_batches):
    ours, _ = same_runs(lambda: accumulating(tmp_path, rows=rows_of(GROWING), **steps_of(batch, micro_batches)))
    sizes = in_groups([sum(rows) for rows in in_groups(GROWING, batch)], micro_batches)
    bounds = bounds_of(GROWING, batch, micro_batches)
    expected = [*map(fewest_passes, sizes, bounds)]
    assert ours.lookups() == expected[1:]
    assert all(max(step) <= bound for step, bound in zip(ours.tokens(), bounds[1:], strict=True))
    assert [*map(sum, ours.tokens())] == [*map(sum, sizes[1:])]
    assert ours.logged_passes() == (sum(expected), len(GROWING) // batch)


def test_the_padding_that_groups_keep_counts_towards_the_bound(tmp_path):
    ours = run_of(accumulating(tmp_path, model=fb.unpad(model_for(), method="groups"), rows=rows_of(GROWING)), {})
    stock = run_of(accumulating(tmp_path, rows=rows_of(GROWING)))
    assert_same(ours, stock)
    assert_merged(ours, stock)
    assert all(max(step) <= bound for step, bound in zip(ours.tokens(), bounds_of(GROWING, 2, 4)[1:], strict=True))


def test_full_micro_batches_of_one_size_stay_apart(tmp_path):
    ours, stock = same_runs(lambda: accumulating(tmp_path, rows=rows_of([10] * 24)))
    assert_apart(ours, stock)
    assert ours.logged_passes() == (12, 12)
    assert "pass_tokens=" in ours.lines[-1]


def test_a_prefix_is_computed_and_counted_once_for_all_micro_batches(tmp_path):
    """The first row sets a bound of 110. Any two later rows would exceed it, but for the 70 tokens that they share."""
    rows = [[5, 6, 7, 8, 9] * 14 + row["input_ids"] for row in rows_of([40, *[3, 5] * 11, 5])]
    rows = [{"input_ids": ids, "labels": ids} for ids in rows]
    sizes = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.05}  # Or sharing would not pay.
    ours, _ = same_runs(lambda: accumulating(tmp_path, model=model_for(**sizes), rows=rows, **steps_of(1, 8)))
    assert ours.tokens() == [[70 + 32, *[0] * 7], [70 + 34, *[0] * 7]]
    assert "were repeats of a prefix" in ours.lines[-1]


@pytest.mark.parametrize("bound", [1, 24, 25, 48, 150])
def test_pass_tokens_takes_the_bounds_place(tmp_path, bound):
    """A micro-batch that is larger still runs whole, by itself."""
    ours, _ = same_runs(lambda: accumulating(tmp_path, rows=rows_of(GROWING)), pass_tokens=bound)
    steps = in_groups([sum(rows) for rows in in_groups(GROWING, 2)], 4)[1:]
    assert ours.lookups() == [fewest_passes(sizes, bound) for sizes in steps]
    assert all(
        len(ids) <= bound or len({n for n in ids if n >= FIRST_NAME}) == 2 for step in ours.ids() for ids in step
    )


def test_pass_tokens_of_0_keeps_micro_batches_apart_and_unpadded(tmp_path):
    ours, stock = same_runs(lambda: accumulating(tmp_path), pass_tokens=0)
    assert_apart(ours, stock)
    assert sum(map(sum, ours.tokens())) == sum(skewed_lengths()[8:])


def test_a_second_attach_replaces_the_bound(tmp_path):
    fb.attach(trainer := accumulating(tmp_path), pass_tokens=0)
    assert_one_pass_a_step(run_of(trainer, ANY_STEP))


@pytest.mark.parametrize("value", [-1, 2.5, "8192", True, [8192]], ids=repr)
def test_a_bad_pass_tokens_is_refused_and_leaves_the_trainer_as_it_was(tmp_path, value):
    trainer = accumulating(tmp_path)
    with pytest.raises((TypeError, ValueError), match="pass_tokens"):
        fb.attach(trainer, pass_tokens=value)
    assert run_of(trainer).tokens() == run_of(accumulating(tmp_path)).tokens()


def test_the_log_names_a_pass_tokens_that_makes_one_pass_of_each_step(tmp_path):
    first = run_of(accumulating(tmp_path, rows=rows_of(GROWING)), {})
    named = int(re.search(r"pass_tokens=(\d+)(?!,\d)", first.lines[-1])[1])
    largest = max(map(sum, in_groups(GROWING, 8)))
    assert first.logged_passes()[0] > 6
    assert largest <= named < 2 * largest

    second = run_of(accumulating(tmp_path, rows=rows_of(GROWING)), {"pass_tokens": named})
    assert_one_pass_a_step(second)
    assert second.logged_passes() == (6, 24)
    assert "pass_tokens=" not in second.lines[-1]


def test_the_log_says_when_rotary_frequencies_keep_micro_batches_apart(tmp_path):
    rope = {"rope_parameters" if VERSION_5 else "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
    model = model_for(max_position_embeddings=8, **rope)
    line = run_of(accumulating(tmp_path, model=model, rows=rows_of([12, 3, 14, 5, 16, 2, 13, 3])), ANY_STEP).lines[-1]
    assert "4 passes for 4 micro-batches" in line and "rotary frequencies depend on the width past 8" in line


def test_the_log_counts_tokens_as_if_the_micro_batches_had_been_apart(tmp_path):
    lengths = skewed_lengths(8)
    line = run_of(accumulating(tmp_path, rows=rows_of(lengths)), ANY_STEP).lines[-1]
    assert "1 pass for 4 micro-batches" in line
    assert f"{sum(lengths)} tokens for {sum(2 * max(rows) for rows in in_groups(lengths, 2))} padded" in line


def test_without_accumulation_the_log_says_nothing_of_it(tmp_path):
    ours, stock = same_runs(lambda: accumulating(tmp_path, **steps_of(8, 1)))
    assert_apart(ours, stock)
    assert not re.search("micro-batch|pass_tokens", ours.lines[-1])


@pytest.mark.parametrize(("batch", "micro_batches", "most"), [(2, 4, 1.15), (1, 8, 2)])
def test_dolly_takes_few_passes_a_step(tmp_path, data, batch, micro_batches, most):
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(3, 60, [n], generator=generator).tolist() for n in samples.real_lengths("Dolly")]
    model = model_for(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1, max_position_embeddings=2048)
    arguments = {"max_steps": 200, "learning_rate": 0.0, **steps_of(batch, micro_batches)}
    ours = run_of(trainer_of(tmp_path, model, [{"input_ids": ids, "labels": ids} for ids in rows], **arguments), {})
    passes, _ = ours.logged_passes()
    assert f"{passes:,} passes for {200 * micro_batches:,} micro-batches" in ours.lines[-1]
    assert sum(ours.lookups()) < passes <= sum(ours.lookups()) + micro_batches
    assert passes <= 200 * most


# The second step fills its passes to the bound, where stock's micro-batches are small.
FULL_PASSES = {1: [256, *[30] * 7, *[64] * 8], 2: [256, 256, *[30] * 6, *[64, 63] * 4]}


@pytest.mark.parametrize("batch", FULL_PASSES)
@pytest.mark.parametrize("set_up", ["all weights", "LoRA and checkpointing", "a large vocabulary", "groups"])
def test_peak_memory_is_within_5_percent_of_stocks(tmp_path, set_up, batch):
    def peak(attaches):
        sizes = {"hidden_size": 64, "intermediate_size": 172, "head_dim": 32, "max_position_embeddings": 256}
        # A pass keeps its last hidden state. Beside fewer checkpoints than these, that alone would be about 5%.
        sizes["num_hidden_layers"] = 6 if "LoRA" in set_up else 2
        model = model_for(**sizes, **{"vocab_size": 4000} if "vocabulary" in set_up else {})
        if "LoRA" in set_up:
            model.enable_input_require_grads()
            model = peft.get_peft_model(model, lora(task_type="CAUSAL_LM"))
        if attaches and set_up == "groups":
            fb.unpad(model, method="groups")
        arguments = {"gradient_checkpointing": "LoRA" in set_up, **steps_of(batch, 8 // batch)}
        trainer = accumulating(tmp_path, model=model, rows=rows_of(FULL_PASSES[batch]), **arguments)
        if attaches:
            fb.attach(trainer)
        return peak_bytes_added(trainer.train, torch.device("cpu"))

    with logged_lines() as lines:
        assert peak(True) <= 1.05 * peak(False)
    assert f"{4 if batch == 1 else 3} passes for {16 // batch} micro-batches" in lines[-1]


# Only the first step has a long row, so a run that forgot it would cut the later steps into more passes.
LONG_AT_FIRST = [100, *[5 + 3 * i % 11 for i in range(39)]]


@pytest.mark.parametrize("options", [{}, {"pass_tokens": 45}], ids=str)
@pytest.mark.parametrize("epochs", [1, 2])
def test_a_resumed_run_with_dropout_is_the_unbroken_one_bit_for_bit(tmp_path, epochs, options):
    def make(**arguments):
        model, rows = model_for(attention_dropout=0.3), rows_of(LONG_AT_FIRST[: 40 // epochs])
        return accumulating(tmp_path, model=model, rows=rows, num_train_epochs=epochs, **arguments)

    unbroken, resumed = make(save_strategy="steps", save_steps=2), make()
    whole, rest = run_of(unbroken, options), run_of(resumed, options, checkpoint=tmp_path / "checkpoint-2")
    assert rest.tokens() == whole.tokens()[2:]
    assert rest.most_rows() > 2
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))


def test_a_checkpoint_of_a_resumed_run_still_holds_the_bound(tmp_path):
    def run(folder, checkpoint=None):
        saving = {"save_strategy": "steps", "save_steps": 1}
        trainer = accumulating(tmp_path / folder, rows=rows_of(LONG_AT_FIRST), **saving)
        return run_of(trainer, {}, checkpoint=checkpoint and tmp_path / checkpoint)

    run("first"), run("second", "first/checkpoint-1")
    assert_one_pass_a_step(run("third", "second/checkpoint-2"))


def test_a_new_run_of_the_same_trainer_begins_with_a_new_bound(tmp_path):
    trainer = accumulating(tmp_path, rows=rows_of(GROWING))
    first, second = run_of(trainer, {}), run_of(trainer)
    assert second.tokens() == first.tokens()
    assert second.logged_passes() == first.logged_passes()


@pytest.mark.parametrize("is_written_by_us", [True, False])
def test_a_checkpoint_moves_between_runs_with_and_without_merging(tmp_path, is_written_by_us):
    writes, resumes = ({}, None) if is_written_by_us else (None, {})
    whole = run_of(accumulating(tmp_path, save_strategy="steps", save_steps=1), writes)
    rest = run_of(accumulating(tmp_path), resumes, checkpoint=tmp_path / "checkpoint-1")
    assert (rest.update - whole.update).norm() < 1e-5 * whole.update.norm()
    assert (whole.most_rows() > 2, rest.most_rows() > 2) == (is_written_by_us, not is_written_by_us)
