"""All that an unpadded model must still do as the stock one does."""

import copy
import inspect
import io
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from families import (
    batch_of,
    error_of,
    expecting,
    gradient_of,
    own_loss,
    pair,
    relative,
    small,
    tokens_of,
    with_labels,
)
from processes import run_python

import fastbatch as fb

pytestmark = pytest.mark.filterwarnings("error:fastbatch")
LENGTHS = (150, 9, 20, 12, 3, 31)


@pytest.fixture(params=["auto", "groups"])
def method(request):
    return request.param


@pytest.fixture
def models(method):
    return pair(small("llama", "ForCausalLM"), method=method)


@pytest.fixture
def batch(models):
    return with_labels(batch_of(models[0], lengths=LENGTHS))


def is_unpadded(model, batch):
    return tokens_of(model, batch) < 0.6 * batch["input_ids"].numel()


def test_names_classes_and_signatures(models):
    stock, ours = models
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert repr(ours) == repr(stock)
    assert list(map(type, ours.modules())) == list(map(type, stock.modules()))
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)


def test_a_saved_model_is_the_stock_one_and_loads_without_fastbatch(models, batch, tmp_path):
    for name, model in zip(("stock", "ours"), models, strict=True):
        model(**batch)
        model.save_pretrained(tmp_path / name)
    stock, ours = ({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("stock", "ours"))
    assert ours == stock


def test_a_pickle_opens_in_a_new_process(tmp_path):
    ours = fb.unpad(small("bert", "ForMaskedLM"))
    batch = with_labels(batch_of(ours, lengths=LENGTHS))
    torch.save((ours, batch), tmp_path / "saved.pt")
    code = (
        "import sys, torch; model, batch = torch.load(sys.argv[1], weights_only=False); print(model(**batch)[0].item())"
    )
    assert float(run_python("-c", code, tmp_path / "saved.pt")) == pytest.approx(ours(**batch).loss.item(), rel=1e-5)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, pickled])
def test_a_copy_is_unpadded_and_has_its_own_weights(models, batch, copied):
    stock, ours = models
    ours(**batch)
    twin = copied(ours)
    for weight in ours.parameters():
        weight.data.zero_()
    assert error_of(stock, twin, batch) < 1e-5
    assert is_unpadded(twin, batch)


def test_threads_share_a_model(models):
    stock, ours = models
    batches = [with_labels(batch_of(stock, lengths=(90 + i, 4, i + 2), seed=i)) for i in range(12)]
    with expecting(ours), ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda batch: ours(**batch).loss.item(), batches))
    assert found == pytest.approx([stock(**batch).loss.item() for batch in batches], rel=1e-5)


def test_off_leaves_nothing_and_a_second_call_nothing_more(models, batch, method):
    stock, ours = models
    assert fb.unpad(ours, method=method) is ours
    assert error_of(stock, ours, batch) < 1e-5
    assert is_unpadded(ours, batch)
    for _ in range(2):
        fb.unpad(ours, method="off")
        assert [vars(module).keys() for module in ours.modules()] == [vars(m).keys() for m in stock.modules()]
        assert torch.equal(ours(**batch).logits, stock(**batch).logits)


def test_off_under_another_librarys_wrapper(models, batch, method):
    stock, ours = models
    fb.unpad(ours, method=method, force=True)
    inner = ours.forward
    ours.forward = lambda **arguments: inner(**arguments)
    assert is_unpadded(ours, batch)
    fb.unpad(ours, method="off")
    assert torch.equal(ours(**batch).logits, stock(**batch).logits)


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}], ids=str)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("family", "head"), [("llama", "ForCausalLM"), ("t5", "ForSeq2SeqLM")])
def test_generate(family, head, training, options, method, force):
    stock, ours = pair(small(family, head).train(training), method=method, keep_logits=False, force=force)
    batch = batch_of(stock, "left" if family == "llama" else "right", LENGTHS)
    warnings.filterwarnings("ignore", "fastbatch: .* does not know the code")
    assert torch.equal(*(model.generate(**batch, max_new_tokens=5, **options) for model in (ours, stock)))


@pytest.mark.parametrize(("force", "asks"), [(False, {}), (True, {"use_cache": True})], ids=["by default", "asked for"])
def test_a_loop_that_decodes_with_the_cache(method, force, asks):
    warnings.filterwarnings("ignore", "fastbatch: .* does not know the code")
    found = []
    for model in pair(small("llama", "ForCausalLM").eval(), method=method, force=force):
        batch = batch_of(model, "left", LENGTHS)
        with torch.no_grad():
            cache = model(**batch, **asks).past_key_values
        assert cache.get_seq_length() == LENGTHS[0]
        mask = torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
        found.append(model(batch["input_ids"][:, -1:], mask, past_key_values=cache).logits)
    assert torch.equal(*found)


def test_an_unpadded_pass_gives_a_cache_that_refuses_to_be_used():
    ours = fb.unpad(small("llama", "ForCausalLM").eval(), force=True)
    batch = batch_of(ours, "left", LENGTHS)
    cache = ours(**batch).past_key_values
    with pytest.raises(AttributeError, match="use_cache=True"):
        cache.get_seq_length()
    with pytest.raises(RuntimeError, match="use_cache=True"):
        ours(batch["input_ids"][:, -1:], past_key_values=cache)


@pytest.mark.parametrize("as_dict", [True, False])
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_hidden_states(family, method, as_dict):
    stock, ours = pair(small(family, use_cache=False), method=method)
    batch = batch_of(stock, lengths=LENGTHS) | {"output_hidden_states": True, "return_dict": as_dict}
    assert is_unpadded(ours, batch)
    found, expected, real = ours(**batch), stock(**batch), batch["attention_mask"].bool()
    assert (type(found), len(found)) == (type(expected), len(expected))
    for a, b in zip((found[0], *found[-1]), (expected[0], *expected[-1]), strict=True):
        assert relative(a[real], b[real]) < 1e-5
    assert family == "llama" or relative(found[1], expected[1]) < 1e-5


def test_what_cannot_be_unpadded_takes_the_stock_path(method):
    stock, ours = pair(small("llama", attention="eager"), method=method)
    batch = batch_of(stock)
    pairs = torch.where(batch["attention_mask"][:, None, None].bool().expand(-1, 1, 21, -1), 0.0, -1e9)
    for changes in ({"attention_mask": pairs}, {"attention_mask": None}, {"output_attentions": True}):
        assert torch.equal(ours(**batch | changes)[0], stock(**batch | changes)[0])
    assert torch.equal(*(model(**batch, output_attentions=True).attentions[1] for model in (ours, stock)))


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(models, batch, reentrant):
    stock, ours = models
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    other = with_labels(batch_of(stock, lengths=(4, 140, 9), seed=1))
    assert error_of(stock, ours, batch, lambda model, _: own_loss(model, batch) + own_loss(model, other)) < 1e-5
    assert is_unpadded(ours, batch)


@pytest.mark.parametrize(("family", "head"), [("llama", "ForCausalLM"), ("bert", "ForMaskedLM")])
def test_autocast_rounds_no_worse_than_stock(family, head, method):
    stock, ours = pair(small(family, head), method=method, keep_logits=False)
    batch, errors = with_labels(batch_of(stock, lengths=LENGTHS)), []
    own_loss(stock, batch).backward()
    exact = gradient_of(stock)
    for model in (stock, ours):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = own_loss(model, batch)
        loss.backward()
        errors.append(relative(gradient_of(model), exact))
    assert 1e-4 < errors[1] < 1.5 * errors[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert is_unpadded(ours, batch)


@pytest.mark.parametrize(
    ("family", "head", "attention"), [("llama", "ForCausalLM", "eager"), ("bert", "ForMaskedLM", "sdpa")]
)
@pytest.mark.slow
def test_compile_does_not_compile_each_batch_anew(family, head, attention, method):
    stock, ours = pair(small(family, head, attention), method=method, keep_logits=False)
    graphs, counts = [], []
    torch.compiler.reset()
    compiled = torch.compile(ours, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for i in range(14):
            lengths = (120 + 5 * i, *torch.randint(2, 60, (5,), generator=torch.Generator().manual_seed(i)).tolist())
            assert error_of(stock, compiled, with_labels(batch_of(stock, lengths=lengths, seed=i))) < 1e-5
            counts.append(len(graphs))
    assert 0 < counts[6] == counts[-1]


@pytest.mark.slow
def test_layers_compiled_one_by_one_share_their_graphs_and_the_check_compiles_none():
    stock, graphs = small("llama", "ForCausalLM", num_hidden_layers=12), []
    ours = copy.deepcopy(stock)
    torch.compiler.reset()

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    for layer in ours.model.layers:
        layer.compile(backend=backend)
    fb.unpad(ours)
    assert not graphs
    for i in range(5):
        assert error_of(stock, ours, with_labels(batch_of(stock, lengths=(120 + i, 9, 4 + 3 * i)))) < 1e-5
    assert 0 < len(graphs) <= 3
