"""Replay, with a stand-in for CUDA graphs: it gives the eager result, or runs eagerly and says why."""

import copy
import gc
import pickle
from contextlib import contextmanager
from functools import partial

import accelerate
import pytest
import replay_runs as runs
import replayed_trainers as trainers
import torch
from families import VERSION_5, gradient_of, relative
from recorded_graphs import graphs_on
from replay_runs import llama, made_up_batch, own_loss, steps_of, stock_loss
from torch.distributed.fsdp import fully_shard

import fastbatch as fb

pytestmark = pytest.mark.usefixtures("no_accelerator")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in runs.FAMILIES)) for x in runs.SET_UPS]
)
def test_replay_gives_the_eager_result(name):
    make, options = runs.SET_UPS[name]
    runs.check_replayed("cpu", make, **options)


@pytest.mark.parametrize("name", runs.AGAINST_STOCK)
def test_replay_gives_the_stock_result(name):
    make, options = runs.AGAINST_STOCK[name]
    runs.check_against_stock("cpu", make, **options)


def test_hooks_on_weights_run_once_a_step():
    runs.check_weights_in_use("cpu")


def test_a_mixture_of_experts_is_right():
    runs.check_mixture("cpu")


def test_it_is_off_by_default_and_takes_only_true_or_false():
    with graphs_on("cpu") as counts:
        model = fb.unpad(llama("cpu"))
        for _ in range(2):
            stock_loss(model, made_up_batch(model, 0))[0].backward()
        assert not counts.captures
        with pytest.raises((TypeError, ValueError), match="cuda_graphs"):
            fb.unpad(model, cuda_graphs="yes")


class OwnLayer(torch.nn.SiLU):
    def forward(self, x):
        return x.tanh()


def changed(change):
    def make(device):
        change(model := llama(device))
        return model

    return make


def mlp_of(model):
    return model.model.layers[1].mlp


def with_own_forward(model):
    mlp_of(model).act_fn.forward = lambda x: x.tanh()


def offloaded(model):
    weights = {name: weight.detach().clone() for name, weight in mlp_of(model).up_proj.named_parameters()}
    hook = accelerate.hooks.AlignDevicesHook("cpu", offload=True, weights_map=weights)
    accelerate.hooks.add_hook_to_module(mlp_of(model).up_proj.requires_grad_(False), hook)


DYNAMIC = {"rope_parameters" if VERSION_5 else "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
FORCED = {"force": True}
EAGER = runs.EAGER | {
    "an unknown layer": (changed(lambda model: setattr(mlp_of(model), "act_fn", OwnLayer())), FORCED),
    "a layer with another forward": (changed(with_own_forward), FORCED),
    "offloaded weights": (changed(offloaded), FORCED),
    "groups": (llama, {"method": "groups", "naming": "groups"}),
    "attention without a kernel": (partial(llama, attention="eager"), {"method": "flat"}),
    "a window in float32": (partial(runs.model_of, "mistral"), {"method": "flat"}),
    "a dynamic rotary embedding": (partial(llama, **DYNAMIC), {}),
}


@pytest.mark.parametrize("name", EAGER)
def test_what_cannot_be_captured_runs_eagerly(name):
    make, options = EAGER[name]
    runs.check_eager("cpu", make, **options)


def test_a_wait_does_the_process_no_harm():
    runs.check_after_a_wait("cpu")


def test_a_wait_that_begins_in_a_later_kind_of_pass_is_rehearsed_too():
    @contextmanager
    def waiting_in_evaluation(model, step):
        with runs.hidden_wait() if step else torch.enable_grad(), torch.set_grad_enabled(not step):
            model.train(not step)
            yield

    options = {"steps": 3, "dtype": None, "during": waiting_in_evaluation, "force": True}
    found = steps_of(llama, "cpu", "replayed", **options)
    runs.assert_one_line(found)
    assert found.replays[0] and not any(found.replays[1:])
    runs.assert_agree(found, steps_of(llama, "cpu", "stock", **options), 1e-5)


HOOKS = {
    "forward": lambda layer, hook: layer.register_forward_hook(hook),
    "before forward": lambda layer, hook: layer.register_forward_pre_hook(hook),
    "backward": lambda layer, hook: layer.register_full_backward_hook(hook),
    "before backward": lambda layer, hook: layer.register_full_backward_pre_hook(hook),
    "global": lambda layer, hook: torch.nn.modules.module.register_module_forward_hook(hook),
}


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_runs_in_every_pass_also_if_it_comes_after_the_capture(kind, first):
    called = set()

    @contextmanager
    def hooked(model, step):
        layer = mlp_of(model)
        handle = HOOKS[kind](layer, lambda module, *_: called.add(step) if module is layer else None)
        with handle:
            if step < first:
                handle.remove()
            yield

    found = steps_of(llama, "cpu", "replayed", steps=4, dtype=None, during=hooked, force=True)
    runs.assert_one_line(found, "hook")
    assert called == set(range(first, 4)) and all(found.replays[:first]) and not any(found.replays[first:])
    runs.assert_agree(found, steps_of(llama, "cpu", "stock", steps=4, dtype=None), 1e-5)


def test_without_cuda_it_runs_eagerly():
    stock = llama("cpu")
    with runs.warnings_of_ours() as said:
        ours = fb.unpad(copy.deepcopy(stock), cuda_graphs=True)
        for model in stock, ours:
            for number in range(2):
                stock_loss(model, made_up_batch(model, number))[0].backward()
    assert len(said) == 1 and "eagerly" in said[0] and "CUDA" in said[0]
    assert relative(gradient_of(ours), gradient_of(stock)) < 1e-5


@pytest.mark.parametrize("order", ["sharded first", "unpadded first"])
def test_a_sharded_model_runs_eagerly(order):
    def shard(model):
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=torch.distributed.init_device_mesh("cpu", (1,)))

    stock, ours, changes = llama("cpu"), llama("cpu"), [shard, partial(fb.unpad, cuda_graphs=True)]
    with runs.running("replayed", "cpu") as counts, runs.one_rank("cpu"), runs.warnings_of_ours() as said:
        for change in changes if order == "sharded first" else reversed(changes):
            change(ours)
        for model in stock, ours:
            for number in range(2):
                stock_loss(model, made_up_batch(model, number))[0].backward()
        found = torch.cat([weight.grad.full_tensor().flatten() for weight in ours.parameters()])
    assert len(said) == 1 and "eagerly" in said[0] and not counts.captures
    assert relative(found, gradient_of(stock)) < 1e-5


def embedded(model, batches):
    """The gradient of the inputs is wanted too."""
    batch = dict(batches[0])
    inputs = model.get_input_embeddings()(batch.pop("input_ids")).detach().requires_grad_()
    own_loss(model, batch | {"inputs_embeds": inputs})[0].backward()
    return [inputs.grad[batch["attention_mask"].bool()]]


def embedded_by_the_model(model, batches):
    batch = dict(batches[0])
    inputs = 2 * model.get_input_embeddings()(batch.pop("input_ids"))
    own_loss(model, batch | {"inputs_embeds": inputs})[0].backward()


def backward_twice(model, batches):
    loss, _ = own_loss(model, batches[0])
    loss.backward(retain_graph=True)
    loss.square().backward()


def backward_again_after_another_pass(model, batches):
    loss, _ = own_loss(model, batches[0])
    loss.backward(retain_graph=True)
    own_loss(model, batches[1])[0].backward()
    loss.backward()


def gradients_of_some_weights(model, batches):
    loss, _ = own_loss(model, batches[0])
    found = torch.autograd.grad(loss, list(model.parameters())[1:3], retain_graph=True)
    loss.backward()
    return found


def a_loss_on_an_inner_layer(model, batches):
    inner = model(**batches[0], output_hidden_states=True).hidden_states[1]
    inner[batches[0]["attention_mask"].bool()].square().mean().backward()
    assert mlp_of(model).up_proj.weight.grad is None


def backward_in_the_order_of_the_passes(model, batches):
    for loss in [own_loss(model, batch)[0] for batch in batches]:
        loss.backward()


def a_pass_without_gradients_in_between(model, batches):
    loss, _ = own_loss(model, batches[0])
    with torch.no_grad():
        _, between = own_loss(model, batches[1])
    loss.backward()
    return [between]


def a_pass_that_gets_no_backward(model, batches):
    kept = model(**batches[0]).logits
    own_loss(model, batches[1])[0].backward()
    return [kept.detach()[batches[0]["attention_mask"].bool()]]


def gradients_kept_over_a_later_pass(model, batches):
    return [torch.autograd.grad(own_loss(model, batch)[0], list(model.parameters()))[1] for batch in batches]


def two_passes_from_one_random_state(model, batches):
    """As gradient caching makes them."""
    with torch.random.fork_rng([]), torch.no_grad():
        _, first = own_loss(model, batches[0])
    loss, second = own_loss(model, batches[0])
    loss.backward()
    assert torch.equal(first, second)


def results_of(use, how, make, dtype):
    """Of three rounds of the use: all that it gives, the gradients, and the next random numbers."""
    results = []
    with runs.running(how, "cpu") as counts, runs.warnings_of_ours() as said:
        model = fb.unpad(make("cpu"), cuda_graphs=True, force=True)
        torch.manual_seed(0)
        for step in range(3):
            model.zero_grad()
            with torch.autocast("cpu", dtype, enabled=dtype is not None, cache_enabled=False):
                found = use(model, [made_up_batch(model, 2 * step + number, 100) for number in range(2)])
            results.append([*(found or ()), torch.rand(9) + 1, *[gradient_of(model)] * bool(gradient_of(model).any())])
    return runs.Run(results, [counts.replays], said, counts)


@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        backward_in_the_order_of_the_passes,
        a_pass_without_gradients_in_between,
        a_pass_that_gets_no_backward,
        gradients_kept_over_a_later_pass,
        two_passes_from_one_random_state,
        a_loss_on_an_inner_layer,
        backward_twice,
        backward_again_after_another_pass,
        gradients_of_some_weights,
    ],
)
def test_any_order_of_forward_and_backward_passes_is_right(use, dropout):
    make = partial(llama, checkpointing="plain", attention_dropout=0.3) if dropout else llama
    found, expected = (results_of(use, how, make, torch.bfloat16 if dropout else None) for how in ("replayed", "eager"))
    assert found.counts.replays >= 3 and len(found.warnings) <= 1
    runs.assert_agree(found, expected, 1e-2 if dropout else 1e-5)


@pytest.mark.parametrize("use", [embedded, embedded_by_the_model])
def test_inputs_that_need_a_gradient_get_it(use):
    found, expected = (results_of(use, how, llama, None) for how in ("replayed", "eager"))
    (runs.assert_one_line if found.warnings else runs.assert_replayed)(found)
    runs.assert_agree(found, expected, 1e-5)


def test_double_backward_is_right():
    """Attention's kernels have no second derivative, so this takes that of the last layer's MLP."""

    def penalised(model, batches):
        loss, _ = own_loss(model, batches[0])
        (gradient,) = torch.autograd.grad(loss, mlp_of(model).up_proj.weight, create_graph=True)
        (loss + 100 * gradient.square().sum()).backward()

    found, expected = (results_of(penalised, how, llama, None) for how in ("replayed", "eager"))
    assert len(found.warnings) <= 1
    runs.assert_agree(found, expected, 1e-5)


def skipping(which):
    """A fault by which the forward (0) or the backward (1) graph leaves its results as they were."""
    return lambda replay, number: number % 2 == which or replay()


@pytest.mark.parametrize("which", [0, 1], ids=["forward", "backward"])
def test_a_first_replay_that_differs_gives_the_eager_result_and_ends_replay(which):
    runs.check_caught("cpu", llama, skipping(which), dtype=None)


def test_a_first_replay_without_gradients_is_checked_too():
    runs.check_caught("cpu", llama, skipping(0), dtype=None, gradients=False, force=True)


@pytest.mark.parametrize("which", [0, 1], ids=["forward", "backward"])
def test_a_first_replay_that_is_a_little_off_is_caught(which):
    models = []

    def with_another_weight(replay, number):
        weight = mlp_of(models[-1]).down_proj.weight.data
        kept = weight.clone()
        weight *= 1.1 if number % 2 == which else 1
        replay()
        weight.copy_(kept)

    runs.check_caught("cpu", changed(models.append), with_another_weight, dtype=None)


def test_other_draws_in_the_backward_graph_are_caught():
    runs.check_other_draws_in_the_backward_pass("cpu")


def test_the_first_replay_of_a_later_kind_is_checked_too():
    options = {"steps": 4, "dtype": None, "force": True}
    options["during"] = lambda model, step: torch.set_grad_enabled(step != 1)
    found = steps_of(llama, "cpu", "replayed", fault=lambda replay, number: number > 1 or replay(), **options)
    runs.assert_one_line(found)
    assert found.replays[0] and not any(found.replays[2:])
    runs.assert_agree(found, steps_of(llama, "cpu", "stock", **options), 1e-5)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_copy_does_not_replay_the_graphs_of_the_original(duplicate):
    with runs.running("replayed", "cpu"):
        stock, original = llama("cpu"), fb.unpad(llama("cpu"), cuda_graphs=True)
        stock_loss(original, batch := made_up_batch(stock, 0))[0].backward()
        original.zero_grad()
        for model in stock, (ours := duplicate(original)):
            mlp_of(model).up_proj.weight.data *= 2
            stock_loss(model, batch)[0].backward()
    assert relative(gradient_of(ours), gradient_of(stock)) < 1e-5 and not gradient_of(original).any()


@pytest.mark.parametrize("ending", [{"method": "off"}, {"cuda_graphs": False}, None], ids=str)
def test_the_graphs_go_when_replay_is_turned_off_or_the_model_goes(ending):
    with runs.running("replayed", "cpu") as counts:
        model = fb.unpad(llama("cpu"), cuda_graphs=True)
        stock_loss(model, made_up_batch(model, 0))[0].backward()
        assert len(counts.alive) == 2
        model = ending and fb.unpad(model, **ending)
        gc.collect()
        assert not counts.alive


def test_apply_replays():
    rows = [{"input_ids": row["input_ids"]} for row in trainers.text_rows()]
    stock, collator = trainers.classifier("cpu").eval(), fb.Collator(pad_token_id=0)
    with runs.running("replayed", "cpu") as counts:
        ours = fb.unpad(copy.deepcopy(stock), cuda_graphs=True)
        found, expected = (fb.apply(lambda x, m=model: m(**x).logits, rows, collator, 8) for model in (ours, stock))
    assert counts.replays >= len(rows) // 8 > counts.captures and relative(found, expected) < 1e-5
