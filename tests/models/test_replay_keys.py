"""A graph freezes all that Python decided, so after any such change no old graph may be replayed.

Each run has batches of one size, and changes one thing for two steps in its middle. Only a kind's first replay is
checked by the product, so a key that lacked the thing would give a wrong result in silence.
"""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import peft
import pytest
import replay_runs as runs
import torch
from families import batch_of, with_labels
from replay_runs import bert, bert_with_dropout, llama, made_up_batch, own_loss
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastbatch as fb

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_accelerator")]
CHANGED = 1, 2


def check(make, change=lambda model: nullcontext(), batch=None, **options):
    defaults = {"steps": 4, "dtype": None, "loss": own_loss, "force": True}
    defaults["batch"] = batch or partial(made_up_batch, tokens=100)
    defaults["during"] = lambda model, step: change(model) if step in CHANGED else nullcontext()
    return runs.check_replayed("cpu", make, **defaults | options)


@contextmanager
def between(begin, end):
    begin()
    try:
        yield
    finally:
        end()


def part(model, ending):
    return next(module for name, module in model.named_modules() if name.endswith(ending))


def test_without_a_change_one_pair_of_graphs_serves_all_steps():
    assert check(llama).counts.captures == 2


def test_graphs_are_used_again_when_the_model_is_as_it_was():
    found = check(bert_with_dropout, lambda model: between(model.eval, model.train), dtype=torch.bfloat16)
    assert found.counts.captures == 4


# With few rows the bound on a row's length is the line's size, so two of these have many.
LENGTHS = {
    "the line's size": ((5, 9) * 16, (5, 19) * 16),
    "the number of rows": ((40, 30, 20), (2, 3, 4, 1) * 9),
    "the longest row": ((10, 20) * 16, (*[5] * 31, 325)),
}


@pytest.mark.parametrize("name", LENGTHS)
def test_shapes(name):
    def batch(model, step):
        return with_labels(batch_of(model, lengths=LENGTHS[name][step in CHANGED], seed=step))

    check(partial(llama, max_position_embeddings=512), batch=batch, share_prefixes=False)


@pytest.mark.parametrize("shared", [(0, 20), (20, 90)], ids=["whether prefixes are shared", "the number of keys"])
def test_shared_prefixes(shared):
    def batch(model, step):
        prefix = shared[step in CHANGED]
        return made_up_batch(model, step, 120 - prefix, prefix)

    check(llama, batch=batch, method="flat")


def test_the_first_replay_with_shared_prefixes_is_checked_too():
    def batch(model, step):
        return made_up_batch(model, step, 100, 20 * step)

    options = {"steps": 2, "dtype": None, "batch": batch, "method": "flat"}
    found = runs.steps_of(llama, "cpu", "replayed", fault=lambda replay, number: number > 1 or replay(), **options)
    runs.assert_one_line(found, "differed")
    runs.assert_agree(found, runs.steps_of(llama, "cpu", "stock", **options), 1e-5)


@pytest.mark.parametrize("name", ["token_type_ids", "position_ids"])
def test_which_inputs_are_given(name):
    def batch(model, step):
        plain = made_up_batch(model, step, 100)
        more = plain["input_ids"] % 2 if name == "token_type_ids" else 2 * plain["attention_mask"].cumsum(1)
        return plain | {name: more} if step in CHANGED else plain

    check(bert, batch=batch)


@pytest.mark.parametrize("by", ["argument", "config"])
def test_which_outputs_are_asked_for(by):
    def batch(model, step):
        asks = {"output_hidden_states": True} if by == "argument" and step in CHANGED else {}
        return made_up_batch(model, step, 100) | asks

    def loss(model, batch):
        output = model(**batch)
        real = torch.cat([output.logits, *(output.hidden_states or ())], 2)[batch["attention_mask"].bool()]
        return real.square().mean(), real.detach()

    def asking(model):
        return between(*(partial(setattr, model.config, "output_hidden_states", x) for x in (by == "config", False)))

    check(llama, asking, batch, loss=loss)


MODES = {
    "the model's mode": lambda model: between(model.eval, model.train),
    "one layer's mode": lambda model: between(part(model, "1.output.dropout").eval, model.train),
    "gradients": lambda model: torch.no_grad(),
    "inference mode": lambda model: torch.inference_mode(),
    "a dropout layer's rate": lambda model: mock.patch.object(part(model, "1.output.dropout"), "p", 0.6),
    "the rate that attention reads": lambda model: mock.patch.object(part(model, "1.attention.self.dropout"), "p", 0.6),
}


@pytest.mark.parametrize("name", MODES)
def test_modes_and_rates(name):
    check(bert_with_dropout, MODES[name], dtype=torch.bfloat16)


def test_a_graph_from_inference_mode_is_not_used_outside_it():
    check(llama, during=lambda model, step: torch.inference_mode(step == 0), steps=3)
    check(llama, during=lambda model, step: torch.no_grad() if step else torch.inference_mode(), steps=3)


def test_a_rate_that_is_a_plain_number():
    def change(model):
        return mock.patch.object(part(model, "1.self_attn"), "attention_dropout", 0.6)

    check(partial(llama, attention_dropout=0.1), change, dtype=torch.bfloat16)


@pytest.mark.parametrize("other", [None, torch.float16], ids=str)
def test_autocast(other):
    def loss(model, batch):
        dtype = batch.pop("dtype")
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            return own_loss(model, batch)

    def batch(model, step):
        return made_up_batch(model, step, 100) | {"dtype": other if step in CHANGED else torch.bfloat16}

    check(llama, batch=batch, loss=loss)


def with_two_adapters(device):
    (model := llama(device, lora=0.0)).add_adapter("other", runs.lora_config())
    return model


def scaled(model):
    layer = part(model, "1.mlp.up_proj")
    return between(partial(layer.set_scale, "default", 3.0), partial(layer.set_scale, "default", 1.0))


ADAPTERS = {
    "which is active": lambda model: between(*(partial(model.set_adapter, name) for name in ("other", "default"))),
    "whether they are on": lambda model: model.disable_adapter(),
    "whether they are merged": lambda model: between(model.merge_adapter, model.unmerge_adapter),
    "their scale": scaled,
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters(name):
    """PEFT also changes which weights train, which alone would give another key. So here none does."""

    @contextmanager
    def during(model, step):
        with ADAPTERS[name](model) if step in CHANGED else nullcontext():
            model.requires_grad_(False)
            yield

    check(with_two_adapters, during=during)


def test_training_goes_from_one_adapter_to_another():
    check(with_two_adapters, ADAPTERS["which is active"])


def test_a_reference_pass_without_adapters_between_a_pass_and_its_backward():
    def loss(model, batch):
        own, found = own_loss(model, batch)
        with torch.no_grad(), model.disable_adapter():
            return own, torch.cat([found, own_loss(model, batch)[1]])

    check(partial(llama, checkpointing="plain", lora=0.0), loss=loss)


@pytest.mark.parametrize("trains", [False, True], ids=["frozen", "thawed"])
def test_which_weights_train(trains):
    def during(model, step):
        part(model, "0.mlp").requires_grad_(trains == (step in CHANGED))
        return nullcontext()

    check(llama, during=during)


def moved(model):
    weight = part(model, "1.mlp.up_proj").weight
    weight.data = 1.5 * weight.data


def replaced(model):
    layer = part(model, "1.mlp.up_proj")
    layer.weight = torch.nn.Parameter(1.5 * layer.weight.data, layer.weight.requires_grad)


def with_another_buffer(model):
    rotary = part(model, "rotary_emb")
    rotary.inv_freq = 2 * rotary.inv_freq


def with_another_layer(model):
    part(model, "1.mlp").act_fn = torch.nn.ReLU()


def transposed(model):
    weight = part(model, "1.self_attn.o_proj").weight
    weight.data = weight.data.T


def reloaded(model):
    model.load_state_dict({name: 1.1 * value for name, value in model.state_dict().items()}, assign=True)


@pytest.mark.parametrize("lora", [None, 0.0], ids=["trained", "frozen"])
@pytest.mark.parametrize("change", [moved, replaced, transposed, reloaded, with_another_buffer, with_another_layer])
def test_where_the_weights_lie(change, lora):
    def during(model, step):
        if step == 1:
            change(model.base_model.model if lora is not None else model)
        return nullcontext()

    def make(device):
        model = llama(device)
        return model if lora is None else runs.with_lora(model, lora, target_modules=["q_proj"])

    check(make, during=during, steps=3)


def test_the_weights_dtype():
    check(llama, lambda model: between(model.bfloat16, model.float))


def with_attention(model):
    return between(*(partial(model.set_attn_implementation, name) for name in ("eager", "sdpa")))


SWITCHES = {
    "flash attention": lambda model: sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]),
    "the precision of products": lambda model: between(
        *(partial(torch.set_float32_matmul_precision, name) for name in ("high", "highest"))
    ),
    "deterministic algorithms": lambda model: between(
        *(partial(torch.use_deterministic_algorithms, is_on) for is_on in (True, False))
    ),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_torchs_switches(name):
    """On a CPU they hardly change a result, so this counts the graphs."""
    assert check(llama, SWITCHES[name], dtype=torch.bfloat16, steps=2).counts.captures == 4


def test_the_attention_that_the_config_names():
    options = {"steps": 4, "dtype": None, "method": "flat"}
    options["during"] = lambda model, step: with_attention(model) if step in CHANGED else nullcontext()
    found = runs.steps_of(llama, "cpu", "replayed", **options)
    runs.assert_one_line(found, "kernel")
    assert [*map(bool, found.replays)] == [step not in CHANGED for step in range(4)]


def test_checkpointing_that_is_turned_on_later_saves_memory():
    def change(model):
        enable = partial(model.gradient_checkpointing_enable, {"use_reentrant": False})
        return between(enable, model.gradient_checkpointing_disable)

    assert check(llama, change).counts.captures >= 4


def test_an_adapter_that_has_never_been_turned_off_before():
    def make(device):
        config = peft.TrainableTokensConfig(token_indices=list(range(3, 60)), init_weights=False)
        return peft.get_peft_model(llama(device), config).eval()

    check(make, lambda model: model.disable_adapter(), gradients=False)


def test_under_reentrant_checkpointing_the_two_passes_of_a_cached_loss_draw_alike():
    model = fb.unpad(bert_with_dropout("cpu", checkpointing="reentrant"), force=True, cuda_graphs=True)
    batch, losses = made_up_batch(model, 0), []
    with runs.running("replayed", "cpu"), runs.warnings_of_ours(), torch.autocast("cpu", torch.bfloat16):
        for has_gradients in (False, True):
            torch.manual_seed(0)
            with torch.set_grad_enabled(has_gradients):
                losses.append(own_loss(model, batch)[0].item())
    assert losses[0] == losses[1]
