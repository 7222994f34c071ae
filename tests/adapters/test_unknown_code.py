"""Under `attach`, code that is not known gets the stock run."""

import pytest
import torch
import transformers
from observed_runs import (
    assert_gains,
    assert_keeps_padding,
    assert_same_value,
    messages,
    observe_training,
    small_trainer,
    trained_weights,
)
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from trainer_runs import tiny
from transformers.loss.loss_utils import LOSS_MAPPING
from unknown_code import (
    HARMLESS,
    NEEDS_PADDING,
    StoresFirstToken,
    add_harmless_hook,
    add_mixup,
    add_row_mean_loss,
    changed,
    first_layer,
    wrapping,
)

import fastbatch as fb

by_default_and_forced = pytest.mark.parametrize("force", [False, True], ids=["default", "forced"])


def causal(**changes):
    return tiny("ForCausalLM", "llama", use_cache=False, **changes)


def observe_changed(folder, change, **options):
    return observe_training(lambda: small_trainer(folder, "causal", changed(causal(), change)), True, **options)


@pytest.mark.parametrize("name", [*NEEDS_PADDING, *HARMLESS])
def test_unknown_code_inside_keeps_the_padding_and_is_named(tmp_path, name):
    change, unknown = (NEEDS_PADDING | HARMLESS)[name]
    assert_keeps_padding(*observe_changed(tmp_path, change), unknown)


@pytest.mark.parametrize("name", HARMLESS)
def test_force_unpads_unknown_code_that_passes_the_check(tmp_path, name):
    assert_gains(*observe_changed(tmp_path, HARMLESS[name][0], force=True))


def test_the_force_of_an_earlier_unpad_is_kept(tmp_path):
    stock, _ = observe_changed(tmp_path, add_harmless_hook)
    _, ours = observe_changed(tmp_path, lambda model: fb.unpad(changed(model, add_harmless_hook), force=True))
    assert_gains(stock, ours)


def test_a_hook_that_a_callback_adds_midway_is_noticed_at_once(tmp_path):
    class AddsMixup(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 1:
                add_mixup(model)

    stock, ours = observe_training(lambda: small_trainer(tmp_path, "causal", extras={"callbacks": [AddsMixup]}))
    assert_same_value(stock, ours)
    assert ["mix_rows" in line for line in messages(ours)] == [True]


class ClipsEachRow(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        norms = torch.cat([weight.grad_sample.flatten(1) for weight in weights], 1).norm(dim=1)
        assert len(norms) == 8
        for weight in weights:
            weight.grad = torch.einsum("r,r...", (1 / norms).clamp(max=1), weight.grad_sample)
            weight.grad_sample = None


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_opacus_gets_a_gradient_for_each_row(tmp_path):
    opacus, peft = pytest.importorskip("opacus"), pytest.importorskip("peft")

    def make():
        model = peft.get_peft_model(causal(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
        opacus.GradSampleModule(model)
        return small_trainer(tmp_path, "causal", model, extras={"callbacks": [ClipsEachRow]})

    assert_keeps_padding(*observe_training(make, True), "capture_|GradSample|opacus")


class OwnLoss(transformers.Trainer):
    """Adds a term to the model's loss."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        loss = output.loss + self.term(output.logits, inputs["attention_mask"])
        return (loss, output) if return_outputs else loss


class LogsMeanLogit(OwnLoss):
    def term(self, logits, mask):
        if self.state.global_step % 10 == 9:
            self.log({"mean logit": float(logits.detach().mean())})
        return 0


class AddsKL(OwnLoss):
    first_step = 20

    def term(self, logits, mask):
        return -logits.log_softmax(-1).mean() if self.state.global_step >= self.first_step else 0


class AddsMaskedKL(OwnLoss):
    def term(self, logits, mask):
        return -(logits.log_softmax(-1).mean(-1) * mask).sum() / mask.sum()


class AddsStoredTokens(OwnLoss):
    def term(self, logits, mask):
        return first_layer(self.model).mlp.first.square().mean()


def long_run(folder, kind):
    model = causal(num_hidden_layers=1)
    return small_trainer(folder, "causal", model, kind=kind, num_train_epochs=7, learning_rate=0.002)


def test_a_mean_logit_that_is_logged_now_and_then_is_the_stock_one(tmp_path):
    trainers = []
    runs = observe_training(lambda: trainers.append(long_run(tmp_path, LogsMeanLogit)) or trainers[-1])
    assert_keeps_padding(*runs, "compute_loss|LogsMeanLogit")
    stock, ours = ([entry["mean logit"] for entry in own.state.log_history[:-1]] for own in trainers)
    assert ours == stock != []


def test_a_term_over_all_places_that_begins_late_is_the_stock_one(tmp_path):
    assert_keeps_padding(*observe_training(lambda: long_run(tmp_path, AddsKL)), "compute_loss|AddsKL")


def test_the_trainers_rule_holds_for_a_model_that_was_unpadded_before(tmp_path):
    """In a loop of the user's, this head with its labels would be unpadded."""

    def make():
        trainer = small_trainer(tmp_path, "causal", models.pop(), kind=AddsKL)
        trainer.first_step = 0
        return trainer

    models = [fb.unpad(causal()), causal()]
    assert_keeps_padding(*observe_training(make), "compute_loss|AddsKL")


def test_force_refuses_a_term_over_all_places_before_a_weight_moves(tmp_path):
    class KeepsWeights(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            weights.append(trained_weights(model))

    trainer, weights = small_trainer(tmp_path, "causal", kind=AddsKL, extras={"callbacks": [KeepsWeights]}), []
    trainer.first_step = 2
    fb.attach(trainer, force=True)
    with pytest.raises(RuntimeError, match="padd"):
        trainer.train()
    assert len(weights) == 2
    assert torch.equal(trained_weights(trainer.model), weights[-1])


def test_a_layer_that_stores_the_first_tokens_gets_those_of_all_rows(tmp_path):
    def make():
        return small_trainer(tmp_path, "causal", changed(causal(), wrapping(StoresFirstToken)), kind=AddsStoredTokens)

    assert_keeps_padding(*observe_training(make, True), "StoresFirstToken|compute_loss")


def test_a_loss_that_is_put_into_transformers_loss_mapping_is_unknown_code(tmp_path, monkeypatch):
    monkeypatch.setitem(LOSS_MAPPING, "ForCausalLM", changed(causal(), add_row_mean_loss).loss_function)
    assert_keeps_padding(*observe_training(lambda: small_trainer(tmp_path, "causal")), "loss_function")


def test_a_compute_loss_that_is_replaced_on_trainer_itself_is_unknown_code(tmp_path, monkeypatch):
    def with_mean_logit(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        return output.loss + output.logits.square().mean()

    monkeypatch.setattr(transformers.Trainer, "compute_loss", with_mean_logit)
    assert_keeps_padding(*observe_training(lambda: small_trainer(tmp_path, "causal")), "compute_loss")


def test_an_own_prepare_inputs_that_calls_the_model_gets_the_stock_logits(tmp_path):
    class LabelsItself(transformers.Trainer):
        def _prepare_inputs(self, inputs):
            with torch.no_grad():
                logits = self.model(inputs["input_ids"], inputs["attention_mask"]).logits
            inputs["labels"][:, 1] = logits.mean(1).argmax(-1)
            return super()._prepare_inputs(inputs)

    assert_same_value(*observe_training(lambda: small_trainer(tmp_path, "causal", kind=LabelsItself)))


def masked_loss(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:])


class ReadsHiddenState(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs, output_hidden_states=True)
        return output.loss + output.hidden_states[1][:, 0].square().mean()


class OwnStep(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = masked_loss(model.train()(**inputs), inputs["labels"], None)
        self.accelerator.backward(loss)
        return loss.detach()


class CheckpointedEncoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.scores = tiny("", "llama", use_cache=False), torch.nn.Linear(16, 3)

    def forward(self, input_ids, attention_mask, labels):
        hidden = checkpoint(lambda: self.encoder(input_ids, attention_mask)[0], use_reentrant=False)
        pooled = (hidden * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)
        return {"loss": cross_entropy(self.scores(pooled), labels)}


# name: (a trainer whose code masks the padding, what the warning must name)
READERS = {
    "compute_loss": (lambda folder: small_trainer(folder, "causal", kind=AddsMaskedKL), "compute_loss|AddsMaskedKL"),
    "compute_loss_func": (
        lambda folder: small_trainer(folder, "causal", extras={"compute_loss_func": masked_loss}),
        "compute_loss_func|masked_loss",
    ),
    "training_step": (lambda folder: small_trainer(folder, "causal", kind=OwnStep), "training_step|OwnStep"),
    "hidden states": (
        lambda folder: small_trainer(folder, "classification", kind=ReadsHiddenState),
        "hidden|compute_loss",
    ),
    "a module with a checkpoint around its encoder": (
        lambda folder: small_trainer(folder, "classification", CheckpointedEncoder()),
        "CheckpointedEncoder",
    ),
}


@pytest.mark.parametrize("name", READERS)
def test_an_unknown_reader_keeps_the_padding_and_is_named(tmp_path, name):
    make, unknown = READERS[name]
    assert_keeps_padding(*observe_training(lambda: make(tmp_path), True), unknown)


@pytest.mark.parametrize("name", READERS)
def test_force_unpads_for_an_unknown_reader(tmp_path, name):
    assert_gains(*observe_training(lambda: READERS[name][0](tmp_path), True, force=True))


@by_default_and_forced
@pytest.mark.parametrize("packer", ["the user", "PackingCollator"])
def test_packed_documents_with_one_system_prompt_do_not_see_each_other(tmp_path, packer, force):
    prompt = list(range(3, 43))
    documents = [[*prompt, 43 + row, *prompt[: row % 3]] for row in range(16)]

    def make():
        model = causal()
        if packer == "PackingCollator":
            rows, collator = [{"input_ids": ids} for ids in documents], fb.PackingCollator(model=model, capacity=90)
        else:
            lines = [[*ids[:41], *prompt[:9], ids[40]] for ids in documents]
            rows = [{"input_ids": ids, "labels": ids, "position_ids": [*range(41), *range(10)]} for ids in lines]
            collator = transformers.default_data_collator
        # One step takes all rows, since `attach` plans the packs of a PackingCollator.
        return small_trainer(tmp_path, "causal", model, rows, collator=collator, per_device_train_batch_size=16)

    stock, ours = observe_training(make, True, force=force)
    assert_same_value(stock, ours)
    assert ours.peak_bytes <= 1.01 * stock.peak_bytes
    assert messages(ours) == []
