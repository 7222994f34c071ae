"""Runs whose checkpoints every later release must finish.

Under a release, `checkpoint_runs.py FOLDER write RELEASE` makes its samples, on one rank or two.
"""

import dataclasses
import json
import os
import sys
import zlib
from functools import partial
from pathlib import Path

import accelerate
import transformers
from processes import run_as_rank
from toys import Stream, named_rows
from trainer_runs import RANKS, tiny, trainer_of

import fastbatch as fb

GOLDEN = Path(__file__).parents[1] / "golden"
STEP = 5
ROWS = [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in named_rows(57, longest=60)]
CASES = {
    "uniform": lambda: {},
    "random": lambda: {"strategy": "random"},
    "sorted": lambda: {"strategy": "sorted"},
    "split": lambda: {"strategy": "split"},
    "budget": lambda: {"max_tokens": 200},
    "sampler": lambda: {"sampler": fb.BatchSampler(fb.lengths_of(ROWS), 4, seed=3)},
    "shapes": lambda: {"sampler": fb.ShapeSampler([(i % 3, 9) for i in range(len(ROWS))], 4)},
    "stream": lambda: {"buffer_size": 24},
    "packing": lambda: {},
    "seq2seq": lambda: {"max_tokens": 200},
    "choices": lambda: {},
}
LATER_CASES = {
    "default": lambda: {},
    "unpadded": lambda: {"strategy": "unpadded"},
    "stream by default": lambda: {},
    "own sampler": lambda: {},
    "own sampler, budget": lambda: {"max_tokens": 200},
}
RELEASES = {"release-1": CASES, "release-2": LATER_CASES}


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return range(len(ROWS))


def sample_path(release):
    return GOLDEN / release / f"checkpoints-{RANKS}-{os.environ.get('RANK', 0)}.json"


def attached(folder, case, **arguments):
    """A trainer, and the list that gets a digest of each batch that its model is given."""
    rows, collator, seen = ROWS, fb.Collator(pad_token_id=0), []
    model = tiny("ForSequenceClassification", num_labels=3)
    if case == "packing":
        rows, model = [{"input_ids": row["input_ids"]} for row in ROWS], tiny("ForCausalLM", "llama")
        collator, arguments["per_device_train_batch_size"] = fb.PackingCollator(model=model, capacity=128), 1
    elif case == "seq2seq":
        rows, model = [row | {"labels": [3] * (i % 9 + 1)} for i, row in enumerate(ROWS)], tiny("ForSeq2SeqLM", "t5")
    elif case == "choices":
        rows, model = [row | {"input_ids": [row["input_ids"], [1], [2]]} for row in ROWS], tiny("ForMultipleChoice")
    data, kind = Stream(rows) if "stream" in case else rows, InOrder if "own" in case else transformers.Trainer
    trainer = trainer_of(
        folder, model, data, collator, kind, max_steps=STEP + 1 if case == "stream" else 18, **arguments
    )
    fb.attach(trainer, **(CASES | LATER_CASES)[case]())

    def record(call, /, **inputs):
        if model.training:
            seen.append(zlib.crc32(str(inputs["input_ids"].tolist()).encode()))
        return call(**inputs)

    model._call_impl = partial(record, model._call_impl)  # A hook would make the model keep its padding.
    return trainer, seen


def finished(folder, release, case):
    """The batches after the release's checkpoint: ours, and its own. Then ours after a checkpoint of that run."""
    sample, folder = json.loads(sample_path(release).read_text())[case], folder / "released" / case
    checkpoint = folder / f"checkpoint-{STEP}"
    if os.environ.get("RANK", "0") == "0":
        known = {field.name for field in dataclasses.fields(transformers.TrainerState)}
        state = {name: value for name, value in sample["state"].items() if name in known}
        checkpoint.mkdir(parents=True)
        (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    accelerate.PartialState(cpu=True, backend="gloo" if RANKS > 1 else None).wait_for_everyone()
    trainer, seen = attached(folder, case, learning_rate=0.0, save_strategy="steps", save_only_model=True)
    trainer.save_model(checkpoint)
    trainer.accelerator.wait_for_everyone()
    trainer.train(str(checkpoint))
    trainer.accelerator.wait_for_everyone()
    if case == "stream":
        return seen, sample["rest"], seen
    trainer, later = attached(folder, case, learning_rate=0.0)
    trainer.train(str(folder / f"checkpoint-{2 * STEP}"))
    return seen, sample["rest"], later


def sample_of(folder, case):
    saving = {"save_strategy": "steps", "save_steps": STEP, "save_only_model": True}
    trainer, seen = attached(folder, case, learning_rate=0.0, **saving)

    class Restart(transformers.TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            if state.global_step == STEP:
                seen.clear()

    trainer.add_callback(Restart())
    trainer.train()
    trainer.accelerator.wait_for_everyone()
    return {"state": json.loads((folder / f"checkpoint-{STEP}" / "trainer_state.json").read_text()), "rest": seen}


RUNS = [(release, case) for release, cases in RELEASES.items() for case in cases]

if __name__ == "__main__" and sys.argv[2:3] != ["write"]:
    run_as_rank([(finished, *run) for run in RUNS])
elif __name__ == "__main__":
    lines = [f'"{case}": {json.dumps(sample_of(Path(sys.argv[1], case), case))}' for case in RELEASES[sys.argv[3]]]
    sample_path(sys.argv[3]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
