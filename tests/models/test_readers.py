"""Code that reads padded places gets the stock numbers, and code that masks them gains by `force=True`."""

import copy
from collections import deque

import pytest
import torch
from families import LONG, batch_of, error_of, expecting, gradient_of, pair, relative, small, with_labels
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import fastbatch as fb

pytestmark = [pytest.mark.filterwarnings("error:fastbatch"), pytest.mark.usefixtures("no_accelerator")]


def keeps_its_padding():
    return pytest.warns(UserWarning, match="keeps its padding, .* does not know the code")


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
    "a kernel of its own": lambda p, x, real: Opaque.apply(x).mean(1),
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
def test_a_reader_gets_the_stock_loss_and_gradient(name):
    stock, ours = pair(Parts())
    with keeps_its_padding():
        assert error_of(stock, ours, batch_of(stock.encoder), loss_by(READERS[name]), unpadded=False) == 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_reader_without_gradients_gets_the_stock_numbers(mode):
    stock, ours = pair(Parts())
    batch = batch_of(stock.encoder)
    with mode(), keeps_its_padding():
        for loss in map(loss_by, READERS.values()):
            assert loss(ours, batch) == loss(stock, batch)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


# No gradient goes through the others.
@pytest.mark.parametrize("name", [name for name in READERS if not name.startswith(("through", "deep", "head of"))])
def test_a_reader_that_is_forced_is_refused_before_the_backbone_has_a_gradient(name):
    ours = fb.unpad(Parts(), force=True)
    with pytest.raises(RuntimeError, match="outputs at padded places"):
        loss_by(READERS[name])(ours, batch_of(ours.encoder)).backward()
    assert not gradient_of(ours.encoder).any()


@pytest.mark.parametrize("name", MASKERS)
def test_code_that_masks_gains_by_force(name):
    stock, ours = pair(Parts(), force=True)
    assert error_of(stock, ours, batch_of(stock.encoder, lengths=LONG), loss_by(MASKERS[name])) < 1e-5


def test_colbert_scores_queries_that_are_filled_with_mask_tokens():
    def scores(model):
        queries, documents = batch_of(model, lengths=(3, 5, 4), width=16), batch_of(model)
        queries["input_ids"][queries["attention_mask"] == 0] = 1
        q, d = (functional.normalize(model(**batch)[0], dim=2) for batch in (queries, documents))
        return torch.einsum("qid,njd->qnij", q, d * documents["attention_mask"][..., None]).amax(3).sum(2)

    stock, ours = pair(small("bert").eval(), force=False)
    with torch.no_grad(), keeps_its_padding():
        assert torch.equal(scores(ours), scores(stock))


def test_a_teacher_and_a_student_under_a_divergence_over_all_places():
    teachers, students = pair(small("gpt2", "ForCausalLM").eval()), pair(small("llama", "ForCausalLM"))

    def loss(student, batch):
        with torch.no_grad():
            wanted = teachers[students.index(student)](**batch).logits.softmax(2)
        return functional.kl_div(student(**batch).logits.log_softmax(2), wanted, reduction="batchmean")

    batch = batch_of(students[0])
    with keeps_its_padding():
        assert error_of(*students, batch, loss, unpadded=False) == 0
    with pytest.raises(RuntimeError, match="outputs at padded places"):
        loss(students[1], with_labels(batch)).backward()


def test_a_frozen_backbone_under_a_mean():
    stock, ours = pair(Parts())
    for model in (stock, ours):
        model.encoder.requires_grad_(False)
    loss = loss_by(lambda p, x, _: p.linear(x.mean(1)))
    with keeps_its_padding():
        assert error_of(stock, ours, batch_of(stock.encoder), loss, unpadded=False) == 0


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
    stock, ours = pair(Remembering(), method="groups", force=True)
    batch = batch_of(stock.encoder, lengths=LONG)
    with expecting(ours):
        torch.testing.assert_close(ours(**batch), stock(**batch))
    assert (ours.steps, len(ours.recent)) == (1, 1)


class Pooling(Parts):
    def forward(self, batch, head):
        return loss_by(head)(self, batch)


@pytest.mark.slow
def test_a_compiled_head_gains_by_force_and_is_guarded():
    stock, ours = pair(Pooling(), force=True)
    torch.compiler.reset()
    compiled, batch = torch.compile(ours, backend="eager"), batch_of(stock.encoder, lengths=LONG)
    assert error_of(stock, compiled, batch, lambda model, batch: model(batch, MASKERS["SPLADE"])) < 1e-5
    with pytest.raises(RuntimeError, match="outputs at padded places"):
        compiled(batch, READERS["SPLADE"]).backward()


def test_apply_gains_on_results_for_each_token():
    stock, ours = pair(small("llama").eval(), force=True)
    rows = [{"input_ids": list(range(3, 3 + length))} for length in range(2, 50)]
    with expecting(ours):
        found, expected = (
            fb.apply(lambda batch, model=model: model(**batch)[0], rows, fb.Collator(pad_token_id=0), 8)
            for model in (ours, stock)
        )
    assert relative(torch.cat(found), torch.cat(expected)) < 1e-5
