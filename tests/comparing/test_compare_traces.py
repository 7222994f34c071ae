"""`compare` leaves the trainer, its model and the random state as they were."""

import copy
import random

import datasets
import numpy as np
import pytest
import torch
import transformers
from compared_trainers import DROPOUT, IDS, ROWS, causal, classifier
from trainer_runs import VERSION_5, task_rows, tiny, trainer_of, weights_of
from unpadded_runs import logged_lines

import fastbatch as fb
from fastbatch.models.unpad import unpadded_backbones


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_log(self, args, state, control, logs=None, **_):
        self.seen.append(logs.get("loss"))

    def on_step_end(self, *_, **__):
        self.seen.append("step")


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


def with_a_learnt_temperature(folder):
    temperature = torch.nn.Parameter(torch.ones(()))

    def loss(outputs, labels, num_items_in_batch):
        return torch.nn.functional.cross_entropy(outputs.logits / temperature, labels)

    trainer = classifier(folder, extras={"compute_loss_func": loss})
    trainer.optimizer = torch.optim.SGD([*trainer.model.parameters(), temperature], 0.5)
    return trainer


def with_a_short_schedule(folder):
    trainer = classifier(folder, ROWS[:8])
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.1)
    trainer.lr_scheduler = torch.optim.lr_scheduler.OneCycleLR(trainer.optimizer, 0.1, total_steps=2)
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


def attached(folder):
    fb.attach(trainer := classifier(folder, neftune_noise_alpha=5))
    fb.unpad(trainer.model)
    return trainer


def streamed(folder):
    return classifier(folder, datasets.Dataset.from_list(ROWS).to_iterable_dataset().shuffle(0), max_steps=6)


def augmented(folder):
    def with_a_random_word(row):
        return {"input_ids": [random.randrange(3, 60), *row["input_ids"]]}

    return classifier(
        folder, datasets.Dataset.from_list(ROWS).to_iterable_dataset().map(with_a_random_word), max_steps=6
    )


TRAINERS = {
    "classifier": classifier,
    "own optimizer": with_own_optimizer,
    "a weight outside the model": with_a_learnt_temperature,
    "a schedule of fewer steps": with_a_short_schedule,
    "a wrapped collator with a generator": wrapped,
    "masks": masked,
    "masks in a worker": lambda folder: masked(folder, dataloader_num_workers=1, dataloader_persistent_workers=True),
    "causal": lambda folder: causal(folder, gradient_checkpointing=True, gradient_accumulation_steps=2),
    "seq2seq": lambda folder: trainer_of(folder, tiny("ForSeq2SeqLM", "t5", dropout_rate=0.3), task_rows("seq2seq")),
    "attached": attached,
    "stream": streamed,
    "a stream that draws at random": augmented,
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


@pytest.mark.usefixtures("no_plans")
def test_a_loss_scaler_is_left_as_it_was_and_its_first_step_does_not_overflow(tmp_path):
    trainer = classifier(tmp_path)
    trainer.accelerator.scaler = scaler = torch.amp.GradScaler("cpu", init_scale=float("inf"))
    assert fb.compare(trainer, steps=1).to_dict()["strategies"]["unpadded"]["stock_gradient"]
    assert trainer.accelerator.scaler is scaler and scaler.get_scale() == float("inf")


def test_an_error_leaves_no_trace_either(tmp_path):
    trainer = classifier(tmp_path, [*ROWS[:8], {"input_ids": [5] * 500, "labels": 0}])
    before = weights_of(trainer.model), random_state()
    with pytest.raises((RuntimeError, IndexError)):
        fb.compare(trainer, steps=1)
    assert weights_of(trainer.model).equal(before[0]) and random_state() == before[1]
    assert all(weight.grad is None for weight in trainer.model.parameters())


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
