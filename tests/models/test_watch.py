"""Code that reads padded places gets the stock numbers, and code that masks them gains."""

import copy
import io
import warnings
from collections import deque
from contextlib import nullcontext

import pytest
import torch
from families import LONG, batch_of, error_of, gradient_of, pair, passes_of, relative, small, tokens_of, with_labels
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import fastbatch as fb

pytestmark = [pytest.mark.filterwarnings("error:fastbatch"), pytest.mark.usefixtures("no_accelerator")]
PADDED = len(LONG) * max(LONG)


def finds_a_reader():
    return pytest.warns(UserWarning, match="because code reads its outputs at padded places")


def tokens_in(model, run):
    return sum(torch.Size(shape).numel() for shape in passes_of(model, run))


class Parts(nn.Module):
    """A backbone, and the layers that the heads below are made of."""

    def __init__(self):
        super().__init__()
        self.encoder, self.linear, self.zeros = small("llama"), nn.Linear(32, 8, bias=False), nn.Linear(32, 8)
        self.lstm, self.norm = nn.LSTM(32, 4, batch_first=True, bidirectional=True), nn.BatchNorm1d(32)
        nn.init.zeros_(self.zeros.weight)


class Opaque(torch.autograd.Function):
    """As a compiled kernel, which takes a tensor past torch's Python."""

    @staticmethod
    def forward(_, x):
        return x

    @staticmethod
    def backward(_, gradient):
        return gradient


def collected(x):
    rows = torch.zeros(len(x), 32)
    for i, row in enumerate(x):
        rows[i] = row.mean(0)
    return rows


def filled_in_place(x, real):
    x = x.clone()
    x[~real] = -1e9
    return x.amax(1)


def dropped_out(x):
    torch.manual_seed(0)
    return functional.dropout(x, 0.5)


# Each takes the parts, the hidden states and where they are real.
READERS = {
    "mean": lambda p, x, real: x.mean(1),
    "maximum": lambda p, x, real: x.amax(1),
    "last place": lambda p, x, real: x[:, -1],
    "square": lambda p, x, real: x.square(),
    "SPLADE": lambda p, x, real: p.linear(x).relu().log1p().amax(1),
    "sum of normalized tokens": lambda p, x, real: functional.layer_norm(x, (32,)).sum() + x[real].sum(),
    "head of zeros": lambda p, x, real: p.zeros(x.mean(1)) + 1,
    "LSTM, then the mask": lambda p, x, real: p.lstm(x)[0][real],
    "softmax, then the mask": lambda p, x, real: x.softmax(1)[real],
    "batch normalization": lambda p, x, real: p.norm(x.mT).mT[real],
    "written into a tensor": lambda p, x, real: collected(x),
    "through numpy": lambda p, x, real: x[real] * torch.from_numpy(x.detach().numpy().mean((0, 1))),
    "through lists": lambda p, x, real: x[real] * torch.tensor(x[:, -1].tolist()).mean(0),
    "deep copy": lambda p, x, real: x[real] * copy.deepcopy(x.detach()).mean((0, 1)),
    "checkpointed": lambda p, x, real: checkpoint(lambda x: p.linear(x).mean(1), x, use_reentrant=False),
}
MASKERS = {
    "first token": lambda p, x, real: x[:, 0],
    "last real token": lambda p, x, real: x[torch.arange(len(x)), real.sum(1) - 1],
    "mean by product": lambda p, x, real: (x * real[..., None].expand_as(x)).sum(1) / real.sum(1, keepdim=True),
    "mean by matmul": lambda p, x, real: real[:, None].to(x) @ x,
    "maximum": lambda p, x, real: x.masked_fill(~real[..., None], -torch.inf).amax(1),
    "filled in place": lambda p, x, real: filled_in_place(x, real),
    "attention": lambda p, x, real: (p.linear(x) - 1e4 * ~real[..., None]).softmax(1).mT @ x,
    "SPLADE": lambda p, x, real: (p.linear(x).relu().log1p() * real[..., None]).amax(1),
    "head of zeros": lambda p, x, real: p.zeros(x)[real] + 1,
    "ignored labels": lambda p, x, real: functional.cross_entropy(x.mT, real.long().where(real, -100)),
    "packed LSTM": lambda p, x, real: p.lstm(pack_padded_sequence(x, real.sum(1), True, False))[0].data,
    "dropout": lambda p, x, real: dropped_out(x)[real],
    "printed": lambda p, x, real: x[real] * bool(repr(x)),
    "checkpointed": lambda p, x, real: checkpoint(p.linear, x, use_reentrant=False)[real],
    "overflow": lambda p, x, real: (x * 15).exp() * real[..., None] * 1e-20,
    # At zeros, the first has NaN in its value and the second in its gradient.
    "norm, then the mask": lambda p, x, real: (y := p.linear(x)) / y.norm(dim=2, keepdim=True) * real[..., None],
    "root, then the mask": lambda p, x, real: p.linear(x).square().sum(2).sqrt().where(real, 0),
}


def loss_by(head):
    def loss(parts, batch):
        values = head(parts, parts.encoder(**batch)[0], batch["attention_mask"].bool())
        return (values - torch.randn(values.shape, generator=torch.Generator().manual_seed(0))).square().mean()

    return loss


@pytest.mark.parametrize("name", READERS)
def test_a_reader_gets_the_stock_loss_and_gradient_from_its_first_step(name):
    stock, ours = pair(Parts())
    with finds_a_reader():
        assert error_of(stock, ours, batch_of(stock.encoder, lengths=LONG), loss_by(READERS[name])) < 1e-6


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", READERS)
def test_a_reader_without_gradients_gets_the_stock_numbers(name, mode):
    stock, ours = pair(Parts())
    loss = loss_by(READERS[name])
    with mode(), finds_a_reader():
        for seed in range(4):
            batch = batch_of(stock.encoder, seed=seed)
            assert loss(ours, batch) == loss(stock, batch)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize("name", MASKERS)
def test_code_that_masks_gains(name):
    stock, ours = pair(Parts())
    loss, batch = loss_by(MASKERS[name]), batch_of(stock.encoder, lengths=LONG)
    assert max(error_of(stock, ours, batch, loss) for _ in range(3)) < 1e-5
    assert tokens_in(ours, lambda: loss(ours, batch)) == sum(LONG)
    with torch.no_grad():
        assert [tokens_in(ours, lambda: loss(ours, batch)) for _ in range(7)] == [PADDED] * 2 + [sum(LONG)] * 5


def test_a_reader_in_a_kernel_of_its_own_is_found_by_its_gradient():
    stock, ours = pair(Parts())
    with finds_a_reader():
        assert error_of(stock, ours, batch_of(stock.encoder), loss_by(lambda p, x, _: Opaque.apply(x).mean(1))) < 1e-6


@pytest.mark.parametrize("documents_first", [False, True])
def test_colbert_scores_queries_that_are_filled_with_mask_tokens(documents_first):
    def scores(model):
        def encoded(batch):
            return functional.normalize(model(**batch)[0], dim=2)

        def documents():
            batches = (batch_of(model, lengths=LONG, seed=seed) for seed in range(4))
            return torch.cat([encoded(batch) * batch["attention_mask"][..., None] for batch in batches])

        queries = batch_of(model, lengths=(3, 5, 4), width=16)
        queries["input_ids"][queries["attention_mask"] == 0] = 1
        d, q = (documents(), encoded(queries)) if documents_first else (encoded(queries), documents())[::-1]
        return torch.einsum("qid,njd->qnij", q, d).amax(3).sum(2).numpy()

    stock, ours = pair(small("bert").eval())
    with torch.no_grad(), finds_a_reader():
        for _ in range(2):
            torch.testing.assert_close(scores(ours), scores(stock))


def test_a_second_tower_that_reads_is_found_within_the_first_step():
    def loss(model, batch):
        first, second, third = (model(**batch)[0][:, column] for column in (0, 0, -1))
        return (first * second * third).sum()

    stock, ours = pair(small("bert"))
    with finds_a_reader():
        assert error_of(stock, ours, batch_of(stock, lengths=LONG), loss) < 1e-6


def test_outputs_that_are_kept_for_later_are_stock_ones():
    stock, ours = pair(small("bert").eval())
    batches = [batch_of(stock, lengths=LONG, seed=seed) for seed in range(5)]
    with torch.no_grad():
        kept, expected = ([model(**batch)[0].cpu() for batch in batches] for model in (ours, stock))
    with finds_a_reader():
        torch.save(kept, file := io.BytesIO())
    assert torch.equal(torch.cat(torch.load(io.BytesIO(file.getvalue()))), torch.cat(expected))


@pytest.mark.parametrize("training", [False, True])
def test_logits_that_are_collected_beside_a_masked_loss_are_stock_ones(training):
    def epoch(model):
        kept = []
        for seed in range(6):
            batch = batch_of(model, lengths=LONG, seed=seed)
            with torch.set_grad_enabled(training):
                logits = model(**batch).logits
                loss = logits[batch["attention_mask"].bool()].square().mean()
            if training:
                loss.backward()
            kept.append(logits.detach())
        return torch.from_numpy(torch.cat(kept).numpy())

    stock, ours = pair(small("bert", "ForTokenClassification"))
    with finds_a_reader():
        assert torch.equal(epoch(ours), epoch(stock))


def test_masked_views_and_losses_that_are_collected_do_not_hold_the_gain_back():
    ours, kept = fb.unpad(small("llama")), []
    batch = batch_of(ours, lengths=LONG)

    def step():
        kept.append(functional.normalize(ours(**batch)[0], dim=2)[:, 0])
        if kept[-1].requires_grad:
            kept[-1] = kept[-1].sum()
            kept[-1].backward()

    assert [tokens_in(ours, step) for _ in range(2)] == [PADDED, sum(LONG)]
    with torch.no_grad():
        assert [tokens_in(ours, step) for _ in range(3)] == [PADDED, PADDED, sum(LONG)]


def test_a_pooled_result_that_is_taken_without_a_torch_call_is_read():
    def centre(model):
        average = torch.zeros(32)
        for seed in range(5):
            hidden = model(**batch_of(model, lengths=LONG, seed=seed))[0]
            average.data = 0.9 * average.data + 0.1 * hidden.mean((0, 1))
            hidden[:, 0].tolist()
        return average

    stock, ours = pair(small("bert"))
    with torch.no_grad(), finds_a_reader():
        assert torch.equal(centre(ours), centre(stock))


@pytest.mark.parametrize("with_own_labels", [False, True])
def test_a_teacher_and_a_student_under_a_divergence_over_all_places(with_own_labels):
    teachers, students = pair(small("gpt2", "ForCausalLM").eval()), pair(small("llama", "ForCausalLM"))

    def loss(student, batch):
        with torch.no_grad():
            wanted = teachers[students.index(student)](**batch).logits.softmax(2)
        return functional.kl_div(student(**batch).logits.log_softmax(2), wanted, reduction="batchmean")

    batch = batch_of(students[0], lengths=LONG)
    with finds_a_reader():
        assert max(error_of(*students, with_labels(batch) if with_own_labels else batch, loss) for _ in range(2)) < 1e-6


def test_a_frozen_backbone_under_a_mean():
    stock, ours = pair(Parts())
    for model in (stock, ours):
        model.encoder.requires_grad_(False)
    loss = loss_by(lambda p, x, _: p.linear(x.mean(1)))
    with finds_a_reader():
        assert max(error_of(stock, ours, batch_of(stock.encoder), loss) for _ in range(2)) < 1e-6


def test_hidden_states_that_a_stock_classifier_returns_are_watched():
    def loss(model, batch):
        return model(**batch, output_hidden_states=True).hidden_states[1].square().mean()

    stock, ours = pair(small("bert", "ForSequenceClassification"))
    batch = batch_of(stock, lengths=LONG)
    assert tokens_in(ours, lambda: ours(**batch)) < 0.6 * PADDED
    with finds_a_reader():
        assert error_of(stock, ours, batch, loss) < 1e-6


def test_a_reader_in_evaluation_leaves_training_its_gain():
    stock, ours = pair(Parts())
    batch, training, evaluation = batch_of(stock.encoder, lengths=LONG), MASKERS["first token"], READERS["mean"]
    assert error_of(stock, ours, batch, loss_by(training)) < 1e-5
    with torch.no_grad(), finds_a_reader():
        assert loss_by(evaluation)(ours.eval(), batch) == loss_by(evaluation)(stock, batch)
    assert tokens_in(ours.train(), lambda: loss_by(training)(ours, batch)) == sum(LONG)


def test_a_head_on_the_first_column_keeps_only_padding_on_the_left():
    stock, ours = pair(Parts())
    loss, (right, left) = loss_by(MASKERS["first token"]), (batch_of(stock.encoder, side) for side in ("right", "left"))
    assert error_of(stock, ours, right, loss) < 1e-5
    with pytest.warns(UserWarning, match="keeps its padding on the left"):
        assert error_of(stock, ours, left, loss) < 1e-6
    assert tokens_of(ours.encoder, right) == right["attention_mask"].sum()


def test_a_batch_without_padding_shows_nothing():
    stock, ours = pair(Parts())
    loss = loss_by(READERS["mean"])
    assert error_of(stock, ours, batch_of(stock.encoder, lengths=(9, 9)), loss) == 0
    with finds_a_reader():
        assert error_of(stock, ours, batch_of(stock.encoder), loss) < 1e-6


@pytest.mark.parametrize("first_reading", [3, 73])
def test_a_reader_that_appears_later_is_an_error_that_counts_its_steps(first_reading):
    ours = fb.unpad(Parts())
    batch = batch_of(ours.encoder)
    with pytest.raises(RuntimeError, match=r"begun to read .* the last (\d+) steps") as caught:
        for step in range(1, 100):
            ours.zero_grad()
            loss_by(READERS["square"] if step >= first_reading else MASKERS["first token"])(ours, batch).backward()
    touched = int(str(caught.value).split("the last ")[1].split()[0])
    assert step - first_reading < touched <= max(step // 4, 4)
    assert not gradient_of(ours).any()


def test_outputs_that_nobody_used_are_no_reason_to_look_away():
    ours = fb.unpad(small("llama"))
    batch = batch_of(ours)
    with torch.no_grad():
        for _ in range(9):
            ours(**batch)
        with pytest.raises(RuntimeError, match="begun to read"):
            ours(**batch)[0].mean()


def test_looks_grow_rare():
    ours, looks = fb.unpad(small("llama")), []
    batch = batch_of(ours, lengths=(5, 2))
    for step in range(1, 101):
        hidden = ours(**batch)[0]
        looks += [step] * (type(hidden) is not torch.Tensor)
        hidden[:, 0].sum().backward()
        del hidden
    assert looks == [1, 5, 12, 22, 35, 51, 70, 92]


@pytest.mark.parametrize("reads", [False, True])
def test_a_batch_that_fits_only_without_its_padding(reads):
    def limit(_, args):
        if args[0].shape[:-1].numel() > 400:
            raise torch.OutOfMemoryError

    stock, ours = pair(Parts())
    ours.encoder.layers[0].mlp.register_forward_pre_hook(limit)
    loss = loss_by(READERS["mean"] if reads else MASKERS["first token"])
    with pytest.raises(RuntimeError, match="the last 1 steps") if reads else nullcontext():
        assert error_of(stock, ours, batch_of(stock.encoder, lengths=LONG), loss) < 1e-5


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.steps, self.recent = small("distilbert"), 0, deque(maxlen=9)
        self.average = nn.Parameter(torch.zeros(32), requires_grad=False)
        self.register_buffer("queue", torch.zeros(0, 32))

    def forward(self, **batch):
        first = self.encoder(**batch)[0][:, 0].detach()
        self.steps += 1
        self.recent.append(first)
        self.queue = torch.cat([self.queue, first])
        self.average.data.lerp_(first.mean(0), 0.1)
        return self.queue @ self.average


def test_the_users_code_runs_once_a_call():
    stock, ours = pair(Remembering(), method="groups")
    batch = batch_of(stock.encoder, lengths=LONG)
    torch.testing.assert_close(ours(**batch), stock(**batch))
    assert (ours.steps, len(ours.recent)) == (1, 1)
    with torch.no_grad():
        assert tokens_of(ours, batch) < 0.6 * PADDED


class Pooling(Parts):
    def forward(self, batch, head):
        return loss_by(head)(self, batch)


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.slow
def test_a_compiled_head_is_watched_too(reads):
    stock, ours = pair(Pooling())
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="eager")
    batch, head = batch_of(stock.encoder, lengths=LONG), READERS["SPLADE"] if reads else MASKERS["SPLADE"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert max(error_of(stock, compiled, batch, lambda model, batch: model(batch, head)) for _ in range(3)) < 1e-5
    assert any("code reads" in str(warning.message) for warning in caught) == reads
    assert tokens_in(ours, lambda: ours(batch, head)) == (PADDED if reads else sum(LONG))


def test_apply_gains_on_results_for_each_token():
    stock, ours = pair(small("bert").eval())
    rows = [{"input_ids": list(range(3, 3 + length))} for length in range(2, 50)]
    found, expected = (
        fb.apply(lambda batch, model=model: model(**batch)[0], rows, fb.Collator(pad_token_id=0), 8)
        for model in (ours, stock)
    )
    assert relative(torch.cat(found), torch.cat(expected)) < 1e-5
    assert {type(row) for row in found} == {torch.Tensor}
