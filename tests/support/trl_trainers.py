"""TRL's trainers over a tiny Llama and 16 rows."""

import functools
import random

import datasets
import transformers
import trl
from trainer_runs import tiny, weights_of
from unpadded_runs import logged_lines, tokens_trained

import fastbatch as fb


@functools.cache
def small_tokenizer():
    """GPT-2's, with few words, since the logits would take most of the time."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")
    return tokenizer.train_new_from_iterator([" a b c d"] * 9, 300)


def trl_trainer(folder, kind, preamble="", **arguments):
    """Every prompt begins with the preamble."""
    tokenizer = small_tokenizer()
    generator = random.Random(0)

    def text():
        return "".join(generator.choices([" a", " b", " c", " d"], k=generator.choice([1, 2, 3, 5, 30])))

    columns = {"SFT": ["prompt", "completion"], "GRPO": ["prompt"], "RLOO": ["prompt"], "KTO": ["prompt", "completion"]}
    rows = [{name: text() for name in columns.get(kind, ["prompt", "chosen", "rejected"])} for _ in range(16)]
    rows = [row | {"prompt": preamble + row["prompt"]} for row in rows]
    rows = [row | {"label": i % 2 == 0} for i, row in enumerate(rows)] if kind == "KTO" else rows
    head, changes = ("ForSequenceClassification", {"num_labels": 1}) if kind == "Reward" else ("ForCausalLM", {})
    changes |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "initializer_range": 0.1}
    model, reference = (tiny(head, "llama", **changes) for _ in range(2))
    if kind == "RLOO" or arguments.get("beta"):  # They load their reference by its name.
        reference.save_pretrained(path := folder / "reference")
        model.config.name_or_path = path
    defaults = {"per_device_train_batch_size": 8, "optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0}
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    args = getattr(trl, f"{kind}Config")(folder, num_train_epochs=1, **quiet, **defaults | arguments)
    given = {"args": args, "train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    given |= {"ref_model": reference} if kind in ("DPO", "KTO") else {}
    given |= {"reward_funcs": lambda completions, **_: [*map(len, completions)]} if kind in ("GRPO", "RLOO") else {}
    return getattr(trl, f"{kind}Trainer")(model, **given)


def update_of(trainer, **options):
    before = weights_of(trainer.model)
    with logged_lines() as lines:
        if options:
            fb.attach(trainer, **options)
        with tokens_trained(trainer.model) as tokens:
            trainer.train()
    return weights_of(trainer.model) - before, sum(tokens), lines
