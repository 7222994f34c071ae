"""What `attach` does to a trainer's models, and what it leaves alone."""

import re
from functools import partial
from types import MethodType
from unittest import mock

import datasets
import numpy as np
import pytest
import samples
import torch
import transformers
from same_runs import AddsLater, against_stock, assert_same_run, skewed_rows
from trainer_runs import TASKS, VERSION_5, task_rows, tiny, trainer_of, weights_of
from unpadded_runs import inputs_of, smoothed, update_of

import fastbatch as fb
from fastbatch.models.known import table

pytestmark = pytest.mark.filterwarnings("error:fastbatch")
ARGUMENTS = {"learning_rate": 0.05, "num_train_epochs": 1, "per_device_train_batch_size": 8}


def classifier(folder, rows=None, collator=None, **arguments):
    return trainer_of(folder, TASKS["classification"](), rows or skewed_rows(), collator, **ARGUMENTS | arguments)


def stock_update(trainer):
    before = weights_of(trainer.model)
    trainer.train()
    return weights_of(trainer.model) - before


def agree(found, expected):
    return (found - expected).norm() < 1e-5 * expected.norm()


def logits_computed(trainer, **options):
    """The places that get logits in training, for each label."""
    fb.attach(trainer, **options)
    weight = trainer.model.get_output_embeddings().weight
    with mock.patch("torch.nn.functional.linear", wraps=torch.nn.functional.linear) as linear:
        trainer.train()
    places = [call.args[0].shape[:-1].numel() for call in linear.call_args_list if call.args[1] is weight]
    return sum(places) / sum(len(row["labels"]) for row in trainer.train_dataset)


def test_logits_are_skipped_only_for_a_loss_that_is_known(tmp_path):
    def trainer(**arguments):
        return trainer_of(tmp_path, TASKS["causal"](), skewed_rows("causal"), **ARGUMENTS, **arguments)

    assert logits_computed(trainer()) <= 1
    assert logits_computed(trainer(extras={"compute_loss_func": smoothed}), force=True) > 2
    assert logits_computed(trainer(label_smoothing_factor=0.1)) > 2
    assert logits_computed(trainer(kind=AddsLater), force=True) > 2


def test_logits_are_back_for_predictions_and_after_training(tmp_path):
    trainer = trainer_of(tmp_path, TASKS["causal"](), rows := skewed_rows("causal"), **ARGUMENTS)
    trainer.model.config.use_cache = False
    fb.attach(trainer)
    trainer.train()
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] > 0
    assert trainer.predict(trainer.train_dataset).predictions.shape == (24, 120, 60)
    assert trainer.model.train()(**fb.Collator(pad_token_id=0)(rows)).logits.shape == (24, 120, 60)


def test_rows_that_the_collator_tokenizes_are_unpadded_too(tmp_path):
    rows = [{"text": bytes(row["input_ids"]).decode(), "labels": row["labels"]} for row in skewed_rows()]

    def collator(rows):
        return fb.Collator(pad_token_id=0)([{"input_ids": [*r["text"].encode()], "labels": r["labels"]} for r in rows])

    ours, tokens, *_ = update_of(classifier(tmp_path, rows, collator, remove_unused_columns=False), strategy="unpadded")
    assert agree(ours, stock_update(classifier(tmp_path, rows, collator, remove_unused_columns=False)))
    assert tokens < 24 * 60


def test_a_sampler_of_the_users_unpads_too(tmp_path):
    sampler = fb.BatchSampler(fb.lengths_of(skewed_rows()), 8, strategy="unpadded", seed=42)
    by_sampler, by_name = (
        update_of(classifier(tmp_path), **o) for o in ({"sampler": sampler}, {"balance_ranks": True})
    )
    assert torch.equal(by_sampler[0], by_name[0])
    assert by_sampler[1:] == by_name[1:]


def test_a_batch_stream_keeps_its_batches_and_is_unpadded(tmp_path):
    stream = fb.BatchStream(skewed_rows(), fb.Collator(pad_token_id=0), 8, strategy="unpadded")
    for options in ({}, {"strategy": "unpadded"}):
        assert 0 < update_of(classifier(tmp_path, stream, max_steps=3), **options)[1] < 24 * 60


def test_evaluation_computes_no_padding(tmp_path):
    trainer = classifier(tmp_path, per_device_eval_batch_size=24)
    expected = trainer.predict(trainer.train_dataset)
    fb.attach(trainer)
    with inputs_of(trainer.model.bert.encoder.layer[0].intermediate, lambda _, x: x.shape[:-1].numel()) as counts:
        found = trainer.predict(trainer.train_dataset)
    np.testing.assert_allclose(found.predictions, expected.predictions, atol=1e-5)
    assert 0 < sum(counts) < 0.5 * 24 * 120


@pytest.mark.parametrize("method", ["auto", "groups"])
def test_neftune_adds_as_much_noise_as_on_a_padded_batch(tmp_path, method):
    model = tiny("ForCausalLM", "llama", initializer_range=1e-9)
    arguments = {"neftune_noise_alpha": 5.0, "per_device_train_batch_size": 24, "num_train_epochs": 1}
    trainer = trainer_of(tmp_path, fb.unpad(model, method=method), skewed_rows("causal"), **arguments)
    fb.attach(trainer)
    with inputs_of(model.model.layers[0], lambda _, hidden: hidden.detach()) as seen:
        trainer.train()
    assert 0 < sum(hidden.shape[:-1].numel() for hidden in seen) < 0.5 * 24 * 120
    assert [float(x.abs().max()) for x in seen] == pytest.approx([5 / (120 * 16) ** 0.5] * len(seen), rel=0.03)


def test_attaching_a_sampler_undoes_only_its_own_unpadding(tmp_path):
    sampler = fb.BatchSampler(fb.lengths_of(skewed_rows()), 8, strategy="random")
    for by_user in (False, True):
        trainer = classifier(tmp_path)
        if by_user:
            fb.unpad(trainer.model, method="groups")
        assert ('"groups"' in update_of(trainer)[2][0]) == (by_user or not VERSION_5)
        assert (update_of(trainer, sampler=sampler)[1] < 24 * 60) == by_user


def test_with_dropout_rows_of_one_length_give_the_stock_weights_bit_for_bit(tmp_path):
    """They are not unpadded, and so draw the very same dropout."""
    rows = [{"input_ids": [3 + i, 5, 9 + i], "labels": i % 3} for i in range(16)]
    model = partial(tiny, "ForSequenceClassification", num_labels=3, hidden_dropout_prob=0.3)
    assert against_stock(lambda: trainer_of(tmp_path, model(), rows))["error"] == 0


def test_a_loss_that_reads_padded_places_gets_the_stock_ones(tmp_path):
    def careless(outputs, labels, num_items_in_batch):
        return outputs.logits.square().mean()

    arguments = ARGUMENTS | {"extras": {"compute_loss_func": careless}}
    found = against_stock(lambda: trainer_of(tmp_path, TASKS["causal"](), skewed_rows("causal"), **arguments))
    assert_same_run(found, saves=False)
    assert ["does not know compute_loss_func" in warning for warning in found["warnings"]] == [True]


class Distilling(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        with torch.no_grad():
            wanted = self.teacher(**inputs).logits
        return (model(**inputs).logits - wanted).square().mean()


def test_a_teacher_that_a_subclass_holds_is_unpadded_too(tmp_path):
    def make():
        trainer = classifier(tmp_path, kind=Distilling)
        trainer.teacher = tiny("ForSequenceClassification", "llama", num_labels=3).eval()
        return trainer

    assert_same_run(found := against_stock(make))
    assert re.search(r"the models beside it computed .* [5-9]\d\.\d% fewer", found["lines"][-1])


class Normalizing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        # Llama's norms and rotary angles stay in float32, whatever its weights are.
        self.encoder = tiny("", "gpt_bigcode")
        self.scores = torch.nn.Linear(16, 3, bias=False)

    def forward(self, input_ids, attention_mask, labels):
        scores = self.scores(self.encoder(input_ids, attention_mask=attention_mask)[0])
        pooled = (scores / scores.norm(dim=2, keepdim=True) * attention_mask[..., None]).sum(1)
        return {"loss": torch.nn.functional.cross_entropy(pooled, labels)}


def test_a_head_that_divides_by_each_tokens_norm_and_then_masks(tmp_path):
    # In float32, dividing by small norms puts the stock run itself 2e-3 from the true one.
    rows = skewed_rows(count=64)
    found = against_stock(lambda: trainer_of(tmp_path, Normalizing().double(), rows, **ARGUMENTS), force=True)
    assert found["error"] < 1e-12
    assert found["tokens"] < 0.5 * found["padded"]


@pytest.mark.parametrize(("force", "reason"), [(False, "does not know the forward"), (True, "reads a padded place")])
def test_a_forward_that_is_assigned_after_attach_keeps_the_rule_of_its_labels(tmp_path, force, reason):
    def fused(model, input_ids, attention_mask, labels, **options):
        logits = model.lm_head(model.model(input_ids, attention_mask)[0])
        return {"loss": model.loss_function(logits, labels, 60, **options)}

    def update(attaches):
        collator = fb.Collator(pad_token_id=0, padding_side="left")
        trainer = trainer_of(tmp_path, model := TASKS["causal"](), skewed_rows("causal"), collator, **ARGUMENTS)
        if attaches:
            fb.attach(trainer, force=force)
        model.forward = MethodType(fused, model)
        return stock_update(trainer)

    with pytest.warns(UserWarning, match=reason):
        assert agree(update(True), update(False))


class Quantized(torch.nn.Module):
    """Keeps its weights as a buffer, as GPTQ does."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.register_buffer("qweight", torch.zeros(2048, 1024, dtype=torch.int32))

    def forward(self, hidden):
        return self.inner(hidden)


@pytest.mark.parametrize("call", ["unpad", "attach", "compare"])
def test_weights_that_are_buffers_are_not_copied(tmp_path, monkeypatch, call):
    monkeypatch.setattr(Quantized, "__module__", "transformers.integrations")  # So that it is known, and is checked.
    monkeypatch.setattr(table, "FUNCTIONS", (*table.FUNCTIONS, __name__))

    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and result.shape == weights.shape and result.data_ptr() != weights.data_ptr():
                copies.append(function)
            return result

    model, copies = TASKS["causal"](), []
    model.model.layers[0].mlp = Quantized(model.model.layers[0].mlp)
    trainer, weights = (
        trainer_of(tmp_path, model, skewed_rows("causal", 8), **ARGUMENTS),
        model.model.layers[0].mlp.qweight,
    )
    calls = {"attach": lambda: (fb.attach(trainer), trainer.train()), "compare": lambda: fb.compare(trainer, steps=1)}
    with Sizes():
        calls.get(call, lambda: fb.unpad(model))()
        weights.clone()
    assert copies == [torch.Tensor.clone]


def test_what_cannot_go_together_is_refused(tmp_path):
    model = TASKS["causal"]()
    packed = trainer_of(tmp_path, model, task_rows("packed"), fb.PackingCollator(model=model))
    for trainer, options, message in (
        (packed, {}, "Packed batches have no padding"),
        (classifier(tmp_path), {"max_tokens": 200}, "max_tokens needs"),
        (classifier(tmp_path), {"micro_batches": 2}, "not micro_batches"),
    ):
        with pytest.raises(ValueError, match=message):
            fb.attach(trainer, strategy="unpadded", **options)
        assert "forward" not in vars(trainer.model)


@pytest.mark.skipif(not VERSION_5, reason="TRL needs transformers 5")
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("loss_type", [None, "nll"])
def test_sft_trainer(tmp_path, tokenizer_of, loss_type, lora):
    import peft
    import trl

    tokenizer, made = tokenizer_of("small gpt2"), []
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in samples.prompts_and_answers()]
    arguments = ARGUMENTS | {"optim": "sgd", "logging_steps": 1} | ({"loss_type": loss_type} if loss_type else {})

    def make():
        model = tiny("ForCausalLM", "llama", vocab_size=len(tokenizer))
        settings = trl.SFTConfig(
            tmp_path, use_cpu=True, bf16=False, max_length=384, report_to=[], save_strategy="no", **arguments
        )
        adapter = peft.LoraConfig(task_type="CAUSAL_LM") if lora else None
        dataset = datasets.Dataset.from_list(rows[:16])
        made.append(trl.SFTTrainer(model, settings, None, dataset, processing_class=tokenizer, peft_config=adapter))
        made[-1].args.learning_rate = 20.0 if lora else 1.0
        return made[-1]

    found = against_stock(make)
    assert_same_run(found)
    assert {"loss", "entropy", "mean_token_accuracy", "num_tokens"} <= found["figures"][0][0].keys()
