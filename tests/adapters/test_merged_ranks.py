"""Merged passes on two real ranks, against the stock run under the same engine. Each rank runs this file."""

import copy
import functools
import importlib.util
import os
import re

import engine_runs
import pytest
import torch
import transformers
from merged_runs import (
    ANY_STEP,
    REGROUPED_MEANS,
    accumulating,
    accumulating_trl,
    assert_apart,
    assert_one_pass_a_step,
    assert_same,
    in_order,
    model_for,
    rows_of,
    run_of,
    skewed_lengths,
    steps_of,
)
from processes import run_as_rank, run_on_two_ranks
from trainer_runs import VERSION_5, weights_of
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import fastbatch as fb

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not VERSION_5, reason="the engines are run on transformers 5")]

LONG, SHORT, FULL = [40, 39], [10, 8], [9, 9]
ON_THE_LEFT = fb.Collator(pad_token_id=0, padding_side="left")
SYNC_EACH_BATCH = {"accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}}}


def dealt(first, second, steps=3):
    """The lengths that give each rank these micro-batches in every step."""
    return [length for pair in zip(first, second, strict=True) for rows in pair for length in rows] * steps


# name: (task, lengths, the trainer's arguments, attach's options)
CASES = {
    "a short last step": ("causal", skewed_lengths(44), {}, ANY_STEP),
    "a classifier": ("classification", skewed_lengths(44), {}, ANY_STEP),
    "checkpointing": ("causal", skewed_lengths(44), {"gradient_checkpointing": True}, ANY_STEP),
    "tied embeddings": ("causal", skewed_lengths(44), {"changes": {"tie_word_embeddings": True}}, ANY_STEP),
    "batches of one row": ("causal", skewed_lengths(24), steps_of(1, 4), ANY_STEP),
    "no padding on one rank": ("causal", dealt([FULL] * 4, [SHORT] * 4), {}, ANY_STEP),
    "other cuts": ("causal", dealt([LONG, SHORT, SHORT, SHORT], [SHORT, SHORT, SHORT, LONG]), {}, {}),
    "other counts": ("causal", dealt([[60, 2], SHORT, SHORT, SHORT], [LONG] * 4), {}, {}),
    "a pad is read": ("causal", dealt([FULL] * 4, [FULL, FULL, FULL, SHORT]), {"collator": ON_THE_LEFT}, ANY_STEP),
    "sync_each_batch": ("causal", skewed_lengths(44), SYNC_EACH_BATCH, ANY_STEP),
    "unused weights": ("causal", skewed_lengths(44), {"ddp_find_unused_parameters": True}, ANY_STEP),
    # The stock run fails if a static graph's first backward pass does not sync.
    "static_graph": ("causal", skewed_lengths(44), {"ddp_static_graph": True, **SYNC_EACH_BATCH}, ANY_STEP),
}
ONE_PASS = list(CASES)[:6]
FRAMEWORKS = {"ddp": ["SFT", "DPO", "Reward", "KTO", "GRPO", "RLOO"], "fsdp2": ["SFT", "DPO", "Reward"]}
ZERO = ["zero1", "zero2", "zero3"]


def made(folder, engine, task, lengths, changes=None, **arguments):
    """A trainer under this engine, and the weights that it begins with."""
    engine_runs.ENGINE = engine
    unset_hf_deepspeed_config()  # Or the last run's would shard the model before it has its weights.
    model = model_for(task, **changes or {})
    before, usual = weights_of(model), steps_of(2, 4) | {"num_train_epochs": 1, "logging_steps": 1}
    return in_order(engine_runs.made(folder, task, model, rows=rows_of(lengths, task), **usual | arguments)), before


def of_trainer(folder, engine, case):
    task, lengths, arguments, options = CASES[case]

    def run(options):
        trainer, before = made(folder, engine, task, lengths, **copy.deepcopy(arguments))  # Trainer changes them.
        return run_of(trainer, options, engine_runs.whole_weights, before=before)

    return run(options), run(None)


def sharded_at_loading(folder, engine):
    """transformers 5 makes FSDP 2's units in another way than accelerate does."""
    kind = type(model := model_for())
    model.save_pretrained(folder / "sharded")
    torch.distributed.barrier()

    def run(options):
        config = transformers.distributed.DistributedConfig(fsdp_size=2)
        loaded = kind.from_pretrained(folder / "sharded", distributed_config=config)
        trainer = accumulating(folder, model=loaded, rows=rows_of(skewed_lengths(44)))
        return run_of(trainer, options, engine_runs.whole_weights, before=weights_of(model))

    return run(ANY_STEP), run(None)


def of_trl(folder, engine, kind):
    def run(options):
        engine_runs.ENGINE = engine
        engine_runs.PartialState().distributed_type = engine_runs.DistributedType.MULTI_CPU
        trainer = accumulating_trl(folder, kind, kind == "DPO" and engine == "fsdp2", 44, ddp_backend="gloo")
        if engine == "fsdp2":
            engine_runs.turn_fsdp_on(trainer)
        return run_of(trainer, options, engine_runs.whole_weights)

    return run(ANY_STEP), run(None)


def of_sentences(folder, engine, micro_batches, is_static=False):
    from sentence_trainers import sentence_trainer

    arguments = {"ddp_find_unused_parameters": not is_static, "ddp_static_graph": is_static}
    arguments |= steps_of(4, micro_batches)
    return [run_of(sentence_trainer(folder, "in-batch negatives", **arguments), own) for own in (ANY_STEP, None)]


def resumed(folder, engine):
    """An unbroken run with dropout, and a resumed one. The first step gives each rank another bound."""
    lengths = dealt([[60, 2], *[SHORT] * 3], [[20, 2], *[SHORT] * 3], 1) + dealt([SHORT] * 4, [SHORT] * 4)

    def run(checkpoint=None, **arguments):
        trainer, _ = made(folder / "resumed", engine, "causal", lengths, {"attention_dropout": 0.3}, **arguments)
        found = run_of(trainer, {}, checkpoint=checkpoint)
        trainer.accelerator.wait_for_everyone()
        return found

    return run(save_strategy="steps", save_steps=1), run(folder / "resumed" / "checkpoint-1")


def runs_under(engine):
    cases = {"ddp": CASES, "fsdp2": [*ONE_PASS, "other cuts", "other counts", "a pad is read", "sync_each_batch"]}
    runs = [(of_trainer, engine, case) for case in cases.get(engine, ["a short last step", "other cuts"])]
    runs += [(of_trl, engine, kind) for kind in FRAMEWORKS.get(engine, [])]
    if engine == "ddp":
        runs += [(of_sentences, engine, *case) for case in ([1], [2], [1, True])]
        runs += [(resumed, engine), (sharded_at_loading, engine)]
    return runs


@pytest.fixture(scope="module")
def ranks_of(tmp_path_factory):
    """Gives each rank's result of a run. The engines of torch share one launch."""

    @functools.cache
    def launch(engines):
        try:
            return run_on_two_ranks(__file__, tmp_path_factory.mktemp("ranks"), ENGINES=engines, DS_ACCELERATOR="cpu")
        except AssertionError as error:
            return error

    def results(run, engine, *case):
        if engine in ZERO and not importlib.util.find_spec("deepspeed"):
            pytest.skip("DeepSpeed has an environment of its own: see `make engines`")
        found = launch(engine if engine in ZERO else "ddp fsdp2 fsdp1")
        if isinstance(found, AssertionError):  # Kept, so that a failure takes its time only once.
            raise found
        return [rank[(run.__name__, engine, *case)] for rank in found]

    return results


@pytest.mark.parametrize(
    ("engine", "case"),
    [*((engine, case) for engine in ("ddp", "fsdp2") for case in ONE_PASS), ("ddp", "unused weights")],
)
def test_a_step_is_one_pass_on_each_rank(ranks_of, engine, case):
    for ours, stock in ranks_of(of_trainer, engine, case):
        assert_same(ours, stock)
        assert_one_pass_a_step(ours)


@pytest.mark.parametrize(
    ("case", "starts"),
    [("other cuts", [[0, 1], [0, 3]]), ("other counts", [[0], [0, 1, 2, 3]])],
    ids=["cuts", "counts"],
)
def test_under_ddp_each_rank_cuts_its_own_step(ranks_of, case, starts):
    for (ours, stock), expected in zip(ranks_of(of_trainer, "ddp", case), starts, strict=True):
        assert_same(ours, stock)
        assert ours.starts() == [expected] * 2


@pytest.mark.parametrize(
    ("case", "starts"), [("other cuts", [0, 1, 3]), ("other counts", [0, 1, 2, 3])], ids=["cuts", "counts"]
)
def test_under_fsdp_2_the_ranks_agree_on_cuts_that_fit_both(ranks_of, case, starts):
    for ours, stock in ranks_of(of_trainer, "fsdp2", case):
        assert_same(ours, stock)
        assert ours.starts() == [starts] * 2


@pytest.mark.parametrize(
    ("engine", "case", "reason"),
    [
        ("fsdp1", "a short last step", "FSDP"),
        ("fsdp1", "other cuts", "FSDP"),
        ("ddp", "sync_each_batch", "sync_each_batch"),
        ("fsdp2", "sync_each_batch", "sync_each_batch"),
        ("ddp", "static_graph", "static_graph|sync_each_batch"),
        *((engine, case, "DeepSpeed") for engine in ZERO for case in ("a short last step", "other cuts")),
    ],
)
def test_where_the_engine_cannot_merge_they_stay_apart_and_the_log_says_so(ranks_of, engine, case, reason):
    ranks = ranks_of(of_trainer, engine, case)
    for ours, stock in ranks:
        assert_same(ours, stock)
        assert_apart(ours, stock)
    assert re.search(reason, ranks[0][0].why_apart())


@pytest.mark.parametrize(("engine", "kind"), [(engine, kind) for engine in FRAMEWORKS for kind in FRAMEWORKS[engine]])
def test_trls_trainers(ranks_of, engine, kind):
    for ours, stock in ranks_of(of_trl, engine, kind):
        assert_same(ours, stock, REGROUPED_MEANS if kind in ("GRPO", "RLOO") else ())
        assert_one_pass_a_step(ours)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_sentence_transformers_columns(ranks_of, micro_batches):
    for ours, stock in ranks_of(of_sentences, "ddp", micro_batches):
        assert_same(ours, stock)
        assert ours.lookups() == [1] * len(stock.steps)


def test_under_a_static_graph_the_columns_stay_apart(ranks_of):
    ranks = ranks_of(of_sentences, "ddp", 1, True)
    for ours, stock in ranks:
        assert_same(ours, stock)
        assert ours.lookups() == stock.lookups()
    assert "static_graph" in ranks[0][0].why_apart()


@pytest.mark.parametrize(("engine", "starts"), [("ddp", [[0], [0, 3]]), ("fsdp2", [[0, 3], [0, 3]])])
def test_one_ranks_last_micro_batch_keeps_its_padding(ranks_of, engine, starts):
    for (ours, stock), expected in zip(ranks_of(of_trainer, engine, "a pad is read"), starts, strict=True):
        assert_same(ours, stock)
        assert ours.starts() == [expected] * 2


def test_a_model_that_is_sharded_as_it_is_loaded(ranks_of):
    for ours, stock in ranks_of(sharded_at_loading, "ddp"):
        assert_same(ours, stock)
        assert_one_pass_a_step(ours)


def test_each_rank_resumes_with_its_own_bound(ranks_of):
    for unbroken, rest in ranks_of(resumed, "ddp"):
        assert rest.tokens() == unbroken.tokens()[1:]
        assert rest.most_rows() > 2
        assert torch.equal(rest.update, unbroken.update)


if __name__ == "__main__":
    if os.environ["ENGINES"] in ZERO:
        engine_runs.let_deepspeed_run_on_the_cpu()
        importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # It takes minutes to compile.
    run_as_rank([run for engine in os.environ["ENGINES"].split() for run in runs_under(engine)])
