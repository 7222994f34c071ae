"""Small models of any family, padded batches for them, and how far an unpadded copy is from the stock one."""

import copy
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
import transformers

import fastbatch as fb
from fastbatch.common.overriding import all_overridden
from fastbatch.models.forward.plan import TOO_LITTLE, Kept
from fastbatch.models.unpad import unpadded_backbones

VERSION_5 = int(transformers.__version__.split(".")[0]) >= 5
LENGTHS = (21, 4, 13, 2, 9, 13)
# Uneven enough for "groups" to pay under "auto".
LONG = (150, 9, 70, 12, 3, 31)
FLAT = (
    *("bert", "distilbert", "roberta", "xlm-roberta", "electra", "albert", "modernbert", "esm", "gpt2", "gpt_neox"),
    *("opt", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "smollm3", "granite", "mixtral"),
    *("qwen3_moe", "qwen2_moe"),
)
CAUSAL = FLAT[FLAT.index("gpt2") :]
# They mix tokens outside attention too.
HYBRIDS = "qwen3_5_text", "qwen3_next", "lfm2", "mamba"
OTHERS = ("mpnet", "deberta-v2", "mobilebert", "bloom", "lfm2", "mamba", "t5", "falcon", "llama4_text")
_SIZES = {
    ("vocab_size",): 64,
    ("hidden_size", "embedding_size", "word_embed_proj_dim", "pooler_hidden_size"): 32,
    ("shared_expert_intermediate_size", "intermediate_size_mlp"): 24,
    ("intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"): 24,
    ("moe_intermediate_size", "intra_bottleneck_size", "ffn_hidden_size"): 16,
    ("head_dim", "d_kv", "linear_key_head_dim", "linear_value_head_dim"): 8,
    ("linear_num_key_heads", "linear_num_value_heads"): 2,
    ("num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers", "num_key_value_heads"): 2,
    ("num_attention_heads", "decoder_attention_heads", "num_experts", "num_local_experts"): 4,
    ("num_experts_per_tok",): 2,
    ("max_position_embeddings",): 256,
    ("sliding_window", "local_attention", "attention_chunk_size"): 6,
    ("initializer_range", "init_std"): 0.1,
}
_SPECIAL = {
    "esm": {"pad_token_id": 1, "mask_token_id": 3, "position_embedding_type": "rotary"},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    **{name: {"layer_types": ["linear_attention", "full_attention"]} for name in ("qwen3_5_text", "qwen3_next")},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "mobilebert": {"num_feedforward_networks": 1},
    "modernbert": {"reference_compile": False},
}


def small(family, head="", attention=None, **changes):
    stock = transformers.AutoConfig.for_model(family)
    has = vars(stock).keys() | stock.attribute_map.keys()
    sizes = {name: size for names, size in _SIZES.items() for name in names if name in has}
    no_dropout = {name: 0.0 for name, value in vars(stock).items() if "drop" in name and isinstance(value, float)}
    pad = 1 if getattr(stock, "pad_token_id", None) == 1 else 0
    ids = {"pad_token_id": pad, "bos_token_id": 2, "eos_token_id": 2, "decoder_start_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **sizes | no_dropout | ids | _SPECIAL.get(family, {}) | changes)
    transformers.set_seed(0)
    attention = attention or ("eager" if family == "gemma2" else None)
    return getattr(transformers, f"AutoModel{head}").from_config(config, attn_implementation=attention).train()


def backbone(family, **options):
    if family == "opt" and not VERSION_5:  # Its wrapper would pass the config's default on, as a wish for a cache.
        options = {"use_cache": False} | options
    model = small(family, **options)
    return model.get_encoder() if family == "t5" else model


def batch_of(model, side="right", lengths=LENGTHS, width=None, seed=0):
    width, lengths = width or max(lengths), torch.tensor(lengths)[:, None]
    mask = torch.arange(width) < lengths if side == "right" else torch.arange(width) >= width - lengths
    ids = torch.randint(3, 64, mask.shape, generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids.where(mask, model.config.pad_token_id), "attention_mask": mask.long()}


def with_labels(batch):
    return batch | {"labels": batch["input_ids"].where(batch["attention_mask"].bool(), -100)}


def own_loss(model, batch):
    return model(**batch).loss


def loss_on_real_tokens(model, batch):
    hidden = model(**batch)[0][batch["attention_mask"].bool()]
    wanted = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(1))
    return (hidden - wanted.to(hidden.device)).square().mean()


def gradient_of(model):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in trained])


def relative(found, expected):
    return float((found - expected).detach().norm() / expected.detach().norm())


@contextmanager
def expecting(model, unpadded=True):
    """Asserts that a pass in the block is unpadded, or that none is. None allows both.

    Without this, a model that silently kept its padding would pass every comparison with the stock one.
    """

    def counted():
        return sum((backbone.counts for backbone in unpadded_backbones(model)), Counter())

    before = counted()
    yield
    counts = counted() - before
    is_unpadded = counts["padded"] > sum(tokens for key, tokens in counts.items() if isinstance(key, Kept))
    # On a GPU, a test's batch may be too small to pay.
    is_too_small = not next(model.parameters()).is_cpu and TOO_LITTLE in counts
    assert unpadded in (is_unpadded, None) or is_too_small, counts


def error_of(stock, ours, batch, loss=own_loss, unpadded=True):
    """The largest relative error of the loss and the gradient, in a first step, which has the check, and a second."""

    def step(model):
        model.zero_grad()
        value = loss(model, batch)
        value.backward()
        return value, gradient_of(model)

    expected, errors = step(stock), []
    for _ in range(2):
        with expecting(ours, unpadded):
            errors += map(relative, step(ours), expected)
    return float(torch.tensor(errors).max())


def gradient(model, batch, dtype=None, steps=1):
    """That of the last step."""
    for _ in range(steps):
        model.zero_grad()
        with torch.autocast(batch["input_ids"].device.type, dtype, enabled=dtype is not None):
            loss = loss_on_real_tokens(model, batch)
        loss.backward()
    return gradient_of(model).float()


def rounds_no_worse_than_stock(stock, ours, batch, dtype=torch.bfloat16, most=0.1):
    exact = gradient(stock, batch)
    with expecting(ours):
        found = gradient(ours, batch, dtype)
    return relative(found, exact) < 1.5 * relative(gradient(stock, batch, dtype), exact) < most


def pair(model, **options):
    """The model, and an unpadded copy. A bare backbone is forced, since the test that reads it is unknown code."""
    is_bare = isinstance(model, transformers.PreTrainedModel) and type(model).__name__.endswith(("Model", "Stack"))
    if "force" in options or not is_bare or type(model).__name__.endswith("HeadModel"):
        return model, fb.unpad(copy.deepcopy(model), **options)
    ours = fb.unpad(copy.deepcopy(model), force=True, **options)
    assert not any(patch.structure().unknown() for patch in unpadded_backbones(ours))
    return model, ours


@contextmanager
def calls_of(layer):
    """Gives a list that gets the module and first input's shape of each call of the layer, or of a check's copy of it.

    A hook would be unknown code, and so change what it counts.
    """
    calls, call, mark = [], torch.nn.Module._call_impl, object()

    def noting(module, /, *args, **kwargs):
        if vars(module).get("counted_by") is mark:
            calls.append((module, tuple(args[0].shape[:-1])))
        return call(module, *args, **kwargs)

    with mock.patch.object(torch.nn.Module, "_call_impl", noting), all_overridden([layer], counted_by=mark):
        yield calls


def passes_of(model, run, layer=None, of_checks=False):
    """The (rows, width) of each pass through a layer: by default, the first linear one. A check runs a copy of it."""
    layer = layer or next(m for m in model.modules() if type(m).__name__.endswith(("Linear", "Conv1D")))
    with calls_of(layer) as calls:
        run()
    return [shape for module, shape in calls if (module is layer) != of_checks]


def tokens_of(model, batch, layer=None):
    """How many tokens a call computes. A model that no copy can stand for is checked itself, in the first call."""
    model(**batch)
    return sum(torch.Size(shape).numel() for shape in passes_of(model, lambda: model(**batch), layer))
