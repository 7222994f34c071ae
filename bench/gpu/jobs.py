"""What is raced: the jobs, the contenders, and how the command line picks among them."""

import os
import re
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any, NamedTuple


class Job(NamedTuple):
    title: str
    trainer: str
    model: str
    data: str
    batch_size: int
    accumulation: int
    steps: int
    # How far a mean loss may be from stock's, as a share of it. Dropout and DPO's differences of sums need more.
    tolerance: float
    # What a process holds on the device while it waits for its turn.
    waiting_gb: float
    needs: str | None = None

    @property
    def is_quantized(self) -> bool:
        return self.needs == "bitsandbytes"


JOBS = {
    "lora": Job("LoRA SFT, Llama 1B, 2 x 4", "sft", "1b", "Dolly", 2, 4, 32, 0.002, 3.5),
    "lora8b": Job("LoRA SFT, Llama 8B, 2 x 4", "sft", "8b", "Dolly", 2, 4, 24, 0.002, 17),
    "qlora": Job("QLoRA SFT, Llama 1B, 2 x 4", "sft", "1b", "Dolly", 2, 4, 32, 0.002, 4, "bitsandbytes"),
    "dpo": Job("LoRA DPO, Llama 1B, 2 x 4", "dpo", "1b", "preferences", 2, 4, 24, 0.05, 3.5),
    "qnli32": Job("BERT-base on QNLI, batch 32", "classifier", "bert", "QNLI", 32, 1, 100, 0.02, 1.2),
    "qnli256": Job("BERT-base on QNLI, batch 256", "classifier", "bert", "QNLI", 256, 1, 21, 0.02, 1.2),
    "imdb": Job("BERT-base on IMDb, batch 32", "classifier", "bert", "IMDb", 32, 1, 32, 0.02, 1.2),
    "embed": Job(
        "BERT-base embeddings, batch 64", "embeddings", "bert", "pairs", 64, 1, 48, 0.03, 1.2, "sentence_transformers"
    ),
}
WORDS = {
    "stock": "the trainer as it comes",
    "nocudnn": "without cuDNN's attention",
    "attach": "fb.attach(trainer)",
    "graphs": "fb.attach(trainer, cuda_graphs=True)",
    "pass_tokens=N": "fb.attach(trainer, pass_tokens=N)",
    "padding_free": "TRL's, with torch's flash kernel in the place of flash-attn; SFT only",
    "packing": "TRL's, with the same kernel, one pack of 2,048 tokens a step; SFT only",
    "liger": "use_liger_kernel=True; Llama only",
    "unsloth": "Unsloth with its defaults; SFT only",
    "compile": "torch_compile=True. It takes minutes, so it runs only when named, and needs a higher --limit",
}
BASELINES = "stock", "nocudnn"
_FOR_EVERY_JOB = *BASELINES, "attach", "graphs"
_FOR_LORA = "packing", "liger+graphs", "liger+attach", "unsloth", "padding_free", "liger"
_TRAINERS = {"padding_free": {"sft"}, "packing": {"sft"}, "unsloth": {"sft"}, "liger": {"sft", "dpo"}}
UNSLOTH_PATH = os.environ.get("FASTBATCH_UNSLOTH_PATH")


class Entry(NamedTuple):
    """One contender's run of one job."""

    name: str
    contender: str
    steps: int
    tiny: bool = False
    layers: int | None = None
    profile: bool = False

    def __str__(self) -> str:
        return f"{self.name}:{self.contender}"

    @property
    def job(self) -> Job:
        return JOBS[self.name]

    @property
    def words(self) -> set[str]:
        return set(self.contender.split("+"))


def attach_options(contender: str) -> dict[str, Any] | None:
    """Returns the contender's arguments for `fb.attach`, or None if it does not use fastbatch."""
    words = contender.split("+")
    options: dict[str, Any] = {"cuda_graphs": True} if "graphs" in words else {}
    if bound := re.search(r"pass_tokens=(\d+)", contender):
        options["pass_tokens"] = int(bound[1])
    return options if options or "attach" in words else None


def entries_of(picks: list[str], contenders: str | None, steps: int | None, **settings: Any) -> list[Entry]:
    """Reads picks such as `lora/24:stock,attach`. What cannot run here is left out, with a line that says why."""
    entries = []
    for pick in picks or JOBS:
        parts = re.fullmatch(r"(\w+)(?:/(\d+))?(?::(.+))?", pick)
        if not parts or parts[1] not in JOBS:
            raise ValueError(f"{pick!r} is not JOB[/STEPS][:CONTENDER,...]. The jobs are {', '.join(JOBS)}.")
        name, named = parts[1], parts[3] or contenders
        count = int(parts[2] or steps or (4 if settings.get("tiny") else JOBS[name].steps))
        if count < (fewest := 8 if settings.get("profile") else 2):
            raise ValueError(f"{pick!r} has too few steps to measure. Give it at least {fewest}.")
        chosen = named.split(",") if named else _FOR_EVERY_JOB + (_FOR_LORA if name == "lora" else ())
        # The baselines go first, since the others' losses are held against theirs.
        for contender in sorted(chosen, key=lambda contender: contender not in BASELINES):
            entry = Entry(name, contender, count, **settings)
            if unknown := {re.sub(r"=\d+$", "=N", word) for word in entry.words} - WORDS.keys():
                raise ValueError(f"{min(unknown)!r} is no contender. The words are {', '.join(WORDS)}.")
            if reason := _obstacle(entry):
                print(f"SKIPPED {entry}: {reason}", flush=True)
            else:
                entries.append(entry)
    return entries


def _obstacle(entry: Entry) -> str | None:
    for word in entry.words & _TRAINERS.keys():
        if entry.job.trainer not in _TRAINERS[word]:
            return f"{word} does not serve this job"
    if entry.tiny and entry.words & {"liger", "unsloth"}:
        return "its kernels need a GPU"
    if "unsloth" in entry.words and not (find_spec("unsloth") or PathFinder.find_spec("unsloth", [UNSLOTH_PATH or ""])):
        return "unsloth is not installed"
    for package in entry.job.needs, "liger_kernel" if "liger" in entry.words else None:
        if package and not find_spec(package):
            return f"{package} is not installed"
    return None
