"""Each private name of transformers and torch that models/ leans on, so that an upgrade which moves one says so."""

import inspect
from functools import partial

import accelerate.hooks
import peft
import plain_kernels
import pytest
import torch
import transformers
from families import VERSION_5, small
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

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
    children, places = upstream.children_of(model), upstream.tensor_places([norm := torch.nn.BatchNorm1d(1)])
    model.append(norm)
    assert list(children.values()) == [norm]
    assert {name: id(table[name]) for table, name in places} == {
        name: id(x) for name, x in norm.state_dict(keep_vars=True).items()
    }


@pytest.mark.parametrize("for_all", [False, True])
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_each_kind_of_hook_lands_in_a_table_that_we_hold(monkeypatch, kind, for_all):
    monkeypatch.setattr(torch.nn.modules.module, "_global_is_full_backward_hook", None)  # It outlives the hook.
    tables = upstream.hook_tables([layer := torch.nn.Identity()])
    owner, name = (torch.nn.modules.module, f"module_{kind}") if for_all else (layer, kind)
    with getattr(owner, f"register_{name}_hook")(print):
        assert [hook for table in tables for hook in table.values()] == [print]


def test_a_weights_hooks_are_found():
    weight = torch.nn.Parameter(torch.ones(()))
    assert upstream.hooks_of_weight(weight) == []
    weight.register_hook(first := lambda gradient: gradient)
    weight.register_post_accumulate_grad_hook(second := lambda _: None)
    assert upstream.hooks_of_weight(weight) == [first, second]


def test_accelerate_keeps_its_hook_where_we_look():
    layer = accelerate.hooks.add_hook_to_module(torch.nn.Identity(), hook := accelerate.hooks.ModelHook())
    assert vars(layer)[upstream.ACCELERATE_HOOK] is hook


def test_peft_keeps_an_adapters_settings_where_we_look():
    model = peft.get_peft_model(small("llama"), peft.LoraConfig(r=2, lora_alpha=6, target_modules=["v_proj"]), "a")
    model.merge_adapter()
    layer = model.layers[0].self_attn.v_proj
    assert [vars(layer)[name] for name in upstream.ADAPTER_SETTINGS] == [False, ["a"], ["a"], {"a": 3}]


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_is_seen_with_its_options(reentrant):
    model = small("deberta-v2")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert {own.keywords["use_reentrant"] for own in upstream.checkpoint_functions(model.modules())} == {reentrant}
    model.gradient_checkpointing_disable()
    assert not upstream.checkpoint_functions(model.modules())


def test_transforms_are_seen():
    seen = []
    torch.func.grad(lambda x: seen.append(upstream.is_transforming()) or x)(torch.ones(()))
    assert [*seen, upstream.is_transforming()] == [True, False]


@pytest.mark.parametrize(
    ("family", "head"), [("llama", "ForCausalLM"), ("gpt2", "ForCausalLM"), ("llama", "ForSequenceClassification")]
)
def test_a_heads_own_loss_function_and_an_assigned_one_are_where_we_look(family, head):
    model = small(family, head)
    assert upstream.loss_of(model) is model.loss_function
    model.loss_function = print
    assert vars(model)[upstream.LOSS_FUNCTION] is print


def test_a_registered_attention_is_found_with_its_mask_function(monkeypatch):
    for registry, function in ((transformers.AttentionInterface, print), (transformers.AttentionMaskInterface, repr)):
        monkeypatch.setattr(registry, "_global_mapping", dict(registry._global_mapping))
        registry.register("own", function)
    assert upstream.attention_functions("own") == [print, repr]


def test_a_buffer_is_cut_into_views_and_filled_in_one_call_each():
    buffer, parts = torch.zeros(7), [torch.ones(2, 3), torch.full((1,), 2.0)]
    views = upstream.views_like(buffer, parts)
    upstream.copy_all(views, parts)
    assert [view.shape for view in views] == [part.shape for part in parts]
    assert buffer.tolist() == [1] * 6 + [2]


def test_nested_values_are_flattened_and_put_together_again():
    leaves, form = upstream.flatten(([1, 2], {"a": 3}))
    assert upstream.unflatten([-leaf for leaf in leaves], form) == ([-1, -2], {"a": -3})


def test_a_policy_of_selective_checkpointing_is_asked_about_a_kernel_by_the_name_of_sdpa():
    def policy(_, operator, *args, **options):
        asked.append(operator)
        return CheckpointPolicy.PREFER_RECOMPUTE

    def attend(x):
        with upstream.saved_like_sdpa():
            return upstream.flash_attention(x, x, x, bounds, bounds, 3, 3, 0.0, False, False)[0]

    asked, bounds, parts = [], torch.tensor([0, 3], dtype=torch.int32), torch.ones(3, 1, 8, dtype=torch.bfloat16)
    contexts = partial(create_selective_checkpoint_contexts, policy)
    with plain_kernels.registered():
        checkpoint(attend, parts.requires_grad_(), use_reentrant=False, context_fn=contexts)
    assert torch.ops.aten._scaled_dot_product_flash_attention.default in asked
    assert upstream.flash_attention not in asked


def test_allowing_tf32_is_seen(request):
    request.addfinalizer(partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
    torch.set_float32_matmul_precision("highest")
    exact = upstream.matmul_precision()
    torch.set_float32_matmul_precision("high")
    assert upstream.matmul_precision() != exact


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
