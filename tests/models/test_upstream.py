"""Each private name of transformers and torch that models/ leans on, so that an upgrade which moves one says so."""

import inspect

import pytest
import torch
from families import VERSION_5, small

from fastbatch.models.known import upstream


def test_a_config_names_its_attention_where_we_look():
    assert upstream.attention_name(small("llama", attention="eager").config) == "eager"


@pytest.mark.parametrize("family", ["llama", "gpt2", *(["bert"] if VERSION_5 else [])])
def test_attention_modules_are_found_with_their_eager_function(family):
    found = list(filter(upstream.may_look_up_attention, small(family).modules()))
    assert len(found) == 2
    parameters = list(inspect.signature(upstream.eager_attention_of(type(found[0]))).parameters)
    assert parameters[:5] == ["module", "query", "key", "value", "attention_mask"]


def test_data_parallel_copies_a_module_by_the_method_that_we_replace():
    assert upstream.REPLICATE in torch.nn.parallel.replicate.__code__.co_names
    layer = torch.nn.Linear(1, 1)
    assert upstream.is_replica(getattr(layer, upstream.REPLICATE)())
    assert not upstream.is_replica(layer)


def test_a_modules_tables_are_its_own():
    model = torch.nn.Sequential()
    children, (before, after) = upstream.children_of(model), upstream.hooks_of(model)
    model.append(layer := torch.nn.Identity())
    model.register_forward_pre_hook(print), model.register_forward_hook(repr)
    assert [*children.values(), *before.values(), *after.values()] == [layer, print, repr]


@pytest.mark.parametrize("reentrant", [True, False])
def test_reentrant_checkpointing_is_seen(reentrant):
    model = small("deberta-v2")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert upstream.checkpoints_reentrantly(model.modules()) == reentrant
    model.gradient_checkpointing_disable()
    assert not upstream.checkpoints_reentrantly(model.modules())


def test_transforms_and_backward_passes_are_seen():
    seen, x = [], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append(upstream.is_in_backward()))
    x.backward()
    torch.func.grad(lambda x: seen.append(upstream.is_transforming()) or x)(x.detach())
    assert [*seen, upstream.is_in_backward(), upstream.is_transforming()] == [True, True, False, False]


def test_a_views_base_and_an_assigned_loss_function_are_where_we_look():
    model, weight = small("llama", "ForCausalLM"), torch.nn.Parameter(torch.ones(2))
    model.loss_function = print
    assert vars(model)[upstream.LOSS_FUNCTION] is print
    assert upstream.is_view_of(weight[:1], torch.nn.Parameter)
    assert not upstream.is_view_of(weight[:1].detach(), torch.nn.Parameter)


def test_a_compiled_model_keeps_its_own_where_we_look():
    model = torch.nn.Linear(1, 1)
    assert getattr(torch.compile(model, backend="eager"), upstream.COMPILED) is model
    model.compile(backend="eager")
    assert vars(model)[upstream.COMPILED_CALL]
    assert upstream.is_compiled(model) and upstream.is_compiled(torch.compile(torch.nn.ReLU(), backend="eager"))
    assert not upstream.is_compiled(torch.nn.ReLU())


def test_a_copy_of_a_config_has_another_attention_and_leaves_the_original_alone():
    config = small("llama").config
    assert upstream.attention_name(upstream.with_attention(config, "other")) == "other"
    assert upstream.attention_name(config) == "sdpa"


def test_the_compiler_can_be_found_turned_off_and_allowed_more_graphs():
    graphs, found = [], []
    torch.compiler.reset()

    @torch.compiler.disable(recursive=False)
    def look():
        found.append(upstream.set_compiler(None))
        upstream.set_compiler(found[-1])

    look(), torch.compile(lambda: look(), backend="eager")()
    assert found[0] is None and callable(found[1])
    with torch.compiler.set_stance("force_eager"):
        assert upstream.is_told_not_to_compile()
    assert not upstream.is_told_not_to_compile()

    doubled = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    with upstream.graphs_allowed(10):
        for size in range(2, 14):
            doubled(torch.ones(size))
    assert len(graphs) == 10
    torch.compiler.reset()
    for size in range(2, 5):
        upstream.mark_dynamic(values := torch.ones(size), 0)
        doubled(values)
    assert len(graphs) == 11
