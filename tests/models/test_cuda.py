"""What only a GPU can show: the real kernels, waits for the device, pinned memory and mixed precision."""

import copy
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from families import (
    CAUSAL,
    FLAT,
    HYBRIDS,
    LONG,
    OTHERS,
    VERSION_5,
    backbone,
    batch_of,
    calls_of,
    error_of,
    gradient,
    gradient_of,
    loss_on_real_tokens,
    pair,
    relative,
    rounds_no_worse_than_stock,
    small,
    tokens_of,
    with_labels,
)
from host_work import attention_shapes
from kernel_checks import check_kernel
from torch.utils.data import dataloader
from trainer_runs import task_rows, trainer_of, weights_of

import fastbatch as fb
from fastbatch.common.nested import tensors_in
from fastbatch.models.layout.ladder import line_size
from fastbatch.models.unpad import unpadded_backbones

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
    pytest.mark.filterwarnings("error:fastbatch"),
]
needs_version_5 = pytest.mark.skipif(not VERSION_5, reason="encoders run flat only under transformers 5")
MANY = (150, *(9, 40, 12, 3, 31) * 8)


def cuda_batch(model, side="right", lengths=LONG, seed=0):
    return {name: value.cuda() for name, value in batch_of(model, side, lengths, seed=seed).items()}


def answers_to_prompts(model, prompts):
    """Four answers to each prompt. As GRPO has them, prompts are padded on the left, and answers on the right."""
    left = cuda_batch(model, "left", prompts)
    right = cuda_batch(model, "right", (9, 1, 30, 5) * len(prompts), seed=1)
    return {name: torch.cat([left[name].repeat_interleave(4, 0), right[name]], 1) for name in left}


def by_its_method(model, family):
    """On a GPU, "auto" leaves models as small as these alone unless a kernel serves them."""
    return pair(model, method="flat" if VERSION_5 and family in FLAT else "groups")


def operators_in(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        run()
    return profile.events()


def kernel_calls(run, kernel="flash"):
    """The (tokens, heads, size) of the keys in each call of a kernel on a line, forward and backward."""
    keys = {f"aten::_{kernel}_attention_forward": 1, f"aten::_{kernel}_attention_backward": 2}
    shapes = [event.input_shapes[keys[event.name]] for event in operators_in(run) if event.name in keys]
    return [tuple(shape[-3:]) for shape in shapes if len(shape) == 3 or shape[0] == 1]


def waits_in(run):
    """The file of each call that waits for the device."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [Path(warning.filename) for warning in caught if "called a synchronizing" in str(warning.message)]


@pytest.mark.parametrize("family", FLAT + OTHERS)
def test_the_gradient_is_the_stock_one_with_less_work(family):
    stock, ours = by_its_method(backbone(family).cuda(), family)
    for side in ("left", "right"):
        batch = cuda_batch(stock, side, MANY)
        assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5
    computed, real = tokens_of(ours, batch), sum(MANY)
    assert computed == real if VERSION_5 and family in FLAT else real <= computed < 0.6 * batch["input_ids"].numel()


@pytest.mark.parametrize("family", [*CAUSAL, *(HYBRIDS if VERSION_5 else ())])
def test_shared_prefixes_have_the_stock_gradient(family):
    stock, ours = pair(small(family).cuda(), method="flat")
    (patch,) = unpadded_backbones(ours)
    # On so few tokens, one that rounds to another expert decides the error in bfloat16.
    has_experts = hasattr(stock.config, "num_experts_per_tok")
    for prompts in ((100, 100), (9, 17)):
        batch = answers_to_prompts(stock, prompts)
        assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5
        # After the short prompts, the stock Qwen3.5 is itself 8.6% off on an H100.
        most = 0.14 if family == "qwen3_5_text" else 0.1
        assert has_experts or rounds_no_worse_than_stock(stock, ours, batch, most=most)
        patch.counts.clear()
        ours(**batch)
        assert fb.savings(ours).shared or family == "mamba"


def test_a_model_that_is_yet_to_be_moved_is_checked_at_its_first_call():
    stock, ours = pair(small("convbert"))
    batch = cuda_batch(stock)
    with pytest.warns(UserWarning, match="keeps its padding, because .* depend on the padding"):
        assert torch.equal(ours.cuda()(**batch)[0], stock.cuda()(**batch)[0])


@pytest.mark.parametrize("precision", ["autocast", "weights"])
@pytest.mark.parametrize("family", FLAT + OTHERS)
def test_bfloat16_rounds_no_worse_than_in_the_stock_model(family, precision):
    exact, autocast = backbone(family).cuda(), torch.bfloat16 if precision == "autocast" else None
    stock, ours = by_its_method(exact if autocast else copy.deepcopy(exact).bfloat16(), family)
    for side in ("left", "right"):
        batch = cuda_batch(exact, side, MANY)
        expected = gradient(exact, batch)
        our_error, stock_error = (relative(gradient(model, batch, autocast), expected) for model in (ours, stock))
        assert our_error < 1.5 * stock_error < 0.1
    with torch.autocast("cuda", autocast, enabled=bool(autocast)):
        assert tokens_of(ours, batch) < 0.6 * batch["input_ids"].numel()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("family", "key_heads"),
    # Causal with grouped keys, the same with a window, both ways, and a window on both sides.
    [("llama", 2), ("mistral", 2), *(pytest.param(name, 4, marks=needs_version_5) for name in ("bert", "modernbert"))],
)
def test_the_variable_length_kernel_gets_the_real_tokens_and_is_right(family, key_heads, dtype):
    stock, ours = pair(small(family).cuda())
    batch = cuda_batch(stock)
    assert rounds_no_worse_than_stock(stock, ours, batch, dtype)
    assert kernel_calls(partial(gradient, ours, batch, dtype)) == [(sum(LONG), key_heads, 8)] * 4


@pytest.mark.parametrize("has_more_keys", [False, True])
@pytest.mark.parametrize("has_dropout", [False, True])
@pytest.mark.parametrize("sides", [(-1, -1), (-1, 0), (3, 0), (3, 3)], ids=str)
@pytest.mark.parametrize("heads", [(12, 12, 64, 64), (8, 2, 128, 128), (4, 4, 12, 12), (4, 4, 192, 128)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_real_kernels_give_plain_attention(dtype, heads, sides, has_dropout, has_more_keys):
    check_kernel("cuda", dtype, heads, sides, has_dropout, has_more_keys)


@needs_version_5
@pytest.mark.parametrize(("family", "key_heads"), [("bert", 4), ("mistral", 2)])
def test_dropout_goes_to_the_kernel_and_a_seed_repeats_it(family, key_heads):
    name = "attention_probs_dropout_prob" if family == "bert" else "attention_dropout"
    ours = fb.unpad(small(family, **{name: 0.3}).cuda(), force=True)
    batch = cuda_batch(ours)

    def with_seed(seed):
        torch.manual_seed(seed)
        return gradient(ours, batch, torch.bfloat16)

    assert relative(with_seed(0), with_seed(0)) < 0.01 < relative(with_seed(0), with_seed(1))
    assert kernel_calls(partial(gradient, ours, batch, torch.bfloat16)) == [(sum(LONG), key_heads, 8)] * 4


@needs_version_5
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_in_float32_the_efficient_kernel_gets_the_real_tokens_and_is_right(family):
    stock, ours = pair(small(family).cuda())
    batch = cuda_batch(stock)
    assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5
    assert kernel_calls(partial(gradient, ours, batch), "efficient") == [(sum(LONG), 4, 8)] * 4


@pytest.mark.parametrize(("family", "changes"), [("llama", {"attention_dropout": 1e-9}), ("mistral", {})], ids=str)
def test_without_a_kernel_attention_has_the_stock_shape(family, changes):
    stock, ours = pair(small(family, **changes).cuda(), method="flat")
    batch = cuda_batch(stock)
    assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5
    shapes = attention_shapes(lambda: ours(**batch))
    assert {(rows, width) for (rows, _, width, _), _ in shapes} == {(len(LONG), max(LONG))}


def test_groups_make_no_plans_for_cudnn():
    ours = fb.unpad(small("bert", hidden_size=256).cuda(), method="groups", force=True)
    step = partial(gradient, ours, cuda_batch(ours, lengths=MANY), torch.bfloat16)
    step()
    names = [event.name for event in operators_in(step)]
    assert "aten::scaled_dot_product_attention" in names and not any("cudnn_attention" in name for name in names)
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_auto_leaves_a_batch_alone_where_the_host_decides():
    stock, ours = pair(small("deberta-v2").cuda())
    batch = cuda_batch(stock, lengths=MANY)
    assert error_of(stock, ours, batch, loss_on_real_tokens, unpadded=False) < 1e-5
    assert tokens_of(ours, batch) == batch["input_ids"].numel()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["mistral", "bert", "t5"])
def test_gradient_checkpointing_with_two_passes_before_one_backward(family, reentrant):
    stock, ours = by_its_method(backbone(family).cuda(), family)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batches = cuda_batch(stock, lengths=MANY), cuda_batch(stock, "left", (90, *MANY[3:]), seed=1)

    def of_both(model, dtype=None):
        model.zero_grad()
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = sum(loss_on_real_tokens(model, batch) for batch in batches)
        loss.backward()
        return gradient_of(model)

    exact = of_both(stock)
    assert relative(of_both(ours), exact) < 1e-5
    assert relative(of_both(ours, torch.bfloat16), exact) < 1.5 * relative(of_both(stock, torch.bfloat16), exact) < 0.1
    assert tokens_of(ours, batches[0]) < 0.6 * batches[0]["input_ids"].numel()


@needs_version_5
@pytest.mark.parametrize(("family", "dtype"), [("mistral", torch.bfloat16), ("bert", None)], ids=str)
def test_inductor_makes_one_graph_for_a_size_of_the_line_and_it_is_right(family, dtype):
    stock, ours = pair(small(family, num_hidden_layers=1).cuda())
    torch.compiler.reset()
    compiled = torch.compile(ours, dynamic=False)
    for i in range(6):
        batch = cuda_batch(stock, lengths=(120 + 5 * i, 9, 70 - 4 * i, 3), seed=i)
        with torch._dynamo.config.patch(error_on_recompile=i > 2):
            if dtype is None:
                assert error_of(stock, compiled, batch, loss_on_real_tokens) < 1e-5
            else:
                assert rounds_no_worse_than_stock(stock, compiled, batch, dtype)
    tokens = [shape[0] for shape in kernel_calls(partial(gradient, compiled, batch, dtype))]
    assert tokens == ([] if dtype is None else [line_size(int(batch["attention_mask"].sum()))] * 2)


@needs_version_5
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("method", ["flat", "groups"])
@pytest.mark.parametrize(
    ("family", "head"), [("bert", "ForSequenceClassification"), ("bert", "ForMaskedLM"), ("mistral", "ForCausalLM")]
)
def test_a_batch_waits_for_the_device_once(family, head, method, autocast):
    """Under "groups", each pass also has the stock model's own waits."""
    ours = fb.unpad(small(family, head).cuda(), method=method, keep_logits=False)
    batch = with_labels(cuda_batch(ours, lengths=MANY))
    if head == "ForSequenceClassification":
        batch["labels"] = batch["input_ids"][:, 0] % 2

    def step():
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = ours(**batch).loss
        loss.backward()

    step()  # This one has the checks.
    waits = waits_in(step)
    assert [path.is_relative_to(Path(fb.__file__).parent) for path in waits].count(True) == 1
    assert method == "groups" or len(waits) == 1


STRATEGIES = [(task, name) for task in ("classification", "causal") for name in ("unpadded", "uniform", "split")]
STRATEGIES += [("packed", "one line"), ("packed", "packs")]
ONE_EPOCH = {"use_cpu": False, "bf16": True, "num_train_epochs": 1}


def model_for(task):
    head, family = ("ForSequenceClassification", "bert") if task == "classification" else ("ForCausalLM", "llama")
    return small(family, head, num_labels=3)


def attached_trainer(folder, task, strategy, **arguments):
    """It takes 32 rows in one step of four micro-batches."""
    model, packs = model_for(task), task == "packed"
    collator = fb.PackingCollator(model=model, capacity=64 if strategy == "packs" else None) if packs else None
    arguments |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4}
    trainer = trainer_of(folder, model, task_rows(task, 32), collator, **ONE_EPOCH | arguments)
    if task == "classification":  # Or Trainer may take its mean for a share of the step's, and add four of them up.
        trainer.model_accepts_loss_kwargs = False
    fb.attach(trainer, **{} if packs else {"strategy": strategy})
    return trainer


@pytest.mark.parametrize(("task", "strategy"), STRATEGIES)
def test_a_step_of_trainer_in_bfloat16_is_that_of_one_large_batch(tmp_path, task, strategy):
    exact, rows = model_for(task).cuda(), task_rows(task, 32)
    exact(**fb.Collator(pad_token_id=0)(rows).to("cuda")).loss.backward()
    stock = trainer_of(tmp_path, model_for(task), rows, per_device_train_batch_size=32, **ONE_EPOCH)
    stock.train()

    ours = attached_trainer(tmp_path, task, strategy)
    ours.add_callback(step := CountsTokens(ours.model))
    ours.train()
    assert ours.state.global_step == 1
    our_error, stock_error = (
        relative(weights_of(exact) - weights_of(trainer.model), gradient_of(exact)) for trainer in (ours, stock)
    )
    assert our_error < 1.5 * stock_error < 0.1
    lengths = fb.lengths_of(rows)
    is_flat = strategy == "one line" or (strategy == "unpadded" and VERSION_5)
    # A few rows begin with the same token.
    assert 0.95 * lengths.sum() <= step.tokens <= (lengths.sum() if is_flat else lengths.max() * len(rows))


class CountsTokens(transformers.TrainerCallback):
    """Counts the tokens that the first linear layer gets in a step."""

    def __init__(self, model):
        self.layer, self.stack = next(x for x in model.modules() if isinstance(x, torch.nn.Linear)), ExitStack()

    def on_step_begin(self, *_, **__):
        self.calls = self.stack.enter_context(calls_of(self.layer))

    def on_pre_optimizer_step(self, *_, **__):
        self.stack.close()
        self.tokens = sum(torch.Size(shape).numel() for module, shape in self.calls if module is self.layer)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("task", "strategy"), [STRATEGIES[0], *STRATEGIES[4:]])
def test_trainers_batches_leave_their_loader_pinned(tmp_path, monkeypatch, task, strategy, workers):
    """They are looked at there, since accelerate moves them to the device before the trainer sees them."""
    pinned, fetch = [], dataloader._BaseDataLoaderIter.__next__

    def noting(iterator):
        batch = fetch(iterator)
        pinned.extend(tensor.is_pinned() for _, tensor in tensors_in(batch))
        return batch

    trainer = attached_trainer(tmp_path, task, strategy, dataloader_pin_memory=True, dataloader_num_workers=workers)
    monkeypatch.setattr(dataloader._BaseDataLoaderIter, "__next__", noting)
    trainer.train()
    assert pinned and all(pinned)


@pytest.mark.parametrize("compiles", [False, True])
def test_compare_times_the_device_and_leaves_the_weights(tmp_path, compiles):
    model = small("llama", "ForCausalLM", num_hidden_layers=1).cuda()
    arguments = {"use_cpu": False, "bf16": True, "torch_compile": compiles, "per_device_train_batch_size": 8}
    trainer, before = trainer_of(tmp_path, model, task_rows("causal", 64), **arguments), weights_of(model)
    found = fb.compare(trainer, steps=2).to_dict()["strategies"]
    assert found["unpadded"]["stock_gradient"] and found["unpadded"]["padding"] < found["stock"]["padding"]
    assert found["unpadded"]["tokens_per_second"] > 0 and torch.equal(weights_of(model), before)


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16", "autocast"])
@pytest.mark.parametrize(("family", "head"), [("llama", "ForCausalLM"), ("roberta", "ForMaskedLM")])
def test_verify_packing_passes_what_is_isolated_and_no_more(family, head, precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32" if precision == "tf32" else "ieee")
    model = small(family, head, hidden_size=256, initializer_range=0.02)
    model.to("cuda", torch.bfloat16 if precision == "bfloat16" else torch.float32)
    with torch.autocast("cuda", torch.bfloat16, enabled=precision == "autocast"):
        for capacity in (None, 256):
            fb.verify_packing(model, fb.PackingCollator(model=model, capacity=capacity))
        with pytest.raises(ValueError, match="Packing leaks"):
            fb.verify_packing(model, transformers.DataCollatorWithFlattening())
