"""Trainer under the engine that ENGINE names, on two CPU ranks, when torchrun runs this file."""

import os
import sys
import warnings
from contextlib import nullcontext

import datasets
import torch
import transformers
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.state import PartialState
from accelerate.utils import DistributedType
from families import small
from processes import run_as_rank
from same_runs import against_stock
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from trainer_runs import TASKS, MaskedMean, task_rows, tiny, trainer_of, weights_of
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trees import random_rows

import fastbatch as fb

ENGINE = os.environ.get("ENGINE", "")
SPLIT = {"strategy": "split", "micro_batches": 3}
# name: (task, options)
CASES = {
    "balanced": ("causal", {"balance_ranks": True}),
    "uniform": ("causal", {"strategy": "uniform"}),
    "split": ("causal", SPLIT),
    "split where it pays": ("classification", {"strategy": "split"}),
    "budget": ("causal", {"max_tokens": 70}),
    "packing": ("packed", {}),
    "packing of an unlisted family": ("packed", {}),
    "a batch without labels": ("few labels", SPLIT),
}


def let_deepspeed_run_on_the_cpu():
    from deepspeed.comm.torch import TorchBackend

    # Or it would compile an extension. As an attribute, `deepspeed.comm.torch` is torch itself.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    # Before 0.19 it gathers into weights with gradients on, which gloo does not allow.
    TorchBackend.all_gather_into_tensor = torch.no_grad()(TorchBackend.all_gather_into_tensor)
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
    PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))


def deepspeed_arguments():
    zero = {"stage": int(ENGINE[4]), "stage3_param_persistence_threshold": 0}
    zero |= {"offload_optimizer": {"device": "cpu"}} if "offload" in ENGINE else {}
    sizes = dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    config = sizes | {"zero_optimization": zero, "zero_allow_untested_optimizer": True, "gradient_clipping": 0.0}
    config["zero_force_ds_cpu_optimizer"] = False
    return {"deepspeed": config, "use_cpu": False, "dataloader_pin_memory": False}


def turn_fsdp_on(trainer):
    """accelerate does that only on accelerators."""
    options = {"fsdp_version": int(ENGINE[-1]), "auto_wrap_policy": "transformer_based_wrap"}
    layers = {type(part).__name__ for part in trainer.model.modules() if type(part).__name__.endswith("Layer")}
    options |= {"transformer_cls_names_to_wrap": sorted(layers)}
    PartialState().device = trainer.accelerator.state.device = torch.device("cpu")  # FSDP takes "cpu:0" for another.
    first = {"use_orig_params": True, "sync_module_states": False} if ENGINE == "fsdp1" else {}
    trainer.accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(**options, **first)
    PartialState().distributed_type = trainer.accelerator.state.distributed_type = DistributedType.FSDP
    trainer.is_fsdp_enabled = True


def made(folder, task, model, collator=None, rows=None, **arguments):
    arguments |= deepspeed_arguments() if ENGINE.startswith("zero") else {}
    if PartialState._shared_state and ENGINE.startswith("fsdp"):
        PartialState().distributed_type = DistributedType.MULTI_CPU
    if ENGINE == "zero3":  # As `from_pretrained` does.
        import deepspeed

        deepspeed.zero.Init(module=model, config_dict_or_path={"train_micro_batch_size_per_gpu": 1})
    kind = MaskedMean if task == "few labels" else transformers.Trainer
    trainer = trainer_of(folder, model, rows or task_rows(task, 32), collator, kind, learning_rate=0.05, **arguments)
    if ENGINE.startswith("fsdp"):
        turn_fsdp_on(trainer)
    return trainer


def whole_weights(model):
    gathering = nullcontext()
    if isinstance(model, FullyShardedDataParallel):
        gathering = FullyShardedDataParallel.summon_full_params(model)
    elif ENGINE == "zero3":
        import deepspeed

        gathering = deepspeed.zero.GatheredParameters(list(model.parameters()))
    for part in model.modules():
        if isinstance(part, FSDPModule):
            part.reshard()
    with gathering:
        return torch.cat([getattr(w, "full_tensor", w.detach)().detach().flatten() for w in model.parameters()])


def update(folder, case, accumulated):
    """An epoch's update and logged loss, the loss of an evaluation, and the passes that put their sync off."""
    (task, options), collator, put_off = CASES[case], None, []
    unset_hf_deepspeed_config()  # Or the last run's would shard the model before it has its weights.
    model = tiny("ForCausalLM", "smollm3") if "unlisted" in case else TASKS.get(task, TASKS["causal"])()
    model.config.use_cache, before = False, torch.cat([weight.detach().flatten() for weight in model.parameters()])
    if task == "packed":
        collator = fb.PackingCollator(capacity=48)
    arguments = {"gradient_accumulation_steps": accumulated, "per_device_train_batch_size": 2 if collator else 4}
    trainer = made(folder, task, model, collator, num_train_epochs=1, **arguments)
    trainer.accelerator.no_sync = lambda model: put_off.append(1) or Accelerator.no_sync(trainer.accelerator, model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fb.attach(trainer, **options)
        result = trainer.train()
    evaluated = None if task == "few labels" else trainer.evaluate(datasets.Dataset.from_list(task_rows(task, 9)))
    return {
        "engine": type(trainer.model_wrapped).__name__,
        "update": whole_weights(trainer.model) - before,
        "loss": result.training_loss,
        "evaluation": evaluated["eval_loss"] if evaluated else 0,
        "put off": len(put_off),
        "warnings": [str(own.message) for own in caught if "fastbatch" in str(own.message)],
    }


def same_run(folder, task, accumulated):
    """The default against the stock trainer under the same engine."""

    def make():
        unset_hf_deepspeed_config()
        model = TASKS[task]()
        model.config.use_cache, before[:] = False, [weights_of(model)]
        return made(folder, task, model, num_train_epochs=1, gradient_accumulation_steps=accumulated, logging_steps=1)

    before = []
    return against_stock(make, whole_weights, task_rows(task, 9), lambda _: before[0])


def with_prefixes(folder, family):
    """The same on rows that begin alike. The ranks' trees, and their mixers' groups, differ."""
    rows = [{"input_ids": [9] * 9 + row, "labels": [9] * 9 + row} for row in random_rows(0, 32, 60)]

    def make():
        unset_hf_deepspeed_config()
        model = small(family, "ForCausalLM", use_cache=False)
        before[:] = [weights_of(model)]
        return made(folder, "causal", model, rows=rows, num_train_epochs=1, logging_steps=1)

    before = []
    return against_stock(make, whole_weights, None, lambda _: before[0])


def leaking(folder):
    """What is said of a family whose packed rows leak."""
    unset_hf_deepspeed_config()
    trainer = made(folder, "packed", tiny("ForCausalLM", "opt", ffn_dim=16), fb.PackingCollator(capacity=48))
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, __, tokens: tokens.cumsum(1))
    try:
        fb.attach(trainer)
        trainer.train()
    except ValueError as error:
        return str(error), trainer.state.global_step


SAME_RUNS = [("causal", 1), ("causal", 2), ("classification", 2)]
SHARING = "llama", "qwen3_5_text", "lfm2"
RUNS = [*((same_run, *case) for case in SAME_RUNS), *((with_prefixes, family) for family in SHARING)]
if ENGINE != "zero2 with offload":
    RUNS += [*((update, case, accumulated) for case in CASES for accumulated in (1, 2)), (leaking,)]

if __name__ == "__main__":
    if ENGINE.startswith("zero"):
        let_deepspeed_run_on_the_cpu()
    run_as_rank(RUNS)
