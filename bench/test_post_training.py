"""TRL's trainers on rows that begin alike, against their own best settings. The call of `attach` is timed too."""

from functools import partial

import prefix_sets
import pytest
import trl
from datasets import Dataset
from models import small_llama, training
from test_other_trainers import PLAIN

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(autouse=True)
def head_as_on_a_gpu(monkeypatch):
    """TRL's head scores only the labelled places there, but all places on a CPU."""
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda _: True)


def llama():
    model = small_llama(2, 512)
    model.config.max_position_embeddings = 8192
    return model


def race(raced, name, make, figure, others=None):
    """The trainers must agree on this figure of their logs."""
    contenders = {"fastbatch": training(make, "unpadded"), "stock trainer": training(make, None)}
    contenders |= {other: training(own, None) for other, own in (others or {}).items()}
    states = raced(f"post-training: {name}", contenders, 3, prepared=True).values()
    figures = [[entry[figure] for entry in state.log_history if figure in entry] for state in states]
    assert figures[0] and all(own == pytest.approx(figures[0], rel=2e-3) for own in figures)


def test_dpo_on_chats(raced):
    """TRL has neither `padding_free` nor packing for DPO."""
    pairs = prefix_sets.pairs()[::13][:16]
    data = Dataset.from_list([{"prompt": a[0], "chosen": a[1], "rejected": b[1]} for a, b in pairs])

    def trainer():
        args = trl.DPOConfig(learning_rate=1e-5, per_device_train_batch_size=4, **PLAIN)
        return trl.DPOTrainer(llama(), llama(), args, train_dataset=data, processing_class=prefix_sets.tokenizer())

    race(raced, "DPO on OpenAssistant, 4 pairs", trainer, "train_loss")


@pytest.mark.parametrize("examples", [0, 4])
def test_grpos_update(raced, examples):
    """Stored answers stand in for generation. TRL sorts each step's rows by length."""
    tokenizer, groups = prefix_sets.tokenizer(), prefix_sets.groups(examples)[: 4 if examples else 16]
    answers = {tuple(tokenizer.encode(rows[0][0])): [tokenizer.encode(own) for _, own in rows] for rows in groups}
    data = Dataset.from_dict({"prompt": [rows[0][0] for rows in groups]})

    def generate(prompts, *_, **__):
        return [answers[tuple(prompt)][i % 4] for i, prompt in enumerate(prompts)], None, None

    def trainer():
        sizes = {"num_generations": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}
        args = trl.GRPOConfig(max_completion_length=1024, logging_steps=1, **sizes, **PLAIN)
        made = trl.GRPOTrainer(llama(), lengths, args, train_dataset=data, processing_class=tokenizer)
        made._generate_single_turn = generate
        return made

    race(raced, f"GRPO's update on GSM8K after {examples} examples, 4 x 4", trainer, "grad_norm")


def lengths(completions, **_):
    return [*map(len, completions)]


def test_sft_on_tool_chats(raced):
    """In one step, so that the losses can be compared. The assistant's turns have labels."""
    tokenizer, rows = prefix_sets.tokenizer(), []
    for chat in prefix_sets.read_rows("prefixes/tau_airline_chats.jsonl")[::27]:
        turns = [(tokenizer.encode(prefix_sets.text_of([own]), verbose=False), own["role"]) for own in chat["messages"]]
        flags = [int(role == "assistant") for ids, role in turns for _ in ids]
        rows.append({"input_ids": [i for ids, _ in turns for i in ids][:3072], "assistant_masks": flags[:3072]})

    def trainer(**changes):
        sizes = {"per_device_train_batch_size": 4, "max_length": 3072} | changes
        args = trl.SFTConfig(**sizes, **PLAIN)
        return trl.SFTTrainer(llama(), args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)

    others = {
        "its padding_free": partial(trainer, padding_free=True, max_length=None),
        "its packing": partial(trainer, packing=True, per_device_train_batch_size=1, gradient_accumulation_steps=4),
    }
    race(raced, "SFT on tool chats, 4", trainer, "train_loss", others)
