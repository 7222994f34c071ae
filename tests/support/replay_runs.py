"""Runs with and without replay, and what must hold of them. The CPU's tests and the GPU's share all of it."""

import os
import tempfile
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from families import VERSION_5, batch_of, gradient_of, relative, small, with_labels
from recorded_graphs import Counts, graphs_on
from transformers.models.llama import modeling_llama

import fastbatch as fb
from fastbatch.models.running import flat, replay, runner

BERT_DROPOUT = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2}
ENCODERS = "bert", "roberta", "distilbert", "modernbert"
FAMILIES = *ENCODERS, "gpt2", "opt", "llama", "qwen3", "gemma3_text", "phi3"
# Each size of line comes again after the other, and after itself.
TOKENS = 100, 270, 270, 100, 100, 270


def model_of(family, device, checkpointing=None, lora=None, head=None, **changes):
    """A small model with a stock head. `lora` is the adapters' dropout."""
    if family in ENCODERS and not VERSION_5:
        pytest.skip("encoders run flat only under transformers 5")
    head = head if head is not None else "ForMaskedLM" if family in ENCODERS else "ForCausalLM"
    model = small(family, head, **changes).to(device)
    model.config.use_cache = False
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    return model if lora is None else with_lora(model, lora)


def lora_config(dropout=0.0, target_modules="all-linear"):
    return peft.LoraConfig(target_modules=target_modules, lora_dropout=dropout, init_lora_weights=False)


def with_lora(model, dropout, **options):
    return peft.get_peft_model(model, lora_config(dropout, **options)).train()


def quantized(device):
    pytest.importorskip("bitsandbytes")
    bits = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = transformers.BitsAndBytesConfig(**bits, bnb_4bit_compute_dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        model_of("llama", "cpu", hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(folder)
        load = transformers.AutoModelForCausalLM.from_pretrained
        model = load(folder, quantization_config=config, device_map={"": 0 if device == "cuda" else "cpu"})
    model = peft.prepare_model_for_kbit_training(model, gradient_checkpointing_kwargs={"use_reentrant": False})
    return with_lora(model, 0.1)


def made_up_batch(model, number, tokens=None, shared=0, side="right"):
    """A few rows that cut the tokens at random, each after the same `shared` ones."""
    draw, tokens = np.random.default_rng(number), tokens or TOKENS[number % len(TOKENS)]
    rows = draw.integers(4, 7)
    lengths = shared + 2 + draw.multinomial(tokens - 2 * rows, draw.dirichlet([3.0] * rows))
    batch = batch_of(model, side, lengths.tolist(), seed=number)
    batch["input_ids"][:, :shared] = batch["input_ids"][:1, :shared]
    return {name: value.to(model.device) for name, value in with_labels(batch).items()}


def stock_loss(model, batch):
    """The loss, and the outputs to compare."""
    output = model(**batch)
    return output.loss, output.logits.detach()[batch["attention_mask"].bool()]


def own_loss(model, batch):
    """A loss over the real tokens of the first output, for a model that is unpadded by force."""
    real = model(**{name: x for name, x in batch.items() if name != "labels"})[0][batch["attention_mask"].bool()]
    wanted = torch.randn(real.shape, generator=torch.Generator().manual_seed(1)).to(real.device)
    return (real - wanted).square().mean(), real.detach()


@contextmanager
def warnings_of_ours():
    """Gives a list that holds them once the block has ended."""
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield said
    said += [str(warning.message) for warning in caught if str(warning.message).startswith("fastbatch")]


@contextmanager
def running(how, device):
    """Gives the counts. `how` is "replayed", "eager" on the line that a replay would have, or "stock"."""
    with graphs_on(device) as counts, ExitStack() as stack:
        if device == "cpu":  # Its prices say that the host never sets the pace.
            stack.enter_context(mock.patch.object(flat, "REPLAYED_OVER_HOST", 1e9))
        if how == "eager":
            stack.enter_context(mock.patch.object(replay.Replayer, "outputs", runner.Runner.outputs))
        yield counts


@contextmanager
def one_rank(device):
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"):
        backend = "nccl" if device == "cuda" else "gloo"
        torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            torch.distributed.destroy_process_group()


class Run(NamedTuple):
    # For each step: its outputs and its gradient; and the fewest replays in one of its forward and backward passes.
    results: list
    replays: list
    warnings: list
    counts: Counts


def steps_of(
    make, device, how, *, steps=4, forwards=1, accumulation=1, dtype=torch.bfloat16, gradients=True, ddp=False,
    loss=stock_loss, batch=made_up_batch, during=lambda model, step: nullcontext(), fault=None, shares=False, **options,
):  # fmt: skip
    """Weights move between steps, so a graph that kept old ones would show. `during` gives each step's context."""
    results, replays, noise = [], [], torch.Generator().manual_seed(1)
    with running(how, device) as counts, warnings_of_ours() as said, one_rank(device) if ddp else nullcontext():
        model, counts.instead_of_replay = make(device), fault
        model = model if how == "stock" else fb.unpad(model, **{"cuda_graphs": True} | options)
        called = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True) if ddp else model
        batches = (batch(model, number) for number in range(steps * accumulation * forwards))
        torch.manual_seed(0)  # Only once, so a step that left the generator elsewhere would show in the next.
        for step in range(steps):
            model.zero_grad()
            outputs, in_forward, in_backward = [], [], []
            with torch.set_grad_enabled(gradients), during(model, step):
                for _ in range(accumulation):
                    start = counts.replays
                    with torch.autocast(device, dtype, enabled=dtype is not None):
                        losses, found = zip(*(loss(called, next(batches)) for _ in range(forwards)), strict=True)
                    in_forward.append(((middle := counts.replays) - start) // forwards)
                    if losses[0].requires_grad:
                        sum(losses).backward()
                        in_backward.append((counts.replays - middle) // forwards)
                    outputs += found
                results.append([torch.cat(outputs).float(), *([gradient_of(model).float()] if in_backward else [])])
            replays.append(min(in_forward + in_backward))
            for weight in (
                weight for weight in model.parameters() if weight.is_floating_point() and not weight.is_meta
            ):
                weight.data += 0.01 * torch.randn(weight.shape, generator=noise).to(device)
        assert not shares or how == "stock" or fb.savings(model).shared, "no prefix was shared"
    return Run(results, replays, said, counts)


def errors(found, expected):
    """The largest relative error in each step, which is NaN if any is."""
    steps = zip(found.results, expected.results, strict=True)
    return [float(np.max([relative(*pair) for pair in zip(*step, strict=True)])) for step in steps]


def assert_agree(found, expected, tolerance):
    each = errors(found, expected)
    assert all(error < tolerance for error in each), f"errors by step {each}, replays {found.replays}, {found.warnings}"


def tolerance_of(device, dtype=torch.bfloat16, forwards=1, **_):
    """Eager passes under one autocast add their gradients up in half precision, and a GPU adds in any order."""
    return 1e-5 if dtype is None or (device == "cpu" and forwards == 1) else 1e-2


def assert_replayed(run):
    assert not run.warnings, run.warnings
    assert all(run.replays), f"replays by step {run.replays}"


def assert_one_line(run, naming=""):
    assert len(run.warnings) == 1 and run.warnings[0].startswith("fastbatch:"), run.warnings
    assert "eagerly" in run.warnings[0] and naming in run.warnings[0], run.warnings


def check_replayed(device, make, **options):
    """Every pass is replayed, and gives what the eager one does."""
    found, expected = (steps_of(make, device, how, **options) for how in ("replayed", "eager"))
    assert_replayed(found)
    assert not expected.counts.replays
    assert_agree(found, expected, tolerance_of(device, **options))
    return found


def check_against_stock(device, make, dtype=torch.bfloat16, **options):
    """Every pass is replayed, and is as near to the exact result as the stock model's rounding allows."""
    found = steps_of(make, device, "replayed", dtype=dtype, **options)
    exact = steps_of(make, device, "stock", dtype=None, **options)
    assert_replayed(found)
    rounding = max(errors(steps_of(make, device, "stock", dtype=dtype, **options), exact)) if dtype else 1e-5
    assert rounding < 0.1, rounding
    assert_agree(found, exact, 2 * rounding)


def check_eager(device, make, naming="", **options):
    """Nothing is replayed, one line says so, and the result is that without `cuda_graphs`."""
    options = {"steps": 3, "dtype": None} | options
    found, expected = (steps_of(make, device, "replayed", cuda_graphs=on, **options) for on in (True, False))
    assert_one_line(found, naming)
    assert not found.counts.replays and not expected.warnings, (found.counts, expected.warnings)
    assert_agree(found, expected, tolerance_of(device, options["dtype"], forwards=2))


llama, bert = partial(model_of, "llama"), partial(model_of, "bert")
bert_with_dropout = partial(bert, **BERT_DROPOUT)
checkpointed_bert = partial(bert_with_dropout, checkpointing="plain")
PREFIXES = {"batch": partial(made_up_batch, shared=40), "method": "flat", "shares": True}
WIDE_WINDOW = {"sliding_window": 300, "max_position_embeddings": 512}
UNGRADED = {"gradients": False, "force": True}


def short_then_long(model, number):
    batch = with_labels(batch_of(model, lengths=(400 if number % 3 == 1 else 60, 9, 30), seed=number))
    return {name: value.to(model.device) for name, value in batch.items()}


def with_input_gradients(device):
    (model := llama(device, "plain", lora=0.2)).enable_input_require_grads()
    return model


def with_mixed_dtypes(device):
    """Adapters and norms are in float32, the embedding in bfloat16, and all of them train."""
    model = with_lora(llama(device).bfloat16(), 0.0)
    model.get_input_embeddings().requires_grad_()
    return model


# name: (what makes the model on a device, options of `steps_of`)
SET_UPS = {
    "float16": (bert, {"dtype": torch.float16}),
    "float32": (bert, {"dtype": None}),
    "weights in bfloat16": (lambda device: llama(device).bfloat16(), {}),
    "weights of two dtypes": (with_mixed_dtypes, {}),
    "dropout": (bert_with_dropout, {}),
    "accumulation": (bert_with_dropout, {"accumulation": 3, "steps": 3}),
    "three forward passes": (bert_with_dropout, {"forwards": 3, "steps": 3}),
    "shared prefixes": (partial(model_of, "mistral"), PREFIXES),
    "a window that only longer rows reach": (partial(model_of, "mistral", **WIDE_WINDOW), {"batch": short_then_long}),
    "padding on the left": (llama, {"batch": partial(made_up_batch, side="left"), "loss": own_loss, "force": True}),
    "LoRA with dropout": (partial(llama, lora=0.2), {}),
    "QLoRA": (quantized, {}),
    "checkpointing": (partial(llama, checkpointing="plain", lora=0.0), {}),
    "checkpointing with dropout": (partial(llama, checkpointing="plain", lora=0.2), {"accumulation": 2, "steps": 3}),
    "two checkpointed passes with dropout": (checkpointed_bert, {"forwards": 2, "steps": 3}),
    "the hook that makes inputs need gradients": (with_input_gradients, {}),
    "DDP": (bert, {"ddp": True, "accumulation": 2, "steps": 3}),
    "a bare backbone with a pooler": (partial(bert_with_dropout, head=""), {"loss": own_loss, "force": True}),
    "evaluation": (lambda device: bert_with_dropout(device).eval(), UNGRADED),
    "evaluation in float32": (lambda device: llama(device).eval(), UNGRADED | {"dtype": None}),
    "dropout without gradients": (bert_with_dropout, UNGRADED),
    "inference mode": (llama, UNGRADED | {"during": lambda model, step: torch.inference_mode()}),
    "a frozen reference": (lambda device: llama(device).requires_grad_(False).eval(), {"force": True}),
    **{family: (partial(model_of, family), {}) for family in FAMILIES},
}
AGAINST_STOCK = {
    "bfloat16": (llama, {}),
    "float32": (llama, {"dtype": None}),
    "shared prefixes": (llama, PREFIXES),
    "shared prefixes in float32": (llama, PREFIXES | {"dtype": None}),
    "three forward passes in float32": (llama, {"dtype": None, "forwards": 3, "steps": 3}),
}


def with_a_hook_that_waits(device):
    model = llama(device)
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: output * float(output.max() > -1e9))
    return model


def with_loha(device):
    config = peft.LoHaConfig(target_modules="all-linear", module_dropout=0.3, init_weights=False)
    return peft.get_peft_model(llama(device), config).train()


@contextmanager
def hidden_wait(*_):
    """Makes a stock layer wait for the device, in a way that only a rehearsal can find."""
    rotate = modeling_llama.rotate_half
    with mock.patch.object(modeling_llama, "rotate_half", lambda x: rotate(x) * float(x.numel() > x.isinf().sum())):
        yield


EAGER = {
    "reentrant checkpointing": (partial(llama, checkpointing="reentrant"), {"naming": "reentrant"}),
    "LayerDrop": (partial(model_of, "opt", layerdrop=0.5), {}),
    "LoHa's dropout of modules": (with_loha, {"naming": "module_dropout"}),
    "a hook that waits": (with_a_hook_that_waits, {"force": True, "naming": "hook"}),
    "a wait that no rule knows": (llama, {"during": hidden_wait, "naming": "wait"}),
}


def check_after_a_wait(device):
    """The process still draws, and replays another model."""
    check_eager(device, llama, during=hidden_wait)
    assert torch.rand(2, device=device).unique().numel() == 2
    check_replayed(device, bert_with_dropout, steps=3)


def check_mixture(device):
    """Whether experts wait for the device depends on how transformers runs them."""
    make = partial(model_of, "mixtral")
    found, expected = (steps_of(make, device, how, steps=3) for how in ("replayed", "eager"))
    (assert_one_line if found.warnings else assert_replayed)(found)
    assert_agree(found, expected, 0.05)


def check_weights_in_use(device):
    """The weights have hooks, and their nodes are alive in a graph that was made on the default stream."""
    calls, graphs = [], []

    def make(device):
        weights = list((model := llama(device)).parameters())
        graphs.append(sum(weight.sum() for weight in weights))
        weights[1].register_hook(lambda gradient: calls.append("before") or 2 * gradient)
        weights[2].register_post_accumulate_grad_hook(lambda weight: calls.append("after"))
        return model

    check_replayed(device, make, steps=3)
    assert calls.count("before") == calls.count("after") == 2 * 3, calls


def check_caught(device, make, fault, dtype=torch.bfloat16, **options):
    """A fault in the replay gives one warning and the eager results, and nothing is replayed after the first step."""
    options = {"steps": 3, "dtype": dtype} | options
    found = steps_of(make, device, "replayed", fault=fault, **options)
    assert len(found.warnings) == 1 and "eagerly" in found.warnings[0], found.warnings
    assert found.counts.replays and not any(found.replays[1:]), found.replays
    expected = steps_of(make, device, "eager", **options)
    compared = 1 if dtype else None  # Later lines have no filler, and so other dropout.
    found, expected = (run._replace(results=run.results[:compared]) for run in (found, expected))
    assert_agree(found, expected, tolerance_of(device, **options))


def check_other_draws_in_the_backward_pass(device):
    """As if the generator were not set back, or the backward graph did not read it."""

    def late(replay_graph, number):
        if number % 2:
            torch.rand(1000, device=device)
        replay_graph()

    check_caught(device, checkpointed_bert, late)
