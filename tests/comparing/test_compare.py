import copy
import functools
import random
from types import MethodType

import datasets
import numpy as np
import pytest
import torch
import transformers
from data_parallel import on_two_devices, use_two_devices
from same_runs import skewed_rows
from toys import Stream
from trainer_runs import VERSION_5, task_rows, tiny, trainer_of, weights_of
from unpadded_runs import logged_lines

import fastbatch as fb
from fastbatch.models.running.method import Method
from fastbatch.models.unpad import unpadded_backbones

ROWS = task_rows("classification", 24)
IDS = [{"input_ids": row["input_ids"]} for row in ROWS]
DROPOUT = {"hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.3}
# A model whose tokens cost enough for a step to be worth cutting.
WIDE = {"hidden_size": 128, "intermediate_size": 512}


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_log(self, args, state, control, logs=None, **_):
        self.seen.append(logs.get("loss"))

    def on_step_end(self, *_, **__):
        self.seen.append("step")


def classifier(folder, rows=ROWS, **arguments):
    model = tiny("ForSequenceClassification", num_labels=3, **DROPOUT)
    return trainer_of(folder, model, rows, **{"optim": "adamw_torch", "learning_rate": 0.01} | arguments)


class Counting(torch.optim.Adam):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.steps = []

    def step(self, closure=None):
        self.steps.append(super().step())
        self.param_groups[0]["eps"] = 1e-8 * len(self.steps)


class Scheduled(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss * (1 + self.state.global_step / self.state.max_steps + self.state.epoch)

    def training_step(self, *arguments):
        assert self.lr_scheduler.get_last_lr()
        return super().training_step(*arguments)


def with_own_optimizer(folder):
    trainer = classifier(folder, kind=Scheduled)
    trainer.optimizer = Counting(trainer.model.parameters(), 0.01)
    trainer.lr_scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 1, 0.5)
    return trainer


class CroppingCollator:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, rows):
        batch = fb.Collator(pad_token_id=0)(rows)
        batch["input_ids"][:, 0] = int(self.generator.integers(3, 60))
        return batch


def wrapped(folder):
    inner = CroppingCollator()
    return classifier(folder, collator=lambda rows: inner(rows))


def masked(folder, **arguments):
    collator = fb.MaskedLMCollator(pad_token_id=0, mask_token_id=1, vocab_size=60, mlm_probability=0.5)
    return trainer_of(folder, tiny("ForMaskedLM", **DROPOUT), IDS, collator, **arguments)


def causal(folder, **arguments):
    model = tiny("ForCausalLM", "llama", attention_dropout=0.3)
    return trainer_of(folder, model, IDS, fb.CausalLMCollator(pad_token_id=0), learning_rate=0.1, **arguments)


def attached(folder):
    fb.attach(trainer := classifier(folder, neftune_noise_alpha=5))
    fb.unpad(trainer.model)
    return trainer


def streamed(folder):
    return classifier(folder, datasets.Dataset.from_list(ROWS).to_iterable_dataset().shuffle(0), max_steps=6)


TRAINERS = {
    "classifier": classifier,
    "own optimizer": with_own_optimizer,
    "a wrapped collator with a generator": wrapped,
    "masks": masked,
    "masks in a worker": lambda folder: masked(folder, dataloader_num_workers=1, dataloader_persistent_workers=True),
    "causal": lambda folder: causal(folder, gradient_checkpointing=True, gradient_accumulation_steps=2),
    "seq2seq": lambda folder: trainer_of(folder, tiny("ForSeq2SeqLM", "t5", dropout_rate=0.3), task_rows("seq2seq")),
    "attached": attached,
    "stream": streamed,
}


def random_state():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def state_of(trainer):
    return random_state(), unpadded_backbones(trainer.model), dict(vars(trainer)).keys(), trainer.args.to_dict()


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * ("worker" in x)) for x in TRAINERS])
def test_training_after_it_ends_at_the_same_weights(tmp_path, name):
    ends = []
    for compares in (False, True):
        trainer, events = TRAINERS[name](tmp_path), Events()
        trainer.args.logging_steps, trainer.args.num_train_epochs = 1, 1
        trainer.add_callback(events)
        if compares:
            before = state_of(trainer), trainer.model.training
            with logged_lines() as lines:
                found = fb.compare(trainer, steps=1).to_dict()
            assert before == (state_of(trainer), trainer.model.training) and not lines
            assert found["strategies"]["unpadded"]["stock_gradient"]
            assert all(own["tokens_per_second"] > 0 < own["peak_bytes"] for own in found["strategies"].values())
        trainer.train()
        ends.append((weights_of(trainer.model).tolist(), events.seen))
    assert ends[0] == ends[1]


@pytest.mark.usefixtures("no_plans")
def test_a_models_counters_buffers_and_moving_averages_are_left_as_they_were(tmp_path):
    class Remembering(torch.nn.Linear):
        def __init__(self):
            super().__init__(16, 3)
            self.calls, self.average = [], torch.nn.Parameter(torch.zeros(3, 16), requires_grad=False)
            self.register_buffer("total", torch.zeros(()))

        def forward(self, hidden):
            self.calls.append(len(hidden))
            self.total += 1
            self.average.data.lerp_(self.weight.data, 0.1)
            return super().forward(hidden)

    trainer = classifier(tmp_path)
    trainer.model.classifier = layer = Remembering()
    assert fb.compare(trainer, steps=1).to_dict()["strategies"]["stock"]["tokens_per_second"]
    assert not layer.calls and not layer.total and not layer.average.any()


@pytest.mark.usefixtures("no_plans")
def test_nothing_is_saved_evaluated_or_reported(tmp_path, capsys):
    class Saving(transformers.Trainer):
        def train(self):
            super().train()
            self.save_model()

    often = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "logging_steps": 1}
    extras = {"eval_dataset": ROWS, "compute_metrics": lambda _: 1 / 0, "callbacks": [events := Events()]}
    trainer = classifier(tmp_path, kind=Saving, extras=extras, eval_on_start=True, disable_tqdm=False, **often)
    assert all(own["tokens_per_second"] for own in fb.compare(trainer, steps=1).to_dict()["strategies"].values())
    assert not events.seen and not trainer.state.log_history and not list(tmp_path.iterdir())
    assert capsys.readouterr().out == ""


@pytest.mark.usefixtures("no_plans")
def test_a_trainer_that_has_trained_keeps_its_optimizer(tmp_path):
    (trainer := classifier(tmp_path, num_train_epochs=1)).train()
    before = copy.deepcopy(trainer.optimizer.state_dict()), weights_of(trainer.model), trainer.lr_scheduler.last_epoch
    assert fb.compare(trainer, steps=1).to_dict()["strategies"]["unpadded"]["stock_gradient"]
    torch.testing.assert_close(trainer.optimizer.state_dict()["state"], before[0]["state"], rtol=0, atol=0)
    assert weights_of(trainer.model).equal(before[1]) and trainer.lr_scheduler.last_epoch == before[2]


def test_its_table_has_each_strategy_whose_line_runs(tmp_path):
    comparison = fb.compare(causal(tmp_path), steps=2)
    found = comparison.to_dict()
    strategies = found["strategies"]
    # transformers 4 divides by a count that has each row's first label too, which nothing predicts.
    gradients = {"stock": True, "unpadded": True, "split": VERSION_5, "uniform": False, "token budget": False}
    assert {name: own["stock_gradient"] for name, own in strategies.items()} == gradients | {"packing": False}
    assert found["fastest"] == max(strategies, key=lambda name: strategies[name]["tokens_per_second"])
    assert strategies[found["fastest_with_stock_gradient"]]["stock_gradient"]
    assert strategies["stock"]["padding"] > strategies["unpadded"]["padding"]
    for name, own in strategies.items():
        assert name in repr(comparison) and own["code"] in repr(comparison)
        exec(own["code"], {"fb": fb, "trainer": (trainer := causal(tmp_path, max_steps=1))})
        assert trainer.train().global_step == 1


def test_the_verdict_on_a_gradient_is_measured(tmp_path):
    """Under accumulation the stock trainer averages its batches' means, and "split" takes the mean of all labels."""
    for accumulated in (1, 2):
        model, rows = tiny("ForTokenClassification", num_labels=3, **DROPOUT), skewed_rows("token classification")
        trainer = trainer_of(
            tmp_path, model, rows, per_device_train_batch_size=5, gradient_accumulation_steps=accumulated
        )
        trainer.model_accepts_loss_kwargs = False
        found = fb.compare(trainer, steps=1).to_dict()
        stock, unpadded, split, uniform = (
            found["strategies"][name] for name in ("stock", "unpadded", "split", "uniform")
        )
        assert stock["distance"] == 0 < unpadded["distance"] < 1e-5
        assert (split["distance"] < 1e-5, split["stock_gradient"]) == (accumulated == 1,) * 2
        assert uniform["distance"] > 0.1 > found["half_precision_distance"] > 1e-3


@pytest.mark.usefixtures("no_plans")
def test_an_unpadded_gradient_that_is_wrong_is_not_called_stock(tmp_path, monkeypatch):
    def scatter(self, backbone, line, guard=None):
        output = stock(self, backbone, line, guard)
        output.last_hidden_state = output.last_hidden_state * (1.1 if torch.is_grad_enabled() else 1)
        return output

    stock = Method.scatter
    trainer = trainer_of(tmp_path, tiny("ForCausalLM", "llama"), skewed_rows("causal"), per_device_train_batch_size=8)
    monkeypatch.setattr(Method, "scatter", scatter)
    unpadded = fb.compare(trainer, steps=1).to_dict()["strategies"]["unpadded"]
    assert unpadded["distance"] > 0.01 and unpadded["stock_gradient"] is False


@pytest.mark.parametrize("half", ["autocast", "weights"])
def test_in_half_precision_rounding_alone_is_the_measure(tmp_path, monkeypatch, half):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # transformers 4 would leave it set for later tests.
    model = tiny("ForCausalLM", "llama").to(torch.bfloat16 if half == "weights" else torch.float32)
    trainer = trainer_of(tmp_path, model, skewed_rows("causal"), bf16=half == "autocast")
    comparison = fb.compare(trainer, steps=1)
    found = comparison.to_dict()
    assert 1e-3 < found["half_precision_distance"] < 0.1
    assert f"Half precision alone gives {found['half_precision_distance']:.1e}" in repr(comparison)
    assert [found["strategies"][name]["stock_gradient"] for name in ("unpadded", "uniform")] == [True, False]


@pytest.mark.usefixtures("no_plans")
def test_under_data_parallel_in_bfloat16_each_replica_runs_its_own_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    use_two_devices(monkeypatch)
    trainer, passes = on_two_devices(classifier(tmp_path, skewed_rows(), bf16=True)), []
    trainer.model.classifier.register_forward_hook(
        lambda layer, _, output: passes.append((getattr(layer, "_is_replica", False), output.dtype))
    )
    trainer.train()
    (stock,) = set(passes)
    passes.clear()
    trainer.model_wrapped = trainer.model
    strategies = fb.compare(trainer, steps=1).to_dict()["strategies"]
    assert strategies["unpadded"]["stock_gradient"]
    assert max(set(passes), key=passes.count) == stock and stock[0]


@pytest.mark.skipif(not VERSION_5, reason="transformers 4 applies Liger as the trainer is made")
def test_every_row_runs_liger_if_the_trainer_would(tmp_path, monkeypatch):
    def apply_liger(model, _):
        @functools.wraps(type(model).forward)
        def fused(self, **inputs):
            used.add(self)
            return type(self).forward(self, **inputs)

        model.forward = MethodType(fused, model)

    monkeypatch.setattr(transformers.trainer, "apply_liger_kernel", apply_liger)
    trainer, used = causal(tmp_path), set()
    trainer.args.use_liger_kernel = True
    strategies = fb.compare(trainer, steps=1).to_dict()["strategies"]
    assert len(used) >= len(strategies) and all(row["tokens_per_second"] for row in strategies.values())
    assert "forward" not in vars(trainer.model)


@pytest.mark.usefixtures("no_plans")
def test_running_out_of_memory_is_a_row(tmp_path, monkeypatch):
    def allocating(hidden, inplace=False):
        if hidden.numel() > most:
            torch.empty(1 << 60, dtype=torch.uint8)
        return silu(hidden)

    # Only the padded batch is too large.
    most, silu = 16 * 24 * 119, torch.nn.functional.silu
    monkeypatch.setattr(torch.nn.functional, "silu", allocating)
    arguments = {"per_device_train_batch_size": 24, "auto_find_batch_size": True}
    trainer = trainer_of(tmp_path, tiny("ForCausalLM", "llama"), skewed_rows("causal"), **arguments)
    before, comparison = weights_of(trainer.model), fb.compare(trainer, steps=1)
    strategies = comparison.to_dict()["strategies"]
    assert (strategies["stock"]["note"], strategies["stock"]["tokens_per_second"]) == ("out of memory", None)
    assert strategies["unpadded"]["tokens_per_second"] and "out of memory" in repr(comparison), comparison
    assert weights_of(trainer.model).equal(before)
    most = 0
    assert "No strategy ran" in repr(fb.compare(trainer, steps=1))


def test_a_loss_that_is_no_mean_loses_its_gradient_when_split(tmp_path):
    class Contrastive(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(**inputs).logits
            return (logits @ logits.T).logsumexp(-1).mean()

    trainer = trainer_of(
        tmp_path, tiny("ForSequenceClassification", num_labels=3, **WIDE), skewed_rows(), kind=Contrastive
    )
    strategies = fb.compare(trainer, steps=1).to_dict()["strategies"]
    assert strategies["unpadded"]["stock_gradient"] and not strategies["split"]["stock_gradient"]


def test_batch_normalization_changes_a_split_gradient_and_a_failure_is_a_row(tmp_path):
    rows = [*ROWS[:15], {"input_ids": [5] * 120, "labels": 0}]
    trainer = classifier(tmp_path, rows, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    trainer.model.classifier = torch.nn.Sequential(torch.nn.BatchNorm1d(16), trainer.model.classifier)
    comparison = fb.compare(trainer, steps=2)
    strategies = comparison.to_dict()["strategies"]
    assert not strategies["split"]["stock_gradient"] and strategies["uniform"]["tokens_per_second"]
    assert "more than 1 value per channel" in strategies["token budget"]["note"] and "failed" in repr(comparison)
    with pytest.warns(UserWarning, match="batch normalization"):
        fb.attach(trainer, strategy="split")


@pytest.mark.usefixtures("no_plans")
def test_a_loss_scaler_is_left_as_it_was_and_its_first_step_does_not_overflow(tmp_path):
    trainer = classifier(tmp_path)
    trainer.accelerator.scaler = scaler = torch.amp.GradScaler("cpu", init_scale=float("inf"))
    assert fb.compare(trainer, steps=1).to_dict()["strategies"]["unpadded"]["stock_gradient"]
    assert trainer.accelerator.scaler is scaler and scaler.get_scale() == float("inf")


def test_packing_keeps_the_labels_and_the_tokens_of_a_step(tmp_path, tokenizer_of):
    def packing(rows, collator):
        trainer = trainer_of(tmp_path, tiny("ForCausalLM", "llama"), rows, collator)
        return fb.compare(trainer, steps=1).to_dict()["strategies"].get("packing", {}).get("code")

    stock = transformers.DataCollatorForLanguageModeling(tokenizer_of("bert"), mlm=False)
    rows = [{"input_ids": [5] * 20, "attention_mask": [1] * 10 + [0] * 10}] * 8
    assert "batch_size=2" in packing(rows, stock)
    assert packing([row | {"labels": [-100] * 20} for row in rows], stock) is None


def test_an_error_leaves_no_trace_either(tmp_path):
    trainer = classifier(tmp_path, [*ROWS[:8], {"input_ids": [5] * 500, "labels": 0}])
    before = weights_of(trainer.model), random_state()
    with pytest.raises((RuntimeError, IndexError)):
        fb.compare(trainer, steps=1)
    assert weights_of(trainer.model).equal(before[0]) and random_state() == before[1]
    assert all(weight.grad is None for weight in trainer.model.parameters())


def test_what_it_cannot_serve_is_refused(tmp_path):
    with pytest.raises(TypeError, match="not Linear"):
        fb.compare(torch.nn.Linear(1, 1))
    sharded = classifier(tmp_path)
    sharded.is_fsdp_enabled = True
    for trainer, steps, message in (
        (classifier(tmp_path), 0, "steps"),
        (classifier(tmp_path, None), 1, "train_dataset"),
        (classifier(tmp_path, Stream(ROWS), max_steps=1), 1, "a list of"),
        (sharded, 1, "one process"),
    ):
        with pytest.raises(ValueError, match=message):
            fb.compare(trainer, steps)


@pytest.mark.skipif(not VERSION_5, reason="TRL and sentence-transformers are tested on transformers 5")
@pytest.mark.parametrize("kind", ["SFT with LoRA", "DPO", "embeddings"])
@pytest.mark.slow
def test_other_trainers_train_as_if_it_had_not_run(tmp_path, kind, tokenizer_of):
    import peft
    import sentence_transformers as st
    import trl

    texts = [" ".join(["word", "other"][i % 2 :] * (i % 7 + 1)) for i in range(16)]
    quiet = {"output_dir": tmp_path, "report_to": [], "save_strategy": "no", "max_steps": 2, "bf16": False}
    quiet |= {"per_device_train_batch_size": 4, "use_cpu": True, "logging_steps": 1, "disable_tqdm": True}

    def make():
        model, tokenizer = (
            tiny("ForCausalLM", "llama", vocab_size=1500, attention_dropout=0.3),
            tokenizer_of("small gpt2"),
        )
        if kind == "SFT with LoRA":
            data, lora = datasets.Dataset.from_dict({"text": texts}), peft.LoraConfig(lora_dropout=0.3)
            return trl.SFTTrainer(model, trl.SFTConfig(**quiet), None, data, None, tokenizer, peft_config=lora)
        if kind == "DPO":
            data = datasets.Dataset.from_dict({"prompt": ["Say\n"] * 16, "chosen": texts, "rejected": texts[::-1]})
            options = {"train_dataset": data, "processing_class": tokenizer}
            return trl.DPOTrainer(model, copy.deepcopy(model), trl.DPOConfig(**quiet), **options)
        model = st.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", config_kwargs={"num_hidden_layers": 1})
        data = datasets.Dataset.from_dict({"anchor": texts, "positive": texts[::-1]})
        loss = st.sentence_transformer.losses.MultipleNegativesRankingLoss(model)
        return st.SentenceTransformerTrainer(model, st.SentenceTransformerTrainingArguments(**quiet), data, loss=loss)

    ends = []
    for compares in (False, True):
        trainer = make()
        if compares:
            strategies = fb.compare(trainer, steps=1).to_dict()["strategies"]
            assert strategies["unpadded"]["padding"] < strategies["stock"]["padding"]
        trainer.train()
        ends.append((weights_of(trainer.model), trainer.state.log_history[:2]))
    assert ends[0][0].equal(ends[1][0]) and ends[0][1] == ends[1][1]
