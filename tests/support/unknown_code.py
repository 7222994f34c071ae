"""Code of a user's own, to put inside a tiny Llama. Each function changes the model in place."""

from types import MethodType

import torch
import transformers
from torch import nn
from transformers.masking_utils import AttentionMaskInterface, eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward


def first_layer(model):
    return model.model.layers[0]


def add_mixup(model):
    def mix_rows(module, args, output):
        return 0.7 * output + 0.3 * output.roll(1, 0) if module.training else output

    first_layer(model).mlp.register_forward_hook(mix_rows)


def add_steering(model):
    """Its strength is 0 until the second pass with gradients."""
    passes = []

    def steer(module, args):
        hidden = args[0].clone()
        hidden[:, -1] += len(passes)
        hidden[:, 0] += len(passes)
        if torch.is_grad_enabled():
            passes.append(None)
        return (hidden,)

    first_layer(model).mlp.register_forward_pre_hook(steer)


def add_backward_hook(model):
    def normalize_rows(module, input_gradients, output_gradients):
        return (input_gradients[0] / input_gradients[0].norm(dim=(1, 2), keepdim=True).clamp(min=1e-3),)

    first_layer(model).mlp.register_full_backward_hook(normalize_rows)


def add_backward_pre_hook(model):
    def stop_first_token(module, output_gradients):
        return (output_gradients[0].index_fill(1, torch.tensor([0]), 0),)

    first_layer(model).mlp.register_full_backward_pre_hook(stop_first_token)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden):
        return self.inner(hidden)


class ShiftsFirstToken(Wrapper):
    def __init__(self, inner):
        super().__init__(inner)
        self.shift = nn.Parameter(torch.zeros(16))

    def forward(self, hidden):
        output = self.inner(hidden)
        return torch.cat([output[:, :1] + self.shift, output[:, 1:]], 1)


class StoresFirstToken(Wrapper):
    def forward(self, hidden):
        self.first = hidden[:, 0]
        return self.inner(hidden)


class SubtractsMean(Wrapper):
    """It reads the padding even today, so no check passes."""

    def forward(self, hidden):
        return self.inner(hidden - hidden.mean(1, keepdim=True))


def wrapping(kind):
    def wrap(model):
        first_layer(model).mlp = kind(first_layer(model).mlp)

    return wrap


class RowScaledLinear(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden / hidden.std(dim=(1, 2), keepdim=True) if self.training else hidden)


def add_subclass_of_linear(model):
    first_layer(model).mlp.up_proj.__class__ = RowScaledLinear


def assign_forward(model):
    def centered_in_training(self, hidden):
        return type(self).forward(self, hidden - hidden.mean(1, keepdim=True) * self.training)

    first_layer(model).mlp.forward = MethodType(centered_in_training, first_layer(model).mlp)


def gated_attention(module, *args, **kwargs):
    output, weights = eager_attention_forward(module, *args, **kwargs)
    return output * module.gates[:, None], weights


def windowed_attention(module, query, key, value, attention_mask, **kwargs):
    columns = torch.arange(key.shape[2])
    is_far = columns[:, None] - columns >= 64
    mask = attention_mask[..., : len(columns)].masked_fill(is_far, torch.finfo(query.dtype).min)
    return eager_attention_forward(module, query, key, value, mask, **kwargs)


def use_attention(model, function):
    transformers.AttentionInterface.register(function.__name__, function)
    AttentionMaskInterface.register(function.__name__, eager_mask)
    model.config._attn_implementation = function.__name__


def add_head_gates(model):
    for layer in model.model.layers:
        layer.self_attn.gates = nn.Parameter(torch.ones(2))
    use_attention(model, gated_attention)


def add_row_mean_loss(model):
    def mean_of_row_means(logits, labels, vocab_size, **_):
        losses = nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")
        return (losses.sum(1) / (labels[:, 1:] >= 0).sum(1)).mean()

    model.loss_function = mean_of_row_means


def add_hook_on_logits(model):
    def center_logits(module, args, output):
        return output - output.mean(1, keepdim=True)

    model.lm_head.register_forward_hook(center_logits)


def add_harmless_hook(model):
    def halve(module, args, output):
        return output / 2

    return first_layer(model).mlp.register_forward_hook(halve)


def add_harmless_loss(model):
    def doubled_loss(*args, **kwargs):
        return 2 * stock(*args, **kwargs)

    stock, model.loss_function = model.loss_function, doubled_loss


def plain_attention(*args, **kwargs):
    return eager_attention_forward(*args, **kwargs)


# name: (the change, what the warning must name).
NEEDS_PADDING = {
    "a hook that acts only in training": (add_mixup, "mix_rows"),
    "a hook whose strength starts at 0": (add_steering, "steer"),
    "a backward hook": (add_backward_hook, "normalize_rows"),
    "a backward pre-hook": (add_backward_pre_hook, "stop_first_token"),
    "a layer that adds zeros to the first token": (wrapping(ShiftsFirstToken), "ShiftsFirstToken"),
    "a subclass of Linear": (add_subclass_of_linear, "RowScaledLinear"),
    "a forward that is assigned": (assign_forward, "forward.*LlamaMLP|centered_in_training"),
    "head gates that start at 1": (add_head_gates, "gated_attention"),
    "a window of 64": (lambda model: use_attention(model, windowed_attention), "windowed_attention"),
    "a loss_function of each row's mean": (add_row_mean_loss, "loss_function|mean_of_row_means"),
    "a hook on the logits": (add_hook_on_logits, "center_logits"),
}
HARMLESS = {
    "a layer": (wrapping(Wrapper), "Wrapper"),
    "a hook": (add_harmless_hook, "halve"),
    "an attention": (lambda model: use_attention(model, plain_attention), "plain_attention"),
    "a loss_function": (add_harmless_loss, "loss_function|doubled_loss"),
}


def changed(model, change):
    change(model)
    return model
