"""An unpadded model under what other libraries, threads and users do to a module."""

import copy
import inspect
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import MethodType

import peft
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import compile_regions
from families import (
    LONG,
    VERSION_5,
    batch_of,
    error_of,
    gradient_of,
    loss_on_real_tokens,
    own_loss,
    pair,
    passes_of,
    relative,
    small,
    tokens_of,
    with_labels,
)
from torch import nn
from torch.nn.parallel import scatter_gather

import fastbatch as fb
from fastbatch.models.layout.ladder import line_size

pytestmark = [pytest.mark.filterwarnings("error:fastbatch"), pytest.mark.usefixtures("no_accelerator")]
PADDED = len(LONG) * max(LONG)


@pytest.mark.parametrize("family", ["deberta-v2", "mpnet", "bloom", "llama"])
def test_each_row_gets_its_own_adapter(family):
    model = small(family)
    last = [name for name, part in model.named_modules() if isinstance(part, nn.Linear) and "pooler" not in name][-1]
    adapter = peft.LoraConfig(target_modules=[last], init_lora_weights=False)
    model = peft.get_peft_model(model, adapter, "a")
    model.add_adapter("b", copy.deepcopy(adapter))
    stock, ours = pair(model.eval(), force=True)
    batch = batch_of(model, lengths=(5, 9), width=16)
    real = batch["attention_mask"].bool()
    with torch.no_grad(), pytest.warns(UserWarning, match="an argument for each row"):
        for names in (["a", "b"], ["b", "a"], ["a", "a"], ["a", "b"]):
            assert torch.equal(*(model(**batch, adapter_names=names)[0][real] for model in (ours, stock)))
    assert tokens_of(ours, batch) < 20


def test_a_hook_that_goes_by_the_row_is_checked():
    stock, ours = pair(small("deberta-v2"))
    batch = batch_of(stock, lengths=(5, 9, 150, 30))
    assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5
    for model in (stock, ours):
        model.encoder.layer[0].output.register_forward_hook(
            lambda _, __, x: x + torch.arange(len(x))[:, None, None] * x**2
        )
    with pytest.warns(UserWarning, match="keeps its padding"):
        assert error_of(stock, ours, batch, loss_on_real_tokens, unpadded=False) == 0


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(True)
    yield Accelerator(mixed_precision="bf16", cpu=True)
    AcceleratorState._reset_state(True)


@pytest.mark.parametrize("unpad_first", [True, False])
@pytest.mark.parametrize("head", ["", "ForCausalLM"])
def test_a_copy_of_a_prepared_model_runs_its_own_weights(accelerator, head, unpad_first):
    model, batch = small("llama", head), batch_of(small("llama"), lengths=LONG)
    unpad = partial(fb.unpad, force=True)
    ours = accelerator.prepare(unpad(model)) if unpad_first else unpad(accelerator.prepare(model))
    average, stock = copy.deepcopy(ours), accelerator.prepare(small("llama", head))
    for weight in ours.parameters():
        weight.data.zero_()
    assert error_of(stock, average, batch, loss_on_real_tokens) < 0.03
    assert all(weight.grad is None for weight in ours.parameters())
    assert tokens_of(average, batch) == sum(LONG)

    without_autocast = accelerator.unwrap_model(average, keep_fp32_wrapper=False)
    stays = unpad_first or bool(head)  # accelerate takes off all that wraps its own wrapper.
    assert error_of(small("llama", head), without_autocast, batch, loss_on_real_tokens, stays) < 1e-5


def test_regional_compilation_compiles_the_layers():
    stock, ours = pair(small("llama", "ForCausalLM"), keep_logits=False)
    graphs, batch = [], with_labels(batch_of(stock, lengths=LONG))
    torch.compiler.reset()
    compiled = compile_regions(ours, backend=lambda graph, inputs: graphs.append(inputs) or graph.forward)
    assert error_of(stock, compiled, batch) < 1e-5
    shapes = {tuple(x.shape) for inputs in graphs for x in inputs if isinstance(x, torch.Tensor)}
    assert (1, line_size(sum(LONG)), 32) in shapes


class Convolved(nn.Module):
    def __init__(self, inner):
        super().__init__()
        torch.manual_seed(0)
        self.inner, self.convolution = inner, nn.Conv1d(32, 32, 3, padding=2)

    def forward(self, hidden):
        return self.inner(self.convolution(hidden.mT).mT[:, :-2])


def running_sum(module, hidden):
    return type(module).forward(module, hidden.cumsum(1))


CHANGES = {
    "module": lambda layer: setattr(layer, "mlp", Convolved(layer.mlp)),
    "forward": lambda layer: setattr(layer.mlp, "forward", MethodType(running_sum, layer.mlp)),
    "closure": lambda layer: setattr(layer.mlp, "forward", lambda x: running_sum(layer.mlp, x)),
    "hook": lambda layer: layer.mlp.register_forward_hook(lambda _, __, x: x.cumsum(1)),
    "hook before": lambda layer: layer.mlp.register_forward_pre_hook(lambda _, args: args[0].cumsum(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_has_changed_is_checked_again(change):
    stock, ours = pair(small("llama"))
    batch = batch_of(stock, lengths=LONG)
    assert tokens_of(ours, batch) == sum(LONG)
    for model in (stock, ours):
        CHANGES[change](model.layers[1])
    assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5
    assert sum(LONG) < tokens_of(ours, batch) < 0.6 * PADDED


def fused_loss(model, input_ids, attention_mask, labels):
    hidden = model.model(input_ids, attention_mask)[0]
    return {"loss": model.loss_function(model.lm_head(hidden), labels, model.config.vocab_size)}


@pytest.mark.parametrize("unpads_again", [False, True])
def test_a_forward_that_is_assigned_later(unpads_again):
    stock, ours = pair(small("llama", "ForCausalLM"))
    right, left = (with_labels(batch_of(stock, side, LONG)) for side in ("right", "left"))
    assert error_of(stock, ours, right) < 1e-5
    for model in (stock, ours):
        model.forward = MethodType(fused_loss, model)
    ours = fb.unpad(ours) if unpads_again else ours
    with pytest.warns(UserWarning, match="keeps its padding, .* does not know"):
        for batch in (right, left):
            assert error_of(stock, ours, batch, lambda model, batch: model(**batch)["loss"], unpadded=False) == 0
    assert tokens_of(fb.unpad(ours, force=True), right) == sum(LONG)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_in_threads_and_with_a_layer_appended(reentrant, request):
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    stock, ours = pair(small("llama", "ForCausalLM", use_cache=False), keep_logits=False)
    for model in (stock, ours):
        torch.manual_seed(0)
        model.model.layers.append(type(model.model.layers[0])(model.config, 1))
        model.config.num_hidden_layers += 1
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batches = [with_labels(batch_of(stock, lengths=(40 + i, 4, i + 2), seed=i)) for i in range(12)]
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda batch: own_loss(ours, batch).backward(), batches))
    sum(own_loss(stock, batch) for batch in batches).backward()
    assert relative(gradient_of(ours), gradient_of(stock)) < 1e-5
    assert tokens_of(ours, batches[0]) == 46


def replica_of(model):
    """As `torch.nn.parallel.replicate` makes it, which needs several GPUs."""
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in replicas.items():
        replica._modules = {name: replicas[child] for name, child in module._modules.items()}
        for name, weight in module._parameters.items():
            setattr(replica, name, None if weight is None else weight.clone())
    return replicas[model]


def test_a_replica_runs_its_own_weights():
    stock, ours = pair(small("llama", "ForCausalLM"))
    replica, batch = replica_of(ours), with_labels(batch_of(stock, lengths=LONG))
    for weight in ours.parameters():
        weight.data.zero_()
    assert tokens_of(replica, batch) == sum(LONG)
    assert relative(replica(**batch).loss, stock(**batch).loss) < 1e-5


@pytest.mark.parametrize("training", [True, False])
def test_data_parallel_joins_the_outputs_of_a_decoder_with_a_cache(monkeypatch, training):
    monkeypatch.setattr(scatter_gather.Gather, "apply", lambda _, __, *parts: torch.cat(torch.atleast_1d(parts)))
    stock, ours = pair(small("llama", "ForCausalLM").train(training), force=not training)
    parts = [with_labels(batch_of(stock, lengths=lengths, width=30)) for lengths in ((30, 4), (30, 30), (3, 9))]

    def loss(model, parts):
        with ThreadPoolExecutor(3) as pool:
            outputs = list(pool.map(lambda part: replica_of(model)(**part), parts))
        return scatter_gather.gather(outputs, 0).loss.mean()

    assert error_of(stock, ours, parts, loss, unpadded=training) < 1e-5
    assert tokens_of(replica_of(ours), parts[0]) == (34 if training else 60)


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(("family", "head"), [("t5", "ForSeq2SeqLM"), ("deberta-v2", "ForMaskedLM")])
def test_groups_under_ddp_with_reentrant_checkpointing(process_group, family, head):
    stock, ours = pair(small(family, head), keep_logits=False)
    ours.gradient_checkpointing_enable({"use_reentrant": True})
    batch, wrapped = with_labels(batch_of(stock, lengths=LONG, width=200)), nn.parallel.DistributedDataParallel(ours)
    assert error_of(stock, wrapped, batch) < 1e-5
    assert tokens_of(ours, batch) == PADDED


@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap"])
def test_the_transforms_of_torch_func(transform):
    stock, ours = pair(small("llama", "ForCausalLM", "eager"), keep_logits=False)
    batch = with_labels(batch_of(stock))

    def result(model):
        def loss(weights, ids=batch["input_ids"]):
            return torch.func.functional_call(model, weights, (), batch | {"input_ids": ids}).loss

        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        if transform == "vmap":
            return torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, batch["input_ids"].expand(2, -1, -1))
        return torch.func.grad(loss)(weights) if transform == "grad" else torch.func.jvp(loss, (weights,), (weights,))

    torch.testing.assert_close(result(ours), result(stock))


@pytest.mark.parametrize("method", ["auto", "groups"])
def test_ctrl_c_anywhere_in_a_check_or_a_pass_leaves_no_trace(method):
    stock = small("bert", "ForMaskedLM", hidden_dropout_prob=1e-12)
    batch, other = with_labels(batch_of(stock, lengths=LONG)), fb.unpad(small("bert"), force=True)

    def interrupt_at(count, run):
        """Gives whether it came that far. Python, too, raises between any two calls."""

        def trace(frame, event, _):
            nonlocal count
            count -= (
                "/fastbatch/models/" in frame.f_code.co_filename and not frame.f_code.co_flags & inspect.CO_GENERATOR
            )
            if not count:
                raise KeyboardInterrupt

        sys.settrace(trace)
        try:
            run()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    count, ours = 1, fb.unpad(copy.deepcopy(stock), method=method, keep_logits=False)
    while True:
        twin = copy.deepcopy(ours)
        if not interrupt_at(count, lambda twin=twin: twin(**batch)):
            break
        assert torch.is_grad_enabled() and all(part.training for part in twin.modules())
        assert twin.config._attn_implementation == stock.config._attn_implementation
        assert relative(twin(**batch).loss, stock(**batch).loss) < 1e-5
        count += 7 + count // 3
    assert count > 100
    assert tokens_of(other, batch_of(other, lengths=LONG)) < 0.6 * PADDED


def test_a_pass_changes_nothing_that_others_can_see(monkeypatch):
    def looking(*args):
        seen.add((ours.config._attn_implementation, ours.bert.pooler is None, ours.bert.training))
        return linear(*args)

    ours, seen, linear = small("bert", "ForSequenceClassification"), set(), nn.functional.linear
    monkeypatch.setattr(nn.functional, "linear", looking)
    assert len(passes_of(ours, lambda: fb.unpad(ours), of_checks=True)) > 1
    assert tokens_of(ours, batch_of(ours, lengths=LONG)) < 0.6 * PADDED
    assert seen == {("sdpa", False, True)}


def test_llama_4_past_the_column_at_which_it_scales_its_queries():
    chunk = None if VERSION_5 else 8192  # transformers 4 needs one, even if no layer uses it.
    options = {"attention_chunk_size": chunk, "layer_types": ["full_attention"] * 2, "no_rope_layers": [1, 0]}
    stock, ours = pair(small("llama4_text", floor_scale=100, attn_scale=1.0, **options))
    for side in ("left", "right"):
        batch = batch_of(stock, side, LONG)
        assert error_of(stock, ours, batch, loss_on_real_tokens, unpadded=side == "right") < 1e-5
    assert tokens_of(ours, batch) < 0.6 * PADDED
