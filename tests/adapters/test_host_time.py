"""What `attach` spares the host outside the model, with the stock results: walks over modules, and slow tensors."""

import copy
import pickle
from unittest import mock

import peft
import pytest
import torch
import transformers
from families import small
from trainer_runs import task_rows, tiny, trainer_of

import fastbatch as fb
from fastbatch.adapters.trainer.host import Walks, quick_tensors
from fastbatch.models.patching.scratch import scratch

ALL = "train", "num_parameters", "named_modules", "get_model_status"


@pytest.fixture
def model():
    return peft.get_peft_model(small("llama", "ForCausalLM"), peft.LoraConfig(target_modules="all-linear"))


def answers_of(model):
    model.train()
    with model.disable_adapter():
        status = model.get_model_status().enabled
    names = [[name for name, _ in part.named_parameters("x")] for part in (model, model.base_model.model)]
    counts = model.num_parameters(), model.num_parameters(only_trainable=True, exclude_embeddings=True)
    return list(model.modules()), names, counts, status, model.get_model_status().enabled


CHANGES = {
    "none": lambda model: None,
    "a layer": lambda model: setattr(model.base_model.model.model.layers[0].mlp, "act_fn", torch.nn.PReLU()),
    "a weight": lambda model: setattr(model.lm_head, "weight", torch.nn.Parameter(torch.ones(3, 3))),
    "a mode": lambda model: model.lm_head.eval(),
    "adapters off": lambda model: model.base_model.disable_adapter_layers(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_spared_walks_give_the_stock_answers_after_any_change(model, change):
    before, walks = dict(vars(model)), Walks(model)
    with walks.spared(*ALL):
        answers_of(model)
    CHANGES[change](model)
    with (Walks(model) if walks.has_changed() else walks).spared(*ALL):
        found = answers_of(model)
    assert all(part.training for part in model.modules())
    assert found == answers_of(model) and vars(model).keys() == before.keys()


def test_a_second_walk_visits_no_module(model):
    with Walks(model).spared(*ALL):
        ask = [model.train, model.num_parameters, model.get_model_status, lambda: list(model.parameters())]
        [question() for question in ask]
        with mock.patch.object(torch.nn.Module, "named_modules", side_effect=AssertionError):
            assert all(question() for question in ask)


def test_a_layer_that_is_added_meanwhile_is_listed_and_a_copy_lists_its_own(model):
    with Walks(model).spared(*ALL):
        list(model.modules())
        with scratch(model, torch.device("cpu")) as twin:
            assert set(twin.modules()).isdisjoint(model.modules())
        assert set(copy.deepcopy(model).modules()).isdisjoint(model.modules())
        model.lm_head.added = torch.nn.ReLU()
        assert model.lm_head.added in model.modules()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_model_that_is_copied_meanwhile_has_modes_of_its_own(model, duplicate):
    with Walks(model.train()).spared(*ALL):
        twin = duplicate(model)
    assert all(part.training for part in twin.eval().train().modules())


COLUMNS = {
    "ids": [[1, 2], [3, 2**40]],
    "choices": [[[1, 2], [3, 4]]],
    "floats": [[0.5, 1], [2, 3]],
    "flags": [[True, False]],
    "flags among ids": [[True, 2]],
    "labels": [1, 0],
    "empty rows": [[], []],
    "tensors": [[torch.tensor(1), torch.tensor(2)]],
    "uneven": [[1], [2, 3]],
    "text": [["a"]],
    "missing": [[None]],
    "too large": [[2**63]],
}


@pytest.mark.parametrize("options", [{}, {"prepend_batch_axis": True}, {"tensor_type": "np"}], ids=str)
@pytest.mark.parametrize("name", COLUMNS)
def test_quick_tensors_are_the_stock_ones(name, options):
    def made():
        try:
            column = transformers.BatchEncoding({name: COLUMNS[name]}, **{"tensor_type": "pt"} | options)[name]
        except ValueError as error:
            return str(error)
        return type(column), column.dtype, column.shape, repr(column)

    with quick_tensors():
        found = made()
    assert found == made()


def test_the_trainers_own_batches_get_quick_tensors(tmp_path, tokenizer_of):
    collator, stock = (
        transformers.DataCollatorWithPadding(tokenizer_of("bert")),
        vars(transformers.BatchEncoding).copy(),
    )
    model, rows = tiny("ForSequenceClassification", num_labels=3), task_rows("classification", 8)
    fb.attach(trainer := trainer_of(tmp_path, model, rows, collator, max_steps=1))
    with mock.patch("torch.tensor", side_effect=torch.tensor) as slow:
        trainer.train()
    given = [call.args[0] for call in slow.call_args_list]
    assert given and not any(isinstance(rows, list) and isinstance(rows[0], list) for rows in given)
    assert vars(transformers.BatchEncoding) == stock
