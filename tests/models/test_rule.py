"""What `unpad` does by default and with `force=True`, and the guard in the backward pass."""

import re

import pytest
import torch
import transformers
from observed_runs import (
    assert_gains,
    assert_keeps_padding,
    assert_same_value,
    gradient_after,
    messages,
    observe,
    observe_call,
    padded_batch,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from trainer_runs import TASKS, tiny
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
from transformers.models.llama.modeling_llama import LlamaMLP
from unknown_code import (
    HARMLESS,
    NEEDS_PADDING,
    StoresFirstToken,
    SubtractsMean,
    add_harmless_hook,
    add_mixup,
    add_row_mean_loss,
    changed,
    first_layer,
    wrapping,
)

import fastbatch as fb

WITH_LABELS, INPUTS = padded_batch("causal"), padded_batch("causal", labels=False)
REAL = INPUTS["attention_mask"].bool()
by_default_and_forced = pytest.mark.parametrize("force", [False, True], ids=["default", "forced"])


def causal(**changes):
    return tiny("ForCausalLM", "llama", use_cache=False, **changes).train()


def classifier(**changes):
    return tiny("ForSequenceClassification", "llama", num_labels=3, use_cache=False, **changes).train()


def encoder(**changes):
    return tiny("", "llama", use_cache=False, **changes).train()


def step(model):
    return gradient_after(model(**WITH_LABELS).loss, model)


@by_default_and_forced
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("make", [classifier, TASKS["classification"]], ids=["llama", "bert"])
def test_one_output_for_each_row_is_unpadded(make, training, force):
    def logits(model):
        with torch.set_grad_enabled(training):
            return model.train(training)(**INPUTS).logits

    assert_gains(*observe_call(make, logits, force=force))


@by_default_and_forced
@pytest.mark.parametrize("task", ["causal", "token classification", "classification"])
def test_a_stock_head_that_trains_with_labels_is_unpadded(task, force):
    def gradient(model):
        return gradient_after(model.train()(**padded_batch(task)).loss, model)

    assert_gains(*observe_call(TASKS[task], gradient, force=force))


def logits_without_labels(model):
    return model(**INPUTS).logits


def logits_in_evaluation_mode(model):
    return model.eval()(**WITH_LABELS).logits


def logits_without_gradients(model):
    with torch.no_grad():
        return model(**WITH_LABELS).logits


def last_hidden_state(model):
    return model(**INPUTS).last_hidden_state


def backbone_of_a_head(model):
    return model.model(**INPUTS).last_hidden_state


def inner_hidden_state(model):
    return model(**INPUTS, output_hidden_states=True).hidden_states[1]


def inner_hidden_state_beside_labels(model):
    return model(**WITH_LABELS, output_hidden_states=True).hidden_states[1]


def hidden_state_by_the_config(model):
    return model(**INPUTS).hidden_states[1]


READERS = [
    (causal, logits_without_labels),
    (causal, logits_in_evaluation_mode),
    (causal, logits_without_gradients),
    (encoder, last_hidden_state),
    (classifier, backbone_of_a_head),
    (classifier, inner_hidden_state),
    (causal, inner_hidden_state_beside_labels),
    (lambda: classifier(output_hidden_states=True), hidden_state_by_the_config),
]
each_reader = pytest.mark.parametrize(("make", "read"), READERS, ids=[read.__name__ for _, read in READERS])


@each_reader
def test_outputs_for_each_place_are_the_stock_ones_at_padded_places_too(make, read):
    assert_keeps_padding(*observe_call(make, read), "output|logits|hidden")


@each_reader
def test_force_unpads_outputs_for_each_place(make, read):
    assert_gains(*observe_call(make, lambda model: read(model)[REAL], force=True))


@pytest.mark.parametrize("name", [*NEEDS_PADDING, *HARMLESS])
def test_unknown_code_inside_keeps_the_padding_and_is_named(name):
    change, unknown = (NEEDS_PADDING | HARMLESS)[name]
    assert_keeps_padding(*observe_call(lambda: changed(causal(), change), step), unknown)


@pytest.mark.parametrize("name", HARMLESS)
def test_force_unpads_unknown_code_that_passes_the_check(name):
    assert_gains(*observe_call(lambda: changed(causal(), HARMLESS[name][0]), step, force=True))


def test_force_keeps_the_padding_of_a_layer_that_fails_the_check():
    stock, ours = observe_call(lambda: changed(causal(), wrapping(SubtractsMean)), step, force=True)
    assert_same_value(stock, ours)
    assert ours.trained == stock.trained
    assert ["force=True" in line for line in messages(ours)] == [False]


@pytest.mark.parametrize("name", ["head gates that start at 1", "a window of 64"])
def test_force_does_not_drop_an_attention_of_the_users(name):
    assert_same_value(*observe_call(lambda: changed(causal(), NEEDS_PADDING[name][0]), step, force=True))


@pytest.mark.parametrize("method", ["flat", "groups"])
def test_naming_a_method_does_not_admit_unknown_code(method):
    assert_keeps_padding(*observe_call(lambda: changed(causal(), add_mixup), step, method=method), "mix_rows")


def test_the_line_gives_the_share_of_padding():
    _, ours = observe_call(lambda: changed(causal(), add_harmless_hook), step)
    [share] = re.findall(r"([\d.]+)%", messages(ours)[0])
    assert float(share) == pytest.approx(100 * float((~REAL).float().mean()), abs=0.5)


def test_a_batch_without_padding_has_nothing_to_warn_of():
    ids = torch.arange(3, 27).view(4, 6)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    stock, ours = observe_call(lambda: changed(causal(), add_mixup), lambda model: model(**batch).logits)
    assert torch.equal(ours.value, stock.value)
    assert messages(ours) == []


def test_a_layer_that_stores_the_first_tokens_gets_those_of_all_rows():
    def gradient(model):
        loss = model(**WITH_LABELS).loss
        return gradient_after(loss + first_layer(model).mlp.first.square().mean(), model)

    stock, ours = observe_call(lambda: changed(causal(), wrapping(StoresFirstToken)), gradient)
    assert_keeps_padding(stock, ours, "StoresFirstToken")


@by_default_and_forced
def test_a_loss_function_of_each_rows_mean_gets_rows_even_if_logits_are_not_kept(force):
    batch = fb.CausalLMCollator(pad_token_id=0)([{"input_ids": list(range(n, 2 * n))} for n in (30, 5, 12, 9)])
    runs = observe_call(
        lambda: changed(causal(), add_row_mean_loss), lambda model: model(**batch).loss, keep_logits=False, force=force
    )
    assert_same_value(*runs)


def test_a_saliency_map_from_a_backward_hook_has_its_rows():
    def saliency(model):
        maps = []
        with first_layer(model).mlp.register_full_backward_hook(lambda _, __, outputs: maps.append(outputs[0])):
            model.eval()(**INPUTS).logits[:, 0].sum().backward()
        return maps[0].norm(dim=-1)

    assert_keeps_padding(*observe_call(classifier, saliency), "hook")


def test_the_gradient_at_an_inner_hidden_state_is_the_stock_one():
    def gradient(model):
        output = model(**INPUTS, output_hidden_states=True)
        return torch.autograd.grad(output.logits[:, 0].sum(), output.hidden_states[1])[0]

    assert_keeps_padding(*observe_call(classifier, gradient), "hidden")


def test_a_hook_on_all_modules_is_unknown_code():
    def mix_rows_of_mlps(module, args, output):
        return output.roll(1, 0) if isinstance(module, LlamaMLP) and module.training else None

    with nn.modules.module.register_module_forward_hook(mix_rows_of_mlps):
        assert_keeps_padding(*observe_call(causal, step), "mix_rows_of_mlps")


def test_a_forward_that_is_replaced_on_a_known_class_is_unknown_code(monkeypatch):
    def mixing_forward(self, hidden):
        return forward(self, hidden.roll(1, 0) if self.training else hidden)

    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", mixing_forward)
    assert_keeps_padding(*observe_call(causal, step), "mixing_forward|LlamaMLP")


def test_an_attention_that_is_registered_under_a_known_name_is_unknown_code(monkeypatch):
    def doubled_in_training(module, *args, **kwargs):
        return sdpa(module, *args, **kwargs)[0] * (1 + module.training), None

    sdpa = transformers.AttentionInterface()["sdpa"]
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", doubled_in_training)
    assert_keeps_padding(*observe_call(causal, step), "doubled_in_training|sdpa")


def test_a_mask_function_of_the_users_is_unknown_code():
    def window_of_64(*args, mask_function, **kwargs):
        def is_seen(row, head, query, key):
            return mask_function(row, head, query, key) & (query - key < 64)

        return sdpa_mask(*args, mask_function=is_seen, **kwargs | {"allow_is_causal_skip": False})

    def use_window(model):
        model.config._attn_implementation = "sdpa_in_window"

    transformers.AttentionInterface.register("sdpa_in_window", transformers.AttentionInterface()["sdpa"])
    AttentionMaskInterface.register("sdpa_in_window", window_of_64)
    assert_keeps_padding(*observe_call(lambda: changed(causal(), use_window), step), "window")


def test_a_subclass_of_a_stock_head_with_its_own_forward_is_an_unknown_reader():
    class MeanPooled(transformers.LlamaForSequenceClassification):
        def forward(self, input_ids, attention_mask):
            return self.score(self.model(input_ids, attention_mask=attention_mask)[0].mean(1))

    stock, ours = observe_call(lambda: MeanPooled(classifier().config), lambda model: model(**INPUTS))
    assert_keeps_padding(stock, ours, "output|MeanPooled")


@pytest.mark.parametrize("name", NEEDS_PADDING)
def test_unknown_code_that_is_added_after_some_passes_is_noticed_at_once(name):
    stock, ours = causal(), fb.unpad(causal())
    for model in (stock, ours):
        step(model)
        step(model)
        NEEDS_PADDING[name][0](model)
    assert_keeps_padding(observe(lambda: step(stock)), observe(lambda: step(ours)), NEEDS_PADDING[name][1])


def test_a_model_gains_again_once_its_hook_is_removed():
    stock, ours = causal(), fb.unpad(causal())
    with add_harmless_hook(ours), pytest.warns(UserWarning, match="force=True"):
        step(ours)
    assert_gains(observe(lambda: step(stock)), observe(lambda: step(ours)))


def test_a_later_unpad_can_take_force_back():
    stock, ours = (changed(causal(), add_harmless_hook) for _ in range(2))
    step(fb.unpad(ours, force=True))
    assert_keeps_padding(observe(lambda: step(stock)), observe(lambda: step(fb.unpad(ours))), "halve")


def test_force_must_be_true_or_false():
    with pytest.raises((TypeError, ValueError), match="force"):
        fb.unpad(causal(), force="no")


@by_default_and_forced
def test_a_loss_on_padded_logits_is_refused_in_the_step_that_first_has_it(force):
    model = fb.unpad(causal(), force=force)
    for _ in range(7):
        step(model)
    model.zero_grad()
    output = model(**WITH_LABELS)
    with pytest.raises(RuntimeError, match="padd"):
        (output.loss + 1e-4 * output.logits.logsumexp(-1).square().mean()).backward()
    assert all(weight.grad is None for weight in model.model.parameters())
    assert_same_value(observe(lambda: step(causal())), observe(lambda: step(model)))


@pytest.mark.parametrize("method", ["flat", "groups"])
@pytest.mark.parametrize("read", [last_hidden_state, inner_hidden_state])
def test_one_padded_place_in_a_forced_models_loss_is_refused(read, method):
    hidden = read(fb.unpad(encoder(), method=method, force=True))
    with pytest.raises(RuntimeError, match="padd"):
        (hidden[REAL].sum() + hidden[1, -1, 0]).backward()


def test_a_loss_on_padded_logits_is_refused_also_over_a_frozen_backbone():
    model = fb.unpad(causal())
    model.model.requires_grad_(False)
    output = model(**WITH_LABELS)
    with pytest.raises(RuntimeError, match="padd"):
        (output.loss + output.logits.square().mean()).backward()


def test_gradients_at_padded_places_that_cancel_are_refused_too():
    hidden = last_hidden_state(fb.unpad(encoder(), force=True))
    with pytest.raises(RuntimeError, match="padd"):
        (hidden[1, -1, 0] - hidden[1, -2, 0]).backward()


@pytest.mark.parametrize("overflow", [float("nan"), float("inf")])
def test_an_overflow_at_padded_places_is_no_reader(overflow):
    model = fb.unpad(encoder(), force=True)
    hidden = last_hidden_state(model)
    hidden.backward(torch.full_like(hidden, overflow))
    assert not model.norm.weight.grad.isfinite().any()


def test_an_own_loss_that_masks_the_logits_is_not_refused():
    def gradient(model):
        output = model(**WITH_LABELS)
        return gradient_after(output.loss + (output.logits.logsumexp(-1).square() * REAL).mean(), model)

    assert_gains(*observe_call(causal, gradient))


@pytest.mark.parametrize(("make", "force"), [(classifier, False), (encoder, False), (encoder, True)])
@pytest.mark.filterwarnings("ignore:fastbatch")
def test_the_same_random_state_gives_the_same_outputs_whatever_came_before(make, force):
    model, outputs = fb.unpad(make(attention_dropout=0.3), force=force), []
    for needs_gradients in (False, True, True, False, True):
        torch.manual_seed(1)
        with torch.set_grad_enabled(needs_gradients):
            outputs.append(model.train()(**INPUTS)[0])
        if needs_gradients:
            outputs[-1][:, 0].sum().backward()
        else:
            model.eval()(**padded_batch("causal", 3, labels=False))
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("make", "force"), [(classifier, False), (encoder, False), (encoder, True)])
@pytest.mark.filterwarnings("ignore:fastbatch")
def test_a_checkpoint_around_the_whole_model_repeats_its_pass(make, force, reentrant):
    def gradient(call):
        model = fb.unpad(make(attention_dropout=0.3), force=force)
        torch.manual_seed(1)
        output = call(lambda scale: scale * model(**INPUTS)[0][:, 0], torch.ones(1, requires_grad=True))
        return gradient_after(output.square().sum(), model)

    found = gradient(lambda function, scale: checkpoint(function, scale, use_reentrant=reentrant))
    torch.testing.assert_close(found, gradient(lambda function, scale: function(scale)))
