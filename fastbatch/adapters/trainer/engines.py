"""The devices, engines and optimizers under which some batches cannot be trained on rightly."""

from importlib import metadata

from fastbatch.adapters.choice import KEEP_BATCHES
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.collators.kinds import parts_of
from fastbatch.models.known.kinds import has_head, is_sharded
from fastbatch.training.planning import capacity_of

# Before this, ZeRO's offload keeps only the last of several backward passes that it was not told of.
_DEEPSPEED_ADDS_PASSES = 0, 19


def refuse_for_unpadding(trainer: Trainer) -> None:
    _refuse_xla(trainer)
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if max(getattr(parallelism, "cp_size", 1), getattr(parallelism, "sp_size", 1)) > 1:
        raise ValueError(
            "attach cannot unpad under context or sequence parallelism, where a rank has only a piece of each row. "
            "Use fb.Collator alone."
        )


def refuse_for_plans(trainer: Trainer, splits: bool) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    _refuse_xla(trainer)
    if accelerator.split_batches:
        raise ValueError(
            "split_batches=True would cut batches that fastbatch has already dealt to ranks. "
            "Remove it from accelerator_config, and give the batch size per device."
        )
    parallelism = getattr(accelerator, "parallelism_config", None)
    if getattr(parallelism, "non_data_parallel_size", 1) > 1 or trainer.get_tp_size() > 1:
        raise ValueError(
            "These batches give each rank its own rows, which tensor and context parallelism do not allow. "
            "Use fb.Collator alone, or a sampler with your data-parallel rank= and world_size=."
        )
    if args.n_gpu > 1 and parts_of(trainer.data_collator).packer and not capacity_of(trainer.data_collator):
        raise ValueError(
            f"nn.DataParallel would cut the one flat line's bounds among {args.n_gpu} GPUs, and rows would leak. "
            "Launch with torchrun, set CUDA_VISIBLE_DEVICES to one GPU, or give the collator a capacity."
        )
    if splits and updates_in_backward(trainer):
        reason = f'optim="{_optimizer(trainer)}" updates weights in each backward pass, so no step can be split'
        raise ValueError(f"{reason}. {KEEP_BATCHES}")
    if splits and _offload_loses_passes(trainer):
        raise ValueError(f"DeepSpeed before 0.19 gets a split step wrong if it offloads the optimizer. {KEEP_BATCHES}")


def merging_obstacle(trainer: Trainer) -> str:
    """Names what needs each micro-batch to make its own pass through the model."""
    args, accelerator, model = trainer.args, trainer.accelerator, trainer.model_wrapped
    syncs = args.world_size > 1 and accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
    mode = getattr(accelerator.state.dynamo_plugin, "mode", None)
    obstacles = {
        "nn.DataParallel cuts each of them among the GPUs. Launch with torchrun": args.n_gpu > 1,
        "DeepSpeed reduces the gradients of each": trainer.is_deepspeed_enabled,
        "FSDP 1 needs a backward pass for each forward pass": has_head(model, "FullyShardedDataParallel"),
        "sync_each_batch reduces the gradients of each": syncs,
        "DDP's static_graph needs the same passes in each": getattr(model, "static_graph", False),
        "activation_offloading keeps activations for only one": getattr(args, "activation_offloading", False),
        f"torch.compile reuses the memory of each under {mode!r}": mode in ("reduce-overhead", "max-autotune"),
    }
    return next((text for text, holds in obstacles.items() if holds), "")


def is_prepared_later(trainer: Trainer) -> bool:
    """A model that is yet to be sharded cannot run."""
    return trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or is_sharded(trainer.model)


def _refuse_xla(trainer: Trainer) -> None:
    if trainer.args.device.type == "xla":
        raise ValueError(
            "attach does not work on XLA, which compiles each shape and loads batches in its own way. "
            'Use fb.Collator alone, with padding="max_length" or pad_to_multiple_of.'
        )


def updates_in_backward(trainer: Trainer) -> bool:
    return _optimizer(trainer).endswith("layerwise") or "lomo" in _optimizer(trainer)


def _optimizer(trainer: Trainer) -> str:
    return str(getattr(trainer.args.optim, "value", trainer.args.optim))


def _offload_loses_passes(trainer: Trainer) -> bool:
    if not trainer.is_deepspeed_enabled:
        return False
    zero = trainer.accelerator.state.deepspeed_plugin.deepspeed_config.get("zero_optimization", {})
    offloads = zero.get("cpu_offload") or (zero.get("offload_optimizer") or {}).get("device", "none") != "none"
    installed = metadata.version("deepspeed")
    return bool(offloads) and tuple(map(int, installed.split(".")[:2])) < _DEEPSPEED_ADDS_PASSES
