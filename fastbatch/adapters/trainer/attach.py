"""Putting stand-ins and callbacks on a trainer, and taking them off again."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastbatch.adapters.choice import Choice
from fastbatch.adapters.trainer import upstream
from fastbatch.adapters.trainer.checkpoints import saved_plan
from fastbatch.adapters.trainer.columns import column_stand_ins
from fastbatch.adapters.trainer.engines import refuse_for_unpadding
from fastbatch.adapters.trainer.rollouts import Rollouts, makes_rollouts
from fastbatch.adapters.trainer.stand_ins import put_on, take_off
from fastbatch.adapters.trainer.unpad import Unpadding
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.collators.kinds import parts_of
from fastbatch.streams.batch_stream import BatchStream, collator_of


def attach_to(trainer: Trainer, choice: Choice) -> None:
    stream = trainer.train_dataset if isinstance(trainer.train_dataset, BatchStream) else None
    packs = parts_of(trainer.data_collator if stream is None else collator_of(stream)).packer is not None
    if packs and choice.strategy == "unpadded":
        raise ValueError("Packed batches have no padding to take out. Pass attach no strategy, or do not pack.")
    # Packs have no padding, and a sampler that is passed leaves the model alone.
    unpads = choice.strategy == "unpadded" or (choice.planner is None and not packs)
    if unpads:
        refuse_for_unpadding(trainer)
    planned = None
    if packs or stream is not None or not choice.is_default:
        from fastbatch.adapters.planned.attach import PlannedTraining

        planned = PlannedTraining(trainer, choice)  # Bad options fail here, before the trainer has been changed.

    detach(trainer)
    put_on(trainer, column_stand_ins(trainer))
    if unpads:
        put_on(trainer, (unpadding := Unpadding(trainer, choice)).start())
    if unpads and planned is None and makes_rollouts(trainer):
        trainer.callback_handler.callbacks.append(rollouts := Rollouts(trainer, unpadding))
        put_on(trainer, {upstream.PREPARES_INPUTS: rollouts.stand_in(getattr(trainer, upstream.PREPARES_INPUTS))})
    run = getattr(trainer, upstream.RUNS_TRAINING)
    if planned is None:
        put_on(trainer, {upstream.RUNS_TRAINING: partial(_run_or_finish_plan, trainer, run)})
        return
    try:
        put_on(trainer, planned.start() | {upstream.RUNS_TRAINING: partial(planned.run, run)})
    except BaseException:
        detach(trainer)
        raise


def _run_or_finish_plan(trainer: Trainer, run: Callable[..., object], *arguments: object, **options: Any) -> object:
    """A run that was begun on a plan ends on it: Trainer would skip other rows than those that were seen."""
    if (saved := saved_plan(options.get("resume_from_checkpoint"))) is None:
        return run(*arguments, **options)
    from fastbatch.adapters.planned.attach import plan_resumed

    with plan_resumed(trainer, saved) as planned:
        return planned.run(run, *arguments, **options)


def detach(trainer: Trainer) -> None:
    take_off(trainer)
    callbacks = trainer.callback_handler.callbacks
    callbacks[:] = [
        callback for callback in callbacks if not type(callback).__module__.startswith("fastbatch.adapters")
    ]
