"""Under torch.compile the line has one of a few sizes, and the backbone is one graph for each."""

import copy
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import peft
import plain_kernels
import pytest
import torch
from families import VERSION_5, batch_of, error_of, gradient_of, pair, relative, small, with_labels
from hypothesis import given, settings
from hypothesis import strategies as st
from same_runs import against_stock, assert_same_run, trainer_for

import fastbatch as fb
from fastbatch._core.layout import KEEP_NONE
from fastbatch.models.attention import varlen
from fastbatch.models.layout.ladder import line_size, on_ladder
from fastbatch.models.layout.line import ONE_GROUP, Margin, group_rows

pytestmark = pytest.mark.filterwarnings("error:fastbatch")
needs_version_5 = pytest.mark.skipif(not VERSION_5, reason="encoders run flat only under transformers 5")


class Graphs:
    """A backend that notes, of each graph with attention, its number of layers and how often it runs."""

    def __init__(self):
        torch.compiler.reset()
        self.layers, self.runs, self.others, self.reads = [], 0, 0, set()

    def __call__(self, graph, _):
        targets = [str(node.target) for node in graph.graph.nodes if node.op.startswith("call")]
        self.reads |= {"item", "tolist", "cpu", "nonzero"}.intersection(targets)
        layers = sum("attention" in target for target in targets)
        self.layers += [layers] if layers else []
        self.others += not layers

        def run(*inputs):
            self.runs += bool(layers)
            return graph(*inputs)

        return run


@contextmanager
def flash_in_float32():
    """So that a compiled line is held to the stock gradient without half precision's rounding."""
    exact = (torch.float32,)
    with (
        mock.patch.object(varlen, "HALF", exact),
        mock.patch.object(plain_kernels, "HALF", exact),
        plain_kernels.registered() as calls,
    ):
        yield
    assert calls[-1][0] == "flash_backward"


def layout_of(lengths):
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    return on_ladder(group_rows(mask, Margin(KEEP_NONE), ONE_GROUP), len(lengths), torch.device("cpu"))


def like_qnli(count, rows=32):
    return np.random.default_rng(0).lognormal(3.85, 0.35, (count, rows)).astype(int).clip(5, 250).tolist()


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=70))
def test_filler_has_rows_of_its_own_and_no_place(lengths):
    layout, tokens, width = layout_of(lengths), sum(lengths), max(lengths)
    places, rows = layout.gather_index.tolist(), layout.cu_seqlens_q.diff().tolist()
    assert places[:tokens] == [row * width + k for row, length in enumerate(lengths) for k in range(length)]
    assert set(places[tokens:]) == {0} and layout.scatter_index.max() == tokens - 1
    assert rows[: len(lengths)] == lengths and sum(rows) == len(places) == line_size(len(places))
    assert min(rows) > 0 and max(rows) <= layout.max_seqlen_q <= len(places)


def test_an_epoch_of_qnli_has_few_shapes_and_little_filler(lengths_in):
    lengths = np.random.default_rng(0).permutation(lengths_in("QNLI"))
    batches = [lengths[start : start + 32].tolist() for start in range(0, len(lengths), 32)]
    layouts = list(map(layout_of, batches))
    assert len({(len(own.gather_index), len(own.cu_seqlens_q), own.max_seqlen_q) for own in layouts}) <= 8
    assert sum(len(own.gather_index) for own in layouts) <= 1.08 * sum(map(sum, batches))


@needs_version_5
@pytest.mark.parametrize("kernel", [False, True])
@pytest.mark.parametrize(("family", "head"), [("bert", "ForSequenceClassification"), ("llama", "ForCausalLM")])
@pytest.mark.slow
def test_every_batch_runs_compiled_in_one_whole_graph_for_each_size(family, head, kernel):
    batches, graphs = [*like_qnli(8), *like_qnli(1, 23)], Graphs()
    with flash_in_float32() if kernel else nullcontext():
        stock, ours = pair(small(family, head), keep_logits=False)
        compiled = torch.compile(ours, backend=graphs, dynamic=False)
        with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
            for lengths in batches:
                batch = with_labels(batch_of(stock, lengths=lengths))
                batch |= {"labels": batch["input_ids"][:, 0] % 2} if family == "bert" else {}
                assert error_of(stock, compiled, batch) < 1e-5
    assert graphs.runs == 2 * len(batches)
    assert graphs.layers == [2] * len({len(layout_of(lengths).gather_index) for lengths in batches})
    assert graphs.others <= 3 and not graphs.reads


@pytest.mark.slow
def test_a_compiled_wrapper_that_meets_too_many_widths_leaves_the_line_compiled():
    model, graphs = small("llama", "ForCausalLM", num_hidden_layers=1), Graphs()
    model = fb.unpad(peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")), keep_logits=False)
    compiled = torch.compile(
        lambda batch: model(**batch).loss * batch["input_ids"].sum(), backend=graphs, dynamic=False
    )
    with torch._dynamo.config.patch(recompile_limit=2):
        for longest in (60, 61, 62, 63, 200, 250):
            compiled(with_labels(batch_of(model, lengths=(longest, 9, 4))))
    assert (graphs.runs, graphs.layers) == (6, [1] * 3)


@needs_version_5
@pytest.mark.parametrize(("family", "side"), [("mixtral", "right"), ("mistral", "left"), ("modernbert", "right")])
def test_when_compiled_filler_reaches_no_output_gradient_or_router_loss(family, side):
    experts = {"output_router_logits": True, "router_aux_loss_coef": 1.0} if family == "mixtral" else {}
    head = "ForMaskedLM" if family == "modernbert" else "ForCausalLM"
    with flash_in_float32():
        stock, ours = pair(small(family, head, **experts))
        compiled = torch.compile(ours, backend=(graphs := Graphs()), dynamic=family == "modernbert")
        batch = with_labels(batch_of(stock, side, (90, 9, 20, 3)))
        batch["labels"][batch["attention_mask"].cumsum(1) == 1] = -100
        assert error_of(stock, compiled, batch) < 1e-5
    assert graphs.runs > 0 and graphs.layers == [2]


@needs_version_5
@pytest.mark.slow
def test_flash_attention_with_dropout_and_checkpointing_goes_through_the_compilers_autograd():
    with plain_kernels.registered() as calls:
        ours = fb.unpad(small("bert", "ForMaskedLM", attention_probs_dropout_prob=1e-9).bfloat16(), keep_logits=False)
        twin, batch = copy.deepcopy(ours), with_labels(batch_of(ours, lengths=(90, 9, 20, 3)))
        twin(**batch).loss.backward()
        ours.gradient_checkpointing_enable({"use_reentrant": False})
        torch.compiler.reset()
        torch.compile(ours, backend="aot_eager", dynamic=False)(**batch).loss.backward()
    assert relative(gradient_of(ours).float(), gradient_of(twin).float()) < 0.02
    name, arguments = calls[-1]
    assert (name, len(arguments["query"])) == ("flash_backward", line_size(123)) and arguments["dropout_p"] > 0


@pytest.mark.slow
def test_float32_on_a_device_with_kernels_goes_through_the_compilers_autograd():
    with plain_kernels.registered():
        stock, ours = pair(small("llama", "ForCausalLM", num_hidden_layers=1), keep_logits=False)
        torch.compiler.reset()
        batch = with_labels(batch_of(stock, lengths=(90, 9, 20, 3)))
        assert error_of(stock, torch.compile(ours, backend="aot_eager", dynamic=False), batch) < 1e-5


@pytest.mark.slow
def test_trainers_torch_compile_gives_the_stock_run(tmp_path):
    options = iter([{"torch_compile": True, "torch_compile_backend": "aot_eager"}, {}])
    torch.compiler.reset()
    counted = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    found = against_stock(lambda: trainer_for(tmp_path, "causal", max_steps=4, **next(options)))
    assert_same_run(found, saves=False)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > counted
    assert "fewer" in found["lines"][-1]
