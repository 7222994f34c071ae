"""Each private name of transformers and torch that models/ leans on, so that an upgrade which moves one says so."""

import inspect

import pytest
import torch
from families import VERSION_5, small

from fastbatch.models import upstream


def test_a_config_keeps_its_attentions_name_where_we_switch_it():
    model = small("llama", attention="eager")
    assert upstream.attention_name(model.config) == "eager"
    assert upstream.configs_of(model) == [model.config]
    with upstream.attention_named("sdpa", [model.config]):
        assert model.config._attn_implementation == "sdpa"
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("family", ["llama", "gpt2", *(["bert"] if VERSION_5 else [])])
def test_attention_modules_are_found_with_their_eager_function(family):
    found = list(filter(upstream.looks_up_attention, small(family).modules()))
    assert len(found) == 2
    parameters = list(inspect.signature(upstream.eager_attention_of(type(found[0]))).parameters)
    assert parameters[:5] == ["module", "query", "key", "value", "attention_mask"]


def test_data_parallel_copies_a_module_by_the_method_that_we_replace():
    assert upstream.REPLICATE in torch.nn.parallel.replicate.__code__.co_names
    assert isinstance(getattr(torch.nn.Linear(1, 1), upstream.REPLICATE)(), torch.nn.Linear)


def test_a_child_can_be_taken_away_for_a_while():
    model = small("bert")
    pooler = model.pooler
    with upstream.without_child(model, "pooler"):
        assert model.pooler is None
    assert model.pooler is pooler


def test_a_compiled_model_keeps_its_own_where_we_look():
    model = torch.nn.Linear(1, 1)
    assert getattr(torch.compile(model, backend="eager"), upstream.COMPILED) is model
