"""Each private name of Trainer and accelerate that we lean on, so that an upgrade which moves one says so."""

import inspect
from collections import namedtuple

import pytest
import torch
import transformers
from trainer_runs import VERSION_5, task_rows, tiny, trainer_of
from transformers.trainer_utils import EvalLoopOutput

import fastbatch as fb
from fastbatch.adapters.trainer import upstream


@pytest.fixture
def trainer(tmp_path):
    model, rows = tiny("ForSequenceClassification", num_labels=3), task_rows("classification", 8)
    return trainer_of(tmp_path, model, rows, per_device_train_batch_size=3)


def test_trainer_keeps_its_batch_size_and_columns(trainer):
    assert upstream.batch_size(trainer) == 3
    assert {"input_ids", "labels", "label"} <= set(upstream.model_columns(trainer))


def test_trainer_calls_the_methods_that_we_look_at_or_replace():
    assert upstream.MAKES_SAMPLER in inspect.getsource(transformers.Trainer.get_train_dataloader)
    assert upstream.MAKES_EVALUATION_SAMPLER in inspect.getsource(transformers.Trainer.get_eval_dataloader)
    for name in upstream.REMOVE_COLUMNS:
        assert f"self.{name}(" in inspect.getsource(transformers.Trainer._get_dataloader)
    assert f"self.{upstream.PREPARES_INPUTS}(" in inspect.getsource(transformers.Trainer.training_step)
    assert not VERSION_5 or f"self.{upstream.CLIPS_GRADIENTS}(" in inspect.getsource(transformers.Trainer)
    assert "save_to_json" in inspect.getsource(getattr(transformers.Trainer, upstream.SAVES_CHECKPOINT))
    assert f"self.{upstream.RUNS_TRAINING}" in inspect.getsource(transformers.Trainer.train)
    assert "resume_from_checkpoint=resume_from_checkpoint" in inspect.getsource(transformers.Trainer.train)
    assert len(inspect.signature(getattr(transformers.Trainer, upstream.COUNTS_ITEMS)).parameters) == 3


def test_accelerate_can_be_told_not_to_sync(trainer):
    for syncing in (False, True):
        upstream.set_syncing(trainer, syncing)
        assert trainer.accelerator.sync_gradients is syncing


def test_what_is_no_trainer_is_refused():
    with pytest.raises(TypeError, match="not Linear"):
        fb.attach(torch.nn.Linear(1, 1))


def test_an_evaluation_keeps_the_further_fields_of_its_output():
    output = namedtuple("Output", [*EvalLoopOutput._fields, "own"])(1, 2, 3, 4, 5)
    assert upstream.with_results(output, 6, 7) == (6, 7, 3, 4, 5)


@pytest.mark.skipif(not VERSION_5, reason="TRL needs transformers 5")
def test_trl_holds_its_micro_batches_ready():
    import trl

    for kind in (trl.GRPOTrainer, trl.RLOOTrainer):
        assert {*upstream.OF_ROLLOUTS, upstream.SCORES_ROLLOUTS} <= vars(kind).keys()
        assert "self.reward_funcs" in inspect.getsource(getattr(kind, upstream.SCORES_ROLLOUTS))
        assert "inputs = self._buffered_inputs[" in inspect.getsource(getattr(kind, upstream.PREPARES_INPUTS))


def test_a_unit_of_fsdp_2_knows_its_modules_and_gathers_them_for_a_backward_pass():
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    assert callable(FSDPModule._get_fsdp_state) and callable(FSDPModule.unshard)
    assert "self._modules = modules" in inspect.getsource(FSDPState.init)
    assert len(inspect.signature(FSDPState._pre_backward).parameters) == 2
    assert ".pre_backward(" in inspect.getsource(FSDPState._pre_backward)
