"""TRL's trainers on rows that begin alike: on one rank, and on two through framework_runs.py."""

from trainer_runs import weights_of
from trl_trainers import trl_trainer, update_of
from unpadded_runs import logged_lines

import fastbatch as fb
from fastbatch.adapters.trainer.savings_log import SavingsLog

ROLLOUTS = {"num_generations": 4, "max_completion_length": 6, "gradient_accumulation_steps": 4, "max_steps": 2}


def sharing_trainer(folder, kind, **arguments):
    usual = {"per_device_train_batch_size": 4, "learning_rate": 0.02} | (ROLLOUTS if kind in ("GRPO", "RLOO") else {})
    return trl_trainer(folder, kind, " a b" * 20, **usual | arguments)


def with_prefixes(folder, kind, **arguments):
    """The error of the weights' update, the tokens computed, the real ones, and the log."""
    expected = update_of(sharing_trainer(folder, kind, **arguments))[0]
    trainer = sharing_trainer(folder, kind, **arguments)
    before = weights_of(trainer.model)
    with logged_lines() as lines:
        fb.attach(trainer)
        trainer.train()
    (tokens,) = (own.tokens for own in trainer.callback_handler.callbacks if isinstance(own, SavingsLog))
    error = float((weights_of(trainer.model) - before - expected).norm() / expected.norm())
    return {"error": error, "tokens": tokens.computed, "line": tokens.computed + tokens.shared, "log": lines}
