"""TRL and sentence-transformers on two ranks, when torchrun runs this file."""

import torch
import torch.distributed.nn
import transformers
from prefix_runs import with_prefixes
from processes import run_as_rank
from sentence_trainers import run, sentence_trainer
from torch.distributed import all_gather_into_tensor
from trainer_runs import TASKS, task_rows, trainer_of
from trl_trainers import trl_trainer, update_of

import fastbatch as fb

STRATEGIES = {
    "unpadded": {"strategy": "unpadded"},
    "balanced": {"balance_ranks": True},
    "uniform": {"strategy": "uniform"},
    "split": {"strategy": "split", "micro_batches": 2},
}


def of_trl(folder, kind, strategy):
    """All rows make one step."""
    arguments = {"num_generations": 4, "max_completion_length": 4, "max_steps": 1} if kind == "GRPO" else {}
    return [update_of(trl_trainer(folder, kind, **arguments), **own)[0] for own in (STRATEGIES[strategy], {})]


def of_sentences(folder, case, strategy):
    """All rows make one step where they are dealt anew."""
    arguments = {"per_device_train_batch_size": 4 if strategy == "unpadded" else 16}
    arguments |= {"ddp_find_unused_parameters": case != "cross"}  # The stock cross-encoder fails with it.
    return [run(sentence_trainer(folder, case, **arguments), **own)[0] for own in (STRATEGIES[strategy], {})]


def uneven(folder, kind):
    """The ranks' last batches differ in their rows, in training and in evaluation."""
    trainer = trl_trainer(folder, kind, per_device_train_batch_size=3, per_device_eval_batch_size=3)
    trainer.train_dataset = trainer.train_dataset.take(15)
    update_of(trainer, balance_ranks=True)
    return trainer.state.global_step, trainer.evaluate(trainer.train_dataset)["eval_loss"]


def uneven_in_own_steps(folder):
    """The same under a subclass's `training_step`, which gets no weights."""
    trainer = trl_trainer(folder, "DPO", per_device_train_batch_size=3)
    stock = type(trainer)
    step = stock.training_step
    trainer.__class__ = type("Own", (stock,), {"training_step": lambda *given: step(*given)})
    trainer.train_dataset = trainer.train_dataset.take(15)
    update_of(trainer, strategy="uniform", loss_mean="rows", force=True)
    return trainer.state.global_step


class Gathering(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        if self.pads:
            torch.distributed.all_gather_object([None] * 2, outputs.logits.tolist())
        elif self.args.dataloader_drop_last:
            torch.distributed.nn.all_gather(outputs.logits)
        else:
            all_gather_into_tensor(torch.empty(2 * len(outputs.logits), 3), outputs.logits.detach())
        return (outputs.loss, outputs) if return_outputs else outputs.loss


def gathering(folder, strategy, drop_last, pads):
    """What is said of a loss that gathers its rows, or else the steps of an epoch."""
    rows, arguments = task_rows("classification", 21), {"dataloader_drop_last": drop_last, "num_train_epochs": 1}
    trainer = trainer_of(folder, TASKS["classification"](), rows, kind=Gathering, learning_rate=0.01, **arguments)
    trainer.pads = pads
    try:
        fb.attach(trainer, loss_mean="rows" if drop_last else None, **STRATEGIES[strategy])
        trainer.train()
    except ValueError as error:
        return str(error)
    assert trainer.evaluate(rows)["eval_loss"] > 0
    assert trainer.predict(rows).label_ids.tolist() == [row["labels"] for row in rows]
    return trainer.state.global_step


PLANNED = ["balanced", "uniform", "split"]
GATHERINGS = [(strategy, *case) for strategy in PLANNED for case in ((False, False), (True, False), (False, True))]
UPDATES = [
    *((of_trl, kind, strategy) for kind in ("SFT", "DPO", "Reward") for strategy in ("unpadded", "uniform", "split")),
    (of_trl, "SFT", "balanced"),
    (of_trl, "GRPO", "unpadded"),
    *((of_sentences, case, "unpadded") for case in ("in-batch negatives", "cached", "dict")),
    *((of_sentences, case, strategy) for case in ("scored", "cross") for strategy in ("unpadded", "uniform", "split")),
]

UNEVEN = [(uneven, "DPO"), (uneven, "Reward"), (uneven_in_own_steps,)]
SHARING = [(with_prefixes, kind) for kind in ("SFT", "DPO", "Reward", "GRPO")]

if __name__ == "__main__":
    run_as_rank([*UPDATES, *SHARING, *UNEVEN, *((gathering, *case) for case in GATHERINGS)])
