"""Whether `compare`'s figures are those of the real steps, on a clock that counts work instead of seconds."""

import re

import numpy as np
import pytest
import torch
import transformers
from accelerate.utils import TorchDynamoPlugin
from multimodal import whisper
from same_runs import skewed_rows
from trainer_runs import VERSION_5, task_rows, tiny, trainer_of, weights_of
from unpadded_runs import smoothed

import fastbatch as fb
from fastbatch.comparing.comparison import Comparison


@pytest.fixture
def ticks(monkeypatch):
    ticks = []
    monkeypatch.setattr("fastbatch.comparing.meter.perf_counter", lambda: sum(ticks))
    return ticks


@pytest.fixture
def tokens(ticks, monkeypatch):
    """The clock ticks for each token that trains in a layer of a Llama. A hook would be unknown code."""

    def silu(hidden, inplace=False):
        ticks.append(hidden[..., 0].numel() * hidden.requires_grad)
        return stock(hidden, inplace)

    stock = torch.nn.functional.silu
    monkeypatch.setattr(torch.nn.functional, "silu", silu)
    return ticks


def llama_trainer(folder, rows=None, **arguments):
    model = tiny("ForCausalLM", "llama", num_hidden_layers=1)
    return trainer_of(folder, model, rows or skewed_rows("causal"), **{"learning_rate": 0.01} | arguments)


def rows_of(trainer, steps=1):
    return fb.compare(trainer, steps).to_dict()["strategies"]


def ticks_of_steps(trainer, code, ticks, steps):
    """Runs a row's line of code, and counts the steps after the first two."""

    class Counting(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                ticks.clear()

    trainer.args.max_steps = steps + 2
    trainer.add_callback(Counting)
    exec(code, {"fb": fb, "trainer": trainer})
    trainer.train()
    return sum(ticks)


def test_each_rows_figures_are_those_of_its_line_of_code(tmp_path, tokens):
    def make():
        return llama_trainer(tmp_path, collator=fb.CausalLMCollator(pad_token_id=0), gradient_accumulation_steps=3)

    found = rows_of(make(), steps=2)
    assert {"stock", "unpadded", "one pass", "split", "uniform", "token budget", "packing"} == found.keys()
    real = sum(len(row["input_ids"]) for row in skewed_rows("causal"))  # The two steps are the second epoch.
    for name in ("stock", "unpadded", "one pass", "split", "uniform"):
        computed = ticks_of_steps(make(), found[name]["code"], tokens, steps=2)
        assert found[name]["tokens_per_second"] == pytest.approx(real / computed)
        assert found[name]["padding"] == pytest.approx(1 - (1 - found[name]["shared"]) * real / computed, abs=1e-9)
        assert found[name]["new_shapes_seconds"] == 0


def test_a_row_takes_two_steps_more_than_it_times(tmp_path, monkeypatch):
    steps, stock = [], torch.optim.SGD.step
    monkeypatch.setattr(torch.optim.SGD, "step", lambda self, closure=None: steps.append(stock(self)))
    found = rows_of(llama_trainer(tmp_path), steps=3)
    assert len(steps) == len(found) * 5 + 3  # One is in another precision, and two give the distance of "split".


@pytest.mark.usefixtures("no_plans")
def test_a_larger_pass_is_offered_only_where_steps_take_several(tmp_path):
    rows = [{"input_ids": (ids := [3 + i] * 12), "labels": ids} for i in range(24)]
    assert "one pass" not in rows_of(llama_trainer(tmp_path, rows))
    found = rows_of(llama_trainer(tmp_path, rows, gradient_accumulation_steps=3))
    if VERSION_5:
        assert found["one pass"]["code"] == "fb.attach(trainer, pass_tokens=144)"
    assert found["one pass"]["stock_gradient"] and found["one pass"]["peak_bytes"] > found["unpadded"]["peak_bytes"]
    assert not {"graphs", "forced"} & found.keys()


def careless(outputs, labels, num_items_in_batch):
    return outputs.logits.square().mean()


@pytest.mark.usefixtures("no_plans")
def test_forcing_is_offered_where_code_is_unknown_and_is_never_called_safe(tmp_path, tokens):
    comparison = fb.compare(llama_trainer(tmp_path, extras={"compute_loss_func": smoothed}), steps=1)
    found = comparison.to_dict()
    forced, unpadded = (found["strategies"][name] for name in ("forced", "unpadded"))
    assert forced["code"] == "fb.attach(trainer, force=True)" and "not know compute_loss_func" in unpadded["note"]
    assert forced["padding"] < unpadded["padding"] and forced["distance"] < 1e-5 and forced["stock_gradient"] is None
    assert found["fastest_with_stock_gradient"] != "forced"
    assert "forcing is unsafe, and a small one proves nothing" in repr(comparison)


@pytest.mark.usefixtures("no_plans")
def test_forcing_that_is_unsafe_is_shown_and_not_advised(tmp_path, tokens):
    found = rows_of(llama_trainer(tmp_path, extras={"compute_loss_func": careless}))
    assert "reads LlamaModel's outputs at padded places" in found["forced"]["note"]
    trainer = llama_trainer(tmp_path)
    trainer.model.model.norm.register_forward_hook(lambda own, _, x: x + x.mean(1, keepdim=True) if own.training else x)
    found = fb.compare(trainer, steps=1).to_dict()
    assert found["strategies"]["forced"]["distance"] > 0.01 and found["strategies"]["forced"]["stock_gradient"] is False
    assert found["fastest"] != "forced"


@pytest.mark.skipif(not VERSION_5, reason="the stand-in for graphs needs a line")
@pytest.mark.slow
@pytest.mark.usefixtures("no_plans")
def test_graphs_are_offered_where_they_can_be_replayed(tmp_path):
    from replay_runs import running

    with running("replayed", "cpu") as counts:
        found = rows_of(llama_trainer(tmp_path, task_rows("causal")), steps=2)["graphs"]
    assert found["code"] == "fb.attach(trainer, cuda_graphs=True)" and found["stock_gradient"] and not found["note"]
    assert counts.replays and not counts.alive


@pytest.mark.usefixtures("no_plans")
def test_checkpointing_shows_in_the_memory(tmp_path):
    def peak(**arguments):
        trainer = trainer_of(tmp_path, tiny("ForCausalLM", "llama", num_hidden_layers=4), rows, **arguments)
        return rows_of(trainer)["stock"]["peak_bytes"]

    rows = [{"input_ids": [5] * 100, "labels": [5] * 100}] * 4
    assert peak(gradient_checkpointing=True) < 0.7 * peak()


@pytest.mark.parametrize("how", ["torch_compile", "regions", "by the user"])
@pytest.mark.slow
@pytest.mark.usefixtures("no_plans")
def test_it_times_the_compiled_model_and_counts_each_rows_graphs(tmp_path, ticks, monkeypatch, how):
    """A graph takes 100 ticks to make, and one to run."""

    def backend(graph, _):
        has_attention = any("attention" in str(node.target) for node in graph.graph.nodes if node.op.startswith("call"))
        ticks.append(100 * has_attention)
        return lambda *inputs: ticks.append(has_attention) or graph(*inputs)

    model = tiny("ForCausalLM", "llama", num_hidden_layers=1, use_cache=False)
    rows = [{"input_ids": [5 + i] * size} for i, size in enumerate((3, 3, 3, 40) * 2)]
    collator = lambda rows: fb.CausalLMCollator(pad_token_id=0)(rows)  # noqa: E731
    trainer = trainer_of(tmp_path, model, rows, collator, per_device_train_batch_size=8, learning_rate=0.01)
    if how == "by the user":
        trainer.args.remove_unused_columns = False  # Trainer cannot read the compiled wrapper's signature.
        trainer.model = trainer.model_wrapped = torch.compile(model, backend=backend, dynamic=False)
    else:
        plugin = TorchDynamoPlugin("eager", dynamic=False, use_regional_compilation=how == "regions")
        monkeypatch.setattr(plugin, "to_kwargs", lambda: {"backend": backend, "dynamic": False})
        monkeypatch.setattr(trainer.accelerator.state, "dynamo_plugin", plugin)
    before, comparison = weights_of(trainer.model), fb.compare(trainer, steps=1)
    found = comparison.to_dict()["strategies"]
    assert "under torch.compile" in repr(comparison) and weights_of(trainer.model).equal(before)
    assert found["unpadded"]["stock_gradient"] and 0 < found["unpadded"]["padding"] < 0.2, comparison
    for name in ("stock", "unpadded"):
        assert (found[name]["new_shapes_seconds"], found[name]["tokens_per_second"]) == (100, 98)
        assert f"{name}: its speed leaves out 100 s" in repr(comparison)
    ticks.clear()
    trainer.train()
    assert 100 in ticks  # No graph was left.


@pytest.mark.usefixtures("no_plans")
def test_speech_of_one_size_is_counted_by_its_labels(tmp_path):
    model = whisper(100, decoder_ffn_dim=4096)
    features = np.zeros((model.config.num_mel_bins, 100), np.float32)
    rows = [{"input_features": features, "labels": [5] * (2 if i else 200)} for i in range(4)]
    found = rows_of(trainer_of(tmp_path, model, rows, fb.Collator(), learning_rate=0.001))
    assert found["unpadded"]["padding"] < 0.1 and found["stock"]["padding"] == pytest.approx(1 - 206 / 800)


def test_a_head_that_reads_the_padding_is_shown_to_keep_it(tmp_path):
    rows = [{"input_ids": row["input_ids"], "start_positions": 0, "end_positions": 0} for row in skewed_rows()]
    found = rows_of(trainer_of(tmp_path, tiny("ForQuestionAnswering"), rows, learning_rate=0.01), steps=6)
    assert found["stock"]["padding"] == found["unpadded"]["padding"] > found["uniform"]["padding"] > 0
    assert "softmax reads padded places" in found["unpadded"]["note"] and "forced" not in found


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


@pytest.mark.usefixtures("no_plans")
def test_it_shows_the_tokens_that_shared_prefixes_save(tmp_path):
    rows = [{"input_ids": (ids := [5] * 30 + [6 + i] * 10), "labels": ids} for i in range(16)]
    found = fb.compare(llama_trainer(tmp_path, rows), 1)
    stock, ours = (found.to_dict()["strategies"][name] for name in ("stock", "unpadded"))
    assert (stock["shared"], ours["shared"], ours["padding"]) == (0, pytest.approx(90 / 160), pytest.approx(0))
    assert "unpadded: it skips 56.2% of the real tokens too" in str(found)
    assert ours["stock_gradient"]
