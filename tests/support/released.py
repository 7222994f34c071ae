"""An object of each public class, and what it does. Run under a release, this file writes that release's samples."""

import inspect
import itertools
import json
import sys
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
from trainer_runs import tiny

import fastbatch as fb

GOLDEN = Path(__file__).parents[1] / "golden"
LENGTHS = [(i * i * 7 + 3 * i) % 13 + 1 for i in range(23)]
ROWS = [{"input_ids": list(range(5 + i, 5 + i + n)), "label": i % 3} for i, n in enumerate(LENGTHS)]
TOKENS = [{"input_ids": row["input_ids"]} for row in ROWS]


def dataset_as(form):
    return datasets.Dataset.from_list(ROWS).select(range(22, 0, -2)).with_format(form)


def begun(thing, use):
    use(thing)
    return thing


def first_plans(kind, *arguments, **options):
    """A new sampler has later plans, until it is given a state of the first release."""
    sampler = kind(*arguments, **options)
    sampler.load_state_dict(sampler.state_dict() | {"plan_version": 1})
    return sampler


def objects():
    def masker():
        return fb.MaskedLMCollator(pad_token_id=0, mask_token_id=1, vocab_size=99, mlm_probability=0.5, seed=3)

    def three_batches(sampler):
        sampler.set_epoch(2)
        list(itertools.islice(sampler, 3))

    def resumed(sampler):
        sampler.load_state_dict(
            begun(first_plans(fb.BatchSampler, LENGTHS, 2, world_size=2), three_batches).state_dict()
        )

    table, dataset = fb.Table(ROWS), dataset_as(None)
    mixture = fb.Mixture({"table": table, "dataset": dataset}, 9, alpha=0.5, seed=1)
    return {
        "Ragged": fb.Ragged([7, 8, 9], [0, 1, 3]),
        "Table": table,
        "Table, split": table.split(4),
        "Table, of objects": fb.Table({"text": ["a", "é"], "dicts": [{"a": 1}, None], "grid": np.eye(2)}),
        "Table, of Arrow": fb.Table(pa.table({"input_ids": [[1], None], "label": [0, 1]})),
        "Table, of a dataset": fb.Table(dataset),
        "Table, of a formatted dataset": fb.Table(dataset_as("numpy")).split(9),
        "Table, loaded": fb.load(GOLDEN / "store-v1"),
        "a column": table["input_ids"],
        "Mixture": begun(mixture, lambda mixture: mixture.__getitems__([0])),
        "a summary": mixture.summary(),
        "Plan": fb.pack(LENGTHS, 16),
        "a report": fb.report(LENGTHS, 4),
        "BatchSampler": begun(first_plans(fb.BatchSampler, LENGTHS, 4, seed=5), three_batches),
        "BatchSampler, budget": first_plans(
            fb.BatchSampler, LENGTHS, max_tokens=10, too_long="drop", pad_to_multiple_of=2
        ),
        "BatchSampler, split": first_plans(
            fb.BatchSampler, LENGTHS, 3, strategy="split", micro_batches=2, rank=1, world_size=2
        ),
        "BatchSampler, resumed": begun(first_plans(fb.BatchSampler, LENGTHS, 2, world_size=3), resumed),
        "a pass": begun(iter(first_plans(fb.BatchSampler, LENGTHS, 4)), next),
        "PackingSampler": begun(first_plans(fb.PackingSampler, LENGTHS, 16, 2, drop_last=True), list),
        "ShapeSampler": first_plans(fb.ShapeSampler, [(n % 2, n % 3) for n in LENGTHS], 3, pad_to_multiple_of=2),
        "Collator": fb.Collator(pad_token_id=9, padding_side="left", return_position_ids=True, pad_to_multiple_of=4),
        "Collator, fixed": fb.Collator(pad_values={"input_ids": 3}, padding="max_length", max_length=15),
        "CausalLMCollator": fb.CausalLMCollator(pad_token_id=0, label_pad_token_id=-1, return_tensors="np"),
        "MaskedLMCollator": masker(),
        "PackingCollator": fb.PackingCollator(pad_to_multiple_of=8),
        "PackingCollator, decoder": fb.PackingCollator(model=tiny("ForCausalLM", "llama"), capacity=16),
        "PackingCollator, encoder": fb.PackingCollator(model=tiny("ForMaskedLM", "roberta"), masking=masker()),
        "a batch": fb.Collator(pad_token_id=0)(ROWS[:2]),
        "BatchStream": begun(fb.BatchStream(ROWS, fb.Collator(pad_token_id=0), 4, buffer_size=9, seed=2), list),
        "BatchStream, budget": fb.BatchStream(TOKENS, masker(), max_tokens=30, rank=1, world_size=2),
        "MixtureStream": begun(
            fb.MixtureStream({"a": list("abcdefg"), "b": ["X", "Y"]}, {"a": 2, "b": 1}, stop="all"), list
        ),
        "functions": [fb.lengths_of, fb.pack, fb.report, fb.save, fb.load, fb.precompute, fb.attach, fb.verify_packing],
    }


def behaviour(name, thing):
    """As plain JSON."""
    if "Collator" in name:
        seen = [thing(TOKENS[:3]), thing(fb.Table(TOKENS).__getitems__([4, 3]))]
    elif "Sampler" in name:
        state = thing.state_dict()
        state = state | {"options": {name: own for name, own in state["options"].items() if name != "quadratic"}}
        if name == "BatchSampler":  # It was left in the middle of a pass, after which that release did not move on.
            thing.set_epoch(state["epoch"])
        seen = [state, len(thing), list(thing), list(thing), thing.plan(1).dropped]
    elif name == "Mixture":
        seen = [list(thing), fb.lengths_of(thing), fb.Collator(pad_token_id=0)(thing.__getitems__(range(9)))]
    elif name == "functions":
        seen = [function is getattr(fb, function.__name__) for function in thing]
    else:
        seen = repr(thing) if name in ("a report", "a summary") else dict(thing) if name == "a batch" else list(thing)
    kind = name if name == "a pass" else type(thing).__name__
    return json.loads(json.dumps([kind, seen], default=lambda v: v.tolist() if hasattr(v, "tolist") else repr(v)))


def signatures():
    """Each public function's and method's arguments, with their places and defaults."""
    found = {}
    for name in fb.__all__:
        public = getattr(fb, name)
        members = inspect.getmembers(public, inspect.isfunction) if inspect.isclass(public) else []
        for member, function in [("", public), *(pair for pair in members if not pair[0].startswith("_"))]:
            parameters = inspect.signature(function).parameters.values()
            found[f"{name}.{member}".rstrip(".")] = " ".join(
                f"{p.kind.value}:{p.name}" + ("" if p.default is p.empty else f"={p.default!r}") for p in parameters
            )
    return found


def cached(folder):
    # A function of Python's own, since the bytecode of any other differs between its versions.
    return fb.precompute(fb.Table(ROWS), dict, inputs="input_ids", cache_dir=folder)


if __name__ == "__main__":
    folder, behaviours = Path(sys.argv[1]), {name: behaviour(name, thing) for name, thing in objects().items()}
    (folder / "behaviours.json").write_text(json.dumps(behaviours, ensure_ascii=False) + "\n", "utf-8")
    (folder / "signatures.json").write_text(json.dumps(signatures(), indent=0) + "\n")
    cached(folder / "cache")
