"""Trainer on a packed stream, stopped at each step. On two ranks when torchrun runs this file."""

import datasets
from processes import run_as_rank
from toys import Stream, named_rows
from trainer_runs import tiny, trainer_of, weights_of

import fastbatch as fb

ROWS = [{"input_ids": row["input_ids"]} for row in named_rows(45)]
STEPS = 12
# (the source, workers)
CASES = [("shards", 0), ("shards", 2), ("shuffled", 2), ("plain", 0)]


def stream_trainer(folder, source, workers, **arguments):
    rows = datasets.Dataset.from_list(ROWS).to_iterable_dataset(num_shards=4)
    rows = {"shards": rows, "shuffled": rows.shuffle(seed=0, buffer_size=9), "plain": Stream(ROWS, "shuffles")}[source]
    model = tiny("ForCausalLM", "llama", attention_dropout=0.1)
    arguments |= {"dataloader_num_workers": workers, "gradient_accumulation_steps": 1 + (source == "plain")}
    trainer = trainer_of(
        folder,
        model,
        rows,
        fb.PackingCollator(capacity=20),
        max_steps=STEPS,
        learning_rate=0.01,
        per_device_train_batch_size=3,
        **arguments,
    )
    fb.attach(trainer, buffer_size=12, too_long="split")
    return trainer


def resumed(folder, source, workers):
    """The batches of each step and the weights: of the unbroken run, and of one from each checkpoint."""
    folder = folder / f"{source}{workers}"

    def run(step=0, **arguments):
        trainer, seen = stream_trainer(folder, source, workers, **arguments), []
        trainer.model.register_forward_pre_hook(
            lambda _, __, inputs: seen.append((trainer.state.global_step, inputs["input_ids"].tolist())),
            with_kwargs=True,
        )
        trainer.train(str(folder / f"checkpoint-{step}") if step else None)
        trainer.accelerator.wait_for_everyone()
        return seen, weights_of(trainer.model)

    return run(save_strategy="steps", save_steps=1), [run(step) for step in range(1, STEPS)]


if __name__ == "__main__":
    run_as_rank([(resumed, *case) for case in CASES])
