"""Steps of several micro-batches, with LoRA and checkpointing. The first step of a run is not timed."""

import time
from functools import cache, partial
from statistics import median

import numpy as np
import peft
import pytest
import sentence_transformers as st
import sets
import transformers
import trl
from datasets import Dataset
from peaks import peak_bytes_added
from races import prefix_sets
from races.models import MINILM, NO_DROPOUT, QUIET, dolly_rows, dolly_tokenizer, wait_for_device
from results import OURS
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import fastbatch as fb

pytestmark = pytest.mark.timeout(1800)
ROUNDS = 3
ONE_BATCH, PACKING, PADDING_FREE = "the same rows as one batch", "TRL's packing", "TRL's padding_free"
# At a learning rate of 0, so that the losses of other batches can be compared too.
PLAIN = {"bf16": False, "learning_rate": 0.0, "num_train_epochs": 1, "logging_steps": 1, **QUIET}
# Its passes are mostly Python and dispatch, as those of a large model are on a GPU.
NARROW = {
    "num_hidden_layers": 16,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "vocab_size": 256,
}
# Two of SmolLM2-135M's 30 layers. Its vocabulary is cut too, or the head would take most of the time.
SMOLLM2 = {"num_hidden_layers": 2, "hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
SMOLLM2 |= {"num_key_value_heads": 3, "tie_word_embeddings": True, "vocab_size": 2048}


@pytest.fixture(autouse=True)
def head_as_on_a_gpu(monkeypatch):
    """TRL's head scores only the labelled places there, but all places on a CPU."""
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda _: True)


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *_, **__):
        wait_for_device()
        self.ends.append(time.perf_counter())


def attached(make, **options):
    def make_attached():
        fb.attach(trainer := make(), **options)
        return trainer

    return make_attached


def trained(make):
    """The seconds of all steps but the first, and what each step logged."""
    trainer, clock = make(), Clock()
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(clock)
    trainer.train()
    return clock.ends[-1] - clock.ends[0], [entry for entry in trainer.state.log_history if "loss" in entry]


def rounds_of(contenders):
    """Each contender's seconds in each round, and its logs, which must show the same training."""
    seconds, logs = {name: [] for name in contenders}, {}
    for _ in range(ROUNDS):
        for name, make in contenders.items():
            taken, logs[name] = trained(make)
            seconds[name].append(taken)
    for name in logs.keys() - {OURS, PACKING}:
        for figure in ("loss", "grad_norm"):
            found, expected = ([entry[figure] for entry in logs[own]] for own in (OURS, name))
            assert found == pytest.approx(expected, rel=1e-3), name
    return seconds, logs


def step_tokens(logs):
    return np.diff([0, *(entry["num_tokens"] for entry in logs)])


def mean_loss(logs):
    return np.average([entry["loss"] for entry in logs], weights=step_tokens(logs))


@pytest.fixture
def peaks(note):
    """Notes the tensors' peak in a run of two steps, beside the stock one's."""

    def measure(work, make, **options):
        megabytes = {}
        for name, own in {"stock": make, OURS: attached(make, **options)}.items():
            trainer = own()
            trainer.args.max_steps = 2
            trainer.remove_callback(transformers.PrinterCallback)
            megabytes[name] = peak_bytes_added(trainer.train, trainer.args.device) / 1e6
            note(f"MB at the peak: {work}", name, megabytes[name])
        assert options or megabytes[OURS] <= 1.05 * megabytes["stock"]

    return measure


def llama_with_lora(sizes):
    transformers.set_seed(0)
    config = transformers.LlamaConfig(pad_token_id=0, use_cache=False, max_position_embeddings=8192, **sizes)
    lora = peft.LoraConfig(r=min(16, config.hidden_size // 4), target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)


@cache
def tokenizer_of(size):
    return dolly_tokenizer().train_new_from_iterator(
        [row["prompt"] + row["output"] for row in dolly_rows()], size, show_progress=False
    )


def dolly_ids(count, sizes, every=1):
    """Rows with Dolly's lengths, or an `every`th of them, in ids that fit the model."""
    texts = [row["prompt"] + row["output"] for row in dolly_rows(count)]
    rows = dolly_tokenizer()(texts, truncation=True, max_length=512)["input_ids"]
    return [[1 + n % (sizes["vocab_size"] - 1) for n in ids[::-every]] for ids in rows]


def sft(sizes, rows, batch, micro_batches, **changes):
    steps = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": micro_batches, "max_length": None}
    args = trl.SFTConfig(gradient_checkpointing=True, **steps | changes, **PLAIN)
    data = Dataset.from_dict({"input_ids": rows})
    return trl.SFTTrainer(llama_with_lora(sizes), args, train_dataset=data, processing_class=dolly_tokenizer())


def sft_contenders(sizes, rows):
    """A micro-batch of packs has two of the longest row's length, as the largest padded micro-batch has."""
    make = partial(sft, sizes, rows)
    return {
        OURS: attached(partial(make, 2, 4)),
        "stock SFTTrainer": partial(make, 2, 4),
        PADDING_FREE: partial(make, 2, 4, padding_free=True),
        PACKING: partial(make, 2, 1, packing=True, max_length=max(map(len, rows))),
    }


def for_our_tokens(seconds, logs):
    """Steps of packs are other steps, so their time is scaled to as many tokens as we were timed on."""
    assert mean_loss(logs[PACKING]) == pytest.approx(mean_loss(logs[OURS]), rel=1e-3)
    scale = step_tokens(logs[OURS])[1:].sum() / step_tokens(logs[PACKING])[1:].sum()
    return seconds | {PACKING: [float(scale * taken) for taken in seconds[PACKING]]}


def test_a_narrow_model_stands_in_for_a_gpus_host(compared):
    """Rows have a quarter of their lengths, or a CPU's attention would take longer than the host's work."""
    rows = dolly_ids(8 * 7, NARROW, every=4)
    contenders = sft_contenders(NARROW, rows) | {ONE_BATCH: attached(partial(sft, NARROW, rows, 8, 1))}
    # The default bound grows with the longest row so far, so a run this short takes more passes than a long one.
    contenders["`pass_tokens=1024`"] = attached(partial(sft, NARROW, rows, 2, 4), pass_tokens=1024)
    compared("a narrow Llama, batch 2 in steps of 8", for_our_tokens(*rounds_of(contenders)))


def test_smollm2(compared, note, peaks):
    work, rows = "SmolLM2, batch 2 in steps of 8", dolly_ids(8 * 3, SMOLLM2)
    seconds, logs = rounds_of(contenders := sft_contenders(SMOLLM2, rows))
    compared(work, seconds := for_our_tokens(seconds, logs))
    for name, taken in seconds.items():
        note("µs for each token: SmolLM2", name, 1e6 * median(taken) / float(step_tokens(logs[OURS])[1:].sum()))
    peaks(work, contenders["stock SFTTrainer"])


def test_a_long_system_prompt(compared, peaks):
    """The prompt has 278 tokens."""
    work = "the same after a system prompt, batch 1"
    prompt = [n for ids in dolly_ids(8, SMOLLM2) for n in ids][:278]
    make = partial(sft, SMOLLM2, [prompt + ids for ids in dolly_ids(8 * 2, SMOLLM2)])
    contenders = {
        OURS: attached(partial(make, 1, 8), pass_tokens=4096),
        "stock SFTTrainer": partial(make, 1, 8),
        "the default `pass_tokens`": attached(partial(make, 1, 8)),
        ONE_BATCH: attached(partial(make, 8, 1)),
    }
    compared(work, rounds_of(contenders)[0])
    peaks(work, partial(make, 1, 8))


def test_dpo(compared, peaks):
    """The reference is the same model with its adapters off. Texts are cut to a quarter, as for SFT on this model."""
    pairs = [(a[0], a[1], b[1]) for a, b in prefix_sets.pairs()[::5][: 8 * 3]]
    columns = zip(("prompt", "chosen", "rejected"), zip(*pairs, strict=True), strict=True)
    data = Dataset.from_dict({name: [text[: len(text) // 4] + "\n" for text in texts] for name, texts in columns})
    tokenizer = tokenizer_of(1024)

    def make(sizes):
        steps = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
        args = trl.DPOConfig(gradient_checkpointing=True, **steps, **PLAIN)
        model = llama_with_lora(sizes | {"vocab_size": len(tokenizer)})
        return trl.DPOTrainer(model, args=args, train_dataset=data, processing_class=tokenizer)

    contenders = {
        "stock DPOTrainer": partial(make, NARROW),
        "`pass_tokens=0`": attached(partial(make, NARROW), pass_tokens=0),
    }
    seconds, _ = rounds_of({OURS: attached(partial(make, NARROW))} | contenders)
    compared("DPO of the narrow Llama, batch 2 in steps of 8", seconds)
    peaks("DPO of SmolLM2", partial(make, SMOLLM2))


def test_embeddings(compared, peaks):
    """All weights of the pretrained model, with in-batch negatives, and without dropout or checkpointing."""
    work = "embeddings on QNLI, batch 4 in steps of 16"
    rows = [row for row in sets.read_rows("pairs/qnli_dev.tsv") if row["label"] == "entailment"]
    data = Dataset.from_list([{"anchor": row["question"], "positive": row["sentence"]} for row in rows])
    data = data.shuffle(seed=0).select(range(16 * 3))

    def make():
        model = st.SentenceTransformer(MINILM, config_kwargs=NO_DROPOUT)
        args = st.SentenceTransformerTrainingArguments(
            per_device_train_batch_size=4, gradient_accumulation_steps=4, **PLAIN
        )
        return st.SentenceTransformerTrainer(model, args, data, loss=MultipleNegativesRankingLoss(model))

    contenders = {"stock SentenceTransformerTrainer": make, "`pass_tokens=0`": attached(make, pass_tokens=0)}
    compared(work, rounds_of({OURS: attached(make)} | contenders)[0])
    peaks(work, make)
