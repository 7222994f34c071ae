"""What attach(strategy="unpadded") decides, says and leaves alone."""

import re
from collections import deque
from types import MethodType

import datasets
import numpy as np
import pytest
import sets
import torch
import transformers
from toys import Recorder, Stream, named_rows
from trainer_runs import TASKS, VERSION_5, task_rows, tiny, trainer_of, weights_of
from unpadded_runs import AddsIfItCan, against_random, logged_lines, smoothed, tokens_trained, update_of

import fastbatch as fb

pytestmark = pytest.mark.filterwarnings("error:fastbatch")
ARGUMENTS = {"learning_rate": 0.05, "num_train_epochs": 1, "per_device_train_batch_size": 8}


def skewed_rows(task="classification", count=24):
    """Long enough for "groups" to pay, which is all that BERT has under transformers 4."""
    generator = np.random.default_rng(0)
    rows = [generator.integers(3, 60, 120 if i % 5 == 0 else 2 + i).tolist() for i in range(count)]
    return [{"input_ids": ids, "labels": ids if task == "causal" else i % 3} for i, ids in enumerate(rows)]


def classifier(folder, rows=None, collator=None, **arguments):
    return trainer_of(folder, TASKS["classification"](), rows or skewed_rows(), collator, **ARGUMENTS | arguments)


def stock_update(trainer):
    before = weights_of(trainer.model)
    trainer.train()
    return weights_of(trainer.model) - before


def agree(found, expected):
    return (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("padding", ["longest", "fixed", "rounded", "beforehand"])
def test_the_line_names_the_method_and_the_true_share_saved(tmp_path, padding):
    rows, options = skewed_rows(), {"fixed": {"padding": "max_length", "max_length": 128}}.get(padding, {})
    options |= {"pad_to_multiple_of": 32} if padding == "rounded" else {}
    for row in rows if padding == "beforehand" else ():
        pads = [0] * (128 - len(row["input_ids"]))
        row.update(attention_mask=[1] * len(row["input_ids"]) + pads, input_ids=row["input_ids"] + pads)
    found = against_random(lambda: classifier(tmp_path, rows, fb.Collator(pad_token_id=0, **options)))
    (line,) = found["lines"]
    method, share, rest = re.fullmatch(
        r'fastbatch: 24 rows in 3 batches; unpadded by "(.*)", which saves (.*)% of the input tokens(.*)', line
    ).groups()
    assert rest == (", with the padding that rows are stored with" if padding == "beforehand" else "")
    assert method == ("flat" if VERSION_5 else "groups")
    assert float(share) == pytest.approx(100 * (1 - found["tokens"] / found["padded"]), abs=0.05)
    assert float(share) > 50
    assert found["error"] < 1e-5


def logits_computed(trainer):
    """The places that get logits in training, for each label."""
    fb.attach(trainer, strategy="unpadded")
    places, head = [], trainer.model.get_output_embeddings()
    head.register_forward_pre_hook(lambda _, args: places.append(args[0].shape[:-1].numel()))
    trainer.add_callback(
        type("Start", (transformers.TrainerCallback,), {"on_epoch_begin": lambda *_, **__: places.clear()})
    )
    trainer.train()
    return sum(places) / sum(len(row["labels"]) for row in trainer.train_dataset)


def test_logits_are_skipped_only_for_a_loss_that_is_known(tmp_path):
    def trainer(**arguments):
        return trainer_of(tmp_path, TASKS["causal"](), skewed_rows("causal"), **ARGUMENTS, **arguments)

    assert logits_computed(trainer()) <= 1
    assert logits_computed(trainer(extras={"compute_loss_func": smoothed})) > 2
    assert logits_computed(trainer(label_smoothing_factor=0.1)) > 2
    assert logits_computed(trainer(kind=AddsIfItCan)) > 2


def test_logits_are_back_for_predictions_and_after_training(tmp_path):
    trainer = trainer_of(tmp_path, TASKS["causal"](), rows := skewed_rows("causal"), **ARGUMENTS)
    trainer.model.config.use_cache = False
    fb.attach(trainer, strategy="unpadded")
    trainer.train()
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] > 0
    with pytest.warns(UserWarning, match="keeps its padding without gradients"):  # They are handed out whole.
        assert trainer.predict(trainer.train_dataset).predictions.shape == (24, 120, 60)
    assert trainer.model.train()(**fb.Collator(pad_token_id=0)(rows)).logits.shape == (24, 120, 60)


def test_the_trial_is_made_once_and_never_computes_a_whole_batchs_logits(tmp_path):
    trainer = trainer_of(tmp_path, TASKS["causal"](), skewed_rows("causal"), **ARGUMENTS | {"max_steps": 1})
    places = []
    trainer.model.lm_head.register_forward_pre_hook(lambda _, args: places.append(args[0].shape[:-1].numel()))
    fb.attach(trainer, strategy="unpadded")
    assert max(places) < 4 * 120
    places.clear()
    trainer.train()
    assert len(places) == 1


def test_the_trial_makes_as_many_passes_whichever_rows_have_labels(tmp_path):
    """Ranks that share weights wait for each other in every pass, and mask their rows differently."""

    def passes(fewest_labelled_rows):
        def collator(rows):
            batch = fb.Collator(pad_token_id=0)(rows)
            return batch if len(rows) >= fewest_labelled_rows else {**batch, "labels": batch["labels"].fill_(-100)}

        trainer, calls = trainer_of(tmp_path, TASKS["causal"](), skewed_rows("causal"), collator, **ARGUMENTS), []
        trainer.model.lm_head.register_forward_pre_hook(lambda *_: calls.append(1))
        fb.attach(trainer, strategy="unpadded")
        return len(calls)

    assert passes(1) == passes(2) > 0


def test_a_loss_that_is_set_after_attach_is_tried_too(tmp_path):
    trainer = trainer_of(tmp_path, TASKS["causal"](), skewed_rows("causal"), **ARGUMENTS)
    with logged_lines() as lines:
        fb.attach(trainer, strategy="unpadded")
        trainer.compute_loss_func = smoothed
        trainer.train()
    assert ["logits only" in line for line in lines] == [True, False]


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


@pytest.mark.parametrize(
    ("wrapped", "arguments"),
    [
        (list, {"kind": InOrder}),
        (list, {"train_sampling_strategy": "sequential"} if VERSION_5 else {"group_by_length": True}),
        (Stream, {"max_steps": 3}),
    ],
)
def test_a_trainer_with_its_own_batches_keeps_them(tmp_path, wrapped, arguments):
    ours, tokens, lines = update_of(classifier(tmp_path, wrapped(skewed_rows()), **arguments), strategy="unpadded")
    stock = classifier(tmp_path, wrapped(skewed_rows()), **arguments)
    padded = tokens_trained(stock.model)
    assert agree(ours, stock_update(stock))
    assert tokens < 0.8 * sum(padded)
    assert "the trainer's own batches" in lines[0]


def test_rows_that_the_collator_tokenizes_are_unpadded_too(tmp_path):
    rows = [{"text": bytes(row["input_ids"]).decode(), "labels": row["labels"]} for row in skewed_rows()]

    def collator(rows):
        return fb.Collator(pad_token_id=0)([{"input_ids": [*r["text"].encode()], "labels": r["labels"]} for r in rows])

    ours, tokens, _ = update_of(classifier(tmp_path, rows, collator, remove_unused_columns=False), strategy="unpadded")
    assert agree(ours, stock_update(classifier(tmp_path, rows, collator, remove_unused_columns=False)))
    assert tokens < 24 * 60


def test_a_sampler_of_the_users_unpads_too(tmp_path):
    sampler = fb.BatchSampler(fb.lengths_of(skewed_rows()), 8, strategy="unpadded", seed=42)
    by_sampler, by_name = (
        update_of(classifier(tmp_path), **o) for o in ({"sampler": sampler}, {"strategy": "unpadded"})
    )
    assert torch.equal(by_sampler[0], by_name[0])
    assert by_sampler[1:] == by_name[1:]


def test_evaluation_computes_no_padding(tmp_path):
    trainer = classifier(tmp_path, per_device_eval_batch_size=24)
    expected = trainer.predict(trainer.train_dataset)
    fb.attach(trainer, strategy="unpadded")
    trainer.predict(trainer.train_dataset)
    counts = []
    layer = trainer.model.bert.encoder.layer[0].intermediate
    layer.register_forward_pre_hook(lambda own, args: counts.append(args[0].shape[:-1].numel() * (own is layer)))
    np.testing.assert_allclose(trainer.predict(trainer.train_dataset).predictions, expected.predictions, atol=1e-5)
    assert sum(counts) < 0.5 * 24 * 120


@pytest.mark.parametrize("method", ["auto", "groups"])
def test_neftune_adds_as_much_noise_as_on_a_padded_batch(tmp_path, method):
    model = tiny("ForCausalLM", "llama", initializer_range=1e-9)
    arguments = {"neftune_noise_alpha": 5.0, "per_device_train_batch_size": 24, "num_train_epochs": 1}
    trainer, seen = trainer_of(tmp_path, fb.unpad(model, method=method), skewed_rows("causal"), **arguments), []
    fb.attach(trainer, strategy="unpadded")
    layer = model.model.layers[0]  # The check runs a copy of it.
    layer.register_forward_pre_hook(
        lambda own, args: seen.append(args[0].detach().abs().max()) if own is layer else None
    )
    trainer.train()
    assert [float(noise) for noise in seen] == pytest.approx([5 / (120 * 16) ** 0.5] * max(len(seen), 1), rel=0.03)


class WithBank(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.bank.append(self.state.global_step)
        return model(**inputs).loss


def test_what_a_loss_stores_on_the_trainer_is_from_real_steps_only(tmp_path):
    trainer = classifier(tmp_path, kind=WithBank)
    trainer.bank = deque(maxlen=99)
    update_of(trainer, strategy="unpadded")
    assert list(trainer.bank) == [0, 1, 2]


def test_the_trial_leaves_no_trace_in_training_with_dropout(tmp_path):
    """Rows of one length are not unpadded, and so draw the very same dropout."""
    rows = [{"input_ids": [3 + i, 5, 9 + i], "labels": i % 3} for i in range(16)]
    updates = [
        update_of(
            trainer_of(tmp_path, tiny("ForSequenceClassification", num_labels=3, hidden_dropout_prob=0.3), rows),
            strategy=s,
        )[0]
        for s in ("unpadded", "random")
    ]
    assert torch.equal(*updates)


def test_the_trial_does_not_move_a_collators_masks_on(tmp_path):
    tried, unused = (fb.MaskedLMCollator(pad_token_id=0, mask_token_id=1, vocab_size=60) for _ in range(2))
    rows = [{"input_ids": [5] * (20 + 9 * i)} for i in range(8)]
    fb.attach(trainer_of(tmp_path, tiny("ForMaskedLM"), rows, tried), strategy="unpadded")
    assert torch.equal(tried(rows)["labels"], unused(rows)["labels"])


def test_attaching_another_strategy_undoes_only_its_own_unpadding(tmp_path):
    for by_user in (False, True):
        trainer = classifier(tmp_path)
        if by_user:
            fb.unpad(trainer.model, method="groups")
        with logged_lines() as lines:
            fb.attach(trainer, strategy="unpadded")
        assert not by_user or '"groups"' in lines[0]
        assert (update_of(trainer, strategy="random")[1] < 24 * 60) == by_user


def test_a_model_made_anew_for_each_run_is_unpadded(tmp_path):
    counts = []

    def model_init():
        counts.append(tokens_trained(model := TASKS["classification"]()))
        return model

    trainer = trainer_of(tmp_path, None, skewed_rows(), extras={"model_init": model_init}, **ARGUMENTS)
    fb.attach(trainer, strategy="unpadded")
    trainer.train()
    assert 0 < sum(counts[-1]) < 24 * 60


def test_a_model_that_cannot_be_unpadded_trains_on_random_batches(tmp_path):
    trainer = trainer_of(tmp_path, Recorder(), rows := named_rows(30), num_train_epochs=1)
    with pytest.warns(UserWarning, match="Recorder keeps its padding"), logged_lines() as lines:
        fb.attach(trainer, strategy="unpadded")
        trainer.train()
    assert trainer.model.seen == list(fb.BatchSampler(fb.lengths_of(rows), 4, strategy="random", seed=42))
    assert lines == ["fastbatch: 30 rows in 8 batches; the model keeps its padding"]


def test_the_line_claims_no_saving_for_batches_that_take_the_stock_path(tmp_path):
    def collator(rows):
        return {**fb.Collator(pad_token_id=0)(rows), "output_attentions": True}

    with logged_lines() as lines:
        fb.attach(classifier(tmp_path, collator=collator), strategy="unpadded")
    assert lines == ["fastbatch: 24 rows in 3 batches; the model keeps its padding"]


def test_the_line_claims_no_saving_for_a_head_that_keeps_its_padding(tmp_path):
    rows = [{"input_ids": row["input_ids"], "start_positions": 0, "end_positions": 1} for row in skewed_rows()]
    with pytest.warns(UserWarning, match="softmax reads padded places"), logged_lines() as lines:
        fb.attach(trainer_of(tmp_path, tiny("ForQuestionAnswering"), rows, **ARGUMENTS), strategy="unpadded")
    assert lines == ["fastbatch: 24 rows in 3 batches; the model keeps its padding"]


def test_a_loss_that_reads_padded_places_is_found_before_the_first_step(tmp_path):
    def careless(outputs, labels, num_items_in_batch):
        return outputs.logits.square().mean()

    def make():
        model = TASKS["causal"]()
        return trainer_of(tmp_path, model, skewed_rows("causal"), extras={"compute_loss_func": careless}, **ARGUMENTS)

    ours, before = make(), weights_of(TASKS["causal"]())
    with pytest.warns(UserWarning, match="code reads its outputs at padded places"):
        fb.attach(ours, strategy="unpadded")
    ours.train()
    assert agree(weights_of(ours.model) - before, update_of(make(), strategy="random")[0])


class Normalizing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.scores = tiny("", "llama"), torch.nn.Linear(16, 3, bias=False)

    def forward(self, input_ids, attention_mask, labels):
        scores = self.scores(self.encoder(input_ids, attention_mask)[0])
        pooled = (scores / scores.norm(dim=2, keepdim=True) * attention_mask[..., None]).sum(1)
        return {"loss": torch.nn.functional.cross_entropy(pooled, labels)}


def test_a_head_that_divides_by_each_tokens_norm_and_then_masks(tmp_path):
    found = against_random(lambda: trainer_of(tmp_path, Normalizing(), skewed_rows(), **ARGUMENTS))
    assert found["error"] < 1e-5
    assert found["tokens"] < 0.5 * found["padded"]


def test_a_forward_that_is_assigned_after_attach_keeps_the_rule_of_its_labels(tmp_path):
    def fused(model, input_ids, attention_mask, labels, **options):
        logits = model.lm_head(model.model(input_ids, attention_mask)[0])
        return {"loss": model.loss_function(logits, labels, 60, **options)}

    def update(strategy):
        collator = fb.Collator(pad_token_id=0, padding_side="left")
        trainer = trainer_of(tmp_path, model := TASKS["causal"](), skewed_rows("causal"), collator, **ARGUMENTS)
        fb.attach(trainer, strategy=strategy)
        model.forward = MethodType(fused, model)
        return stock_update(trainer)

    with pytest.warns(UserWarning, match="whose loss reads a padded place"):
        assert agree(update("unpadded"), update("random"))


class Quantized(torch.nn.Module):
    """Keeps its weights as a buffer, as GPTQ does."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.register_buffer("qweight", torch.zeros(2048, 1024, dtype=torch.int32))

    def forward(self, hidden):
        return self.inner(hidden)


@pytest.mark.parametrize("call", ["unpad", "attach", "compare"])
def test_weights_that_are_buffers_are_not_copied(tmp_path, call):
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
    calls = {"unpad": lambda: fb.unpad(model), "compare": lambda: fb.compare(trainer, steps=1)}
    with Sizes():
        calls.get(call, lambda: fb.attach(trainer, strategy="unpadded"))()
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
def test_sft_trainer(tmp_path, data, tokenizer_of, loss_type, lora):
    import peft
    import trl

    tokenizer, made = tokenizer_of("small gpt2"), []
    rows = [
        {"prompt": r["prompt"][-150:], "completion": r["output"]} for r in sets.read_rows("instruct/dolly_dev.jsonl")
    ]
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

    found = against_random(make)
    assert found["error"] < 1e-5
    assert found["tokens"] < 0.8 * found["padded"]
    for ours, theirs in zip(*(trainer.state.log_history[:-1] for trainer in made), strict=True):
        for name in ("loss", "entropy", "mean_token_accuracy", "num_tokens"):
            assert float(ours[name]) == pytest.approx(float(theirs[name]), rel=1e-3)
