"""Whether `compare`'s figures are those of a whole epoch, on a clock that counts work instead of seconds."""

import re
from collections import deque

import numpy as np
import pytest
import torch
import transformers
from accelerate.utils import TorchDynamoPlugin
from multimodal import whisper
from toys import Recorder
from trainer_runs import task_rows, tiny, trainer_of, weights_of

import fastbatch as fb
from fastbatch.comparing.comparison import Comparison


@pytest.fixture
def ticks(monkeypatch):
    ticks = []
    monkeypatch.setattr("fastbatch.comparing.timing.perf_counter", lambda: sum(ticks))
    return ticks


def tick_for_each_token(module, ticks):
    module.register_forward_pre_hook(lambda own, inputs: ticks.append(inputs[0][..., 0].numel() * own.training))


def ticks_of_an_epoch(trainer, code, ticks):
    class Counting(transformers.TrainerCallback):
        def on_epoch_begin(self, *_, **__):
            ticks.clear()

    trainer.args.num_train_epochs, trainer.args.max_steps = 1, -1
    trainer.add_callback(Counting)
    exec(code, {"fb": fb, "trainer": trainer})
    trainer.train()
    return sum(ticks)


@pytest.mark.parametrize("strategy", ["uniform", "unpadded"])
@pytest.mark.parametrize("wide", ["input_ids", "labels"])
def test_a_lone_wide_row_counts_for_its_time(tmp_path, ticks, wide, strategy):
    rows = [{"input_ids": [5] * (3 + i // 8), "labels": [6] * 4} for i in range(40)]
    rows[-1][wide] = [5] * 500
    trainer = trainer_of(tmp_path, tiny("ForSeq2SeqLM", "t5"), rows)
    for stack in (trainer.model.encoder, trainer.model.decoder):
        tick_for_each_token(stack.final_layer_norm, ticks)
    found = fb.compare(trainer, steps=2).to_dict()["strategies"][strategy]
    in_epoch = fb.lengths_of(rows).sum() / ticks_of_an_epoch(trainer, found["code"], ticks)
    assert found["tokens_per_second"] == pytest.approx(in_epoch)


@pytest.mark.parametrize("accumulated", [1, 2])
def test_the_costliest_step_does_not_stand_for_those_that_were_not_loaded(tmp_path, ticks, accumulated):
    """Each pass takes one tick, as on a GPU that waits for Python."""
    rows = [{"input_ids": [5] * (100 if i < 4 else 5), "labels": 0} for i in range(400)]
    trainer = trainer_of(tmp_path, tiny("ForSequenceClassification"), rows, gradient_accumulation_steps=accumulated)
    trainer.model.classifier.register_forward_hook(lambda *_: ticks.append(1))
    found = fb.compare(trainer, steps=2).to_dict()["strategies"]["uniform"]
    assert found["tokens_per_second"] == pytest.approx(fb.lengths_of(rows).sum() / 100)


@pytest.mark.parametrize("strategy", ["stock", "split", "uniform"])
@pytest.mark.slow
def test_each_strategy_pays_for_its_new_shapes_as_in_a_process_of_its_own(tmp_path, ticks, strategy):
    def prepare_kernel(own, inputs):
        ticks.append(own.training * (1 if inputs[0].shape in known else 100))
        known.add(inputs[0].shape)

    rows, known = [with_label(3 + i % 100) for i in range(1600)], set()
    trainer = trainer_of(tmp_path, tiny("ForSequenceClassification"), rows, num_train_epochs=1)
    trainer.model.bert.embeddings.LayerNorm.register_forward_pre_hook(prepare_kernel)
    comparison = fb.compare(trainer)
    found = comparison.to_dict()["strategies"][strategy]
    known.clear()
    in_epoch = fb.lengths_of(rows).sum() / ticks_of_an_epoch(trainer, found["code"], ticks)
    assert found["tokens_per_second"] == pytest.approx(in_epoch, rel=0.2)
    assert f"{strategy} {found['new_shapes_seconds']:,.0f} s" in " ".join(repr(comparison).split())


@pytest.mark.parametrize("how", ["torch_compile", "regions", "by the user"])
@pytest.mark.slow
def test_it_times_the_compiled_model_and_counts_each_strategys_graphs(tmp_path, ticks, monkeypatch, how):
    """A graph takes 100 ticks to make, and one to run."""

    def backend(graph, _):
        has_attention = any("attention" in str(node.target) for node in graph.graph.nodes if node.op.startswith("call"))
        ticks.append(100 * has_attention)
        return lambda *inputs: ticks.append(has_attention) or graph(*inputs)

    def make():
        model = tiny("ForCausalLM", "llama", num_hidden_layers=1, use_cache=False)
        rows = [{"input_ids": [5] * size} for size in (3, 3, 3, 40)] * 2
        trainer = trainer_of(tmp_path, model, rows, collator, per_device_train_batch_size=8, num_train_epochs=1)
        if how == "by the user":
            trainer.args.remove_unused_columns = False  # Trainer cannot read the compiled wrapper's signature.
            trainer.model = trainer.model_wrapped = torch.compile(model, backend=backend, dynamic=False)
        else:
            plugin = TorchDynamoPlugin("eager", dynamic=False, use_regional_compilation=how == "regions")
            monkeypatch.setattr(plugin, "to_kwargs", lambda: {"backend": backend, "dynamic": False})
            monkeypatch.setattr(trainer.accelerator.state, "dynamo_plugin", plugin)
        return trainer

    collator = lambda rows: fb.CausalLMCollator(pad_token_id=0)(rows)  # noqa: E731
    trainer = make()
    before, comparison = weights_of(trainer.model), fb.compare(trainer, steps=1)
    strategies = comparison.to_dict()["strategies"]
    assert "under torch.compile" in repr(comparison) and weights_of(trainer.model).equal(before)
    assert strategies["unpadded"]["stock_gradient"] and 0 < strategies["unpadded"]["padding"] < 0.2
    for name in ("stock", "unpadded"):  # The first shows that no graph is left, too.
        assert strategies[name]["new_shapes_seconds"] == 100
        assert strategies[name]["tokens_per_second"] == 98 / ticks_of_an_epoch(make(), strategies[name]["code"], ticks)


def test_a_strategy_that_changes_nothing_gains_nothing_where_kernels_are_forgotten(tmp_path, ticks):
    def prepare_kernel(_, __, given):
        ticks.append(1 if given["input_ids"].shape in known else 100)
        known.append(given["input_ids"].shape)

    trainer, known = trainer_of(tmp_path, Recorder(), [*map(with_label, range(3, 103))]), deque(maxlen=4)
    trainer.model.register_forward_pre_hook(prepare_kernel, with_kwargs=True)
    strategies = fb.compare(trainer).to_dict()["strategies"]
    assert strategies["unpadded"]["tokens_per_second"] == pytest.approx(
        strategies["stock"]["tokens_per_second"], rel=0.15
    )


def with_label(length):
    return {"input_ids": [5] * length, "labels": 0}


@pytest.mark.parametrize("has_mask", [False, True])
def test_speech_of_one_size_is_counted_by_its_frames_or_else_its_labels(tmp_path, ticks, has_mask):
    model, mask = whisper(100, decoder_ffn_dim=4096), {"attention_mask": [1] * 25 + [0] * 75} if has_mask else {}
    features = np.zeros((model.config.num_mel_bins, 100), np.float32)
    rows = [{"input_features": features, "labels": [5] * (2 if i % 4 else 200), **mask} for i in range(16)]
    trainer = trainer_of(tmp_path, model, rows, fb.Collator())
    tick_for_each_token(model.model.decoder.layer_norm, ticks)
    strategies = fb.compare(trainer, steps=4).to_dict()["strategies"]
    stock, unpadded = strategies["stock"], strategies["unpadded"]
    assert unpadded["tokens_per_second"] > stock["tokens_per_second"]
    if has_mask:
        assert stock["padding"] == unpadded["padding"] == pytest.approx(0.75)
    else:
        computed = ticks_of_an_epoch(trainer, unpadded["code"], ticks)
        assert unpadded["padding"] == pytest.approx(1 - sum(len(row["labels"]) for row in rows) / computed)


def test_a_head_that_reads_the_padding_is_shown_to_keep_it(tmp_path):
    rows = [
        {"input_ids": row["input_ids"], "start_positions": 0, "end_positions": 0} for row in task_rows("classification")
    ]
    found = fb.compare(trainer_of(tmp_path, tiny("ForQuestionAnswering"), rows), steps=1).to_dict()["strategies"]
    assert found["unpadded"]["padding"] > found["uniform"]["padding"] > 0


@pytest.mark.parametrize(
    ("speeds", "close_to"),
    [
        ((100, 105, 200), ["stock"]),
        ((100, 150, 160), ["unpadded"]),
        ((100, 120, 140), []),
        ((100, 99, 98), []),
        ((None, None, 100), []),
    ],
)
def test_a_gain_that_may_be_chance_is_said_to_be(speeds, close_to):
    common = {"code": "", "padding": 0.0, "peak_bytes": None, "note": ""}
    strategies = {
        name: common | {"tokens_per_second": speed, "stock_gradient": name != "uniform"}
        for name, speed in zip(("stock", "unpadded", "uniform"), speeds, strict=True)
    }
    assert re.findall(r"within a tenth of (\w+)", repr(Comparison(strategies, ""))) == close_to


def test_it_shows_the_tokens_that_shared_prefixes_save(tmp_path):
    rows = [{"input_ids": (ids := [5] * 30 + [6 + i] * 10), "labels": ids} for i in range(16)]
    found = fb.compare(trainer_of(tmp_path, tiny("ForCausalLM", "llama"), rows, per_device_train_batch_size=4), 2)
    stock, ours = (found.to_dict()["strategies"][name] for name in ("stock", "unpadded"))
    assert (stock["shared"], ours["shared"], ours["padding"]) == (0, pytest.approx(90 / 160), pytest.approx(0))
    assert "unpadded: it skips 56.2% of the real tokens too" in str(found)
    assert ours["stock_gradient"]
