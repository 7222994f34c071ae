"""Stock models into which a user has put layers, hooks or a loss of their own, before or after `unpad`."""

from contextlib import nullcontext

import pytest
import torch
from families import LONG, batch_of, error_of, loss_on_real_tokens, pair, small, tokens_of, with_labels
from torch import nn
from torch.nn import functional

pytestmark = [pytest.mark.filterwarnings("error:fastbatch"), pytest.mark.usefixtures("no_accelerator")]
PADDED = len(LONG) * max(LONG)


def keeps_its_padding(why):
    return pytest.warns(UserWarning, match=f"keeps its padding, because {why}")


def labelled(model):
    batch = batch_of(model, lengths=LONG)
    if "Sequence" in type(model).__name__:
        return batch | {"labels": torch.arange(len(LONG)) % 2}
    return batch | {"labels": (batch["input_ids"] % 2).where(batch["attention_mask"].bool(), -100)}


class Around(nn.Module):
    def __init__(self, inner, change):
        super().__init__()
        self.inner, self.change = inner, change

    def forward(self, x):
        return self.inner(self.change(self, x))


def with_z_loss(model):
    stock = model.loss_function
    model.loss_function = lambda logits, **rest: stock(logits, **rest) + logits.logsumexp(-1).square().mean()


def with_mean_head(model):
    model.classifier = Around(model.classifier, lambda _, x: x.mean(1, keepdim=True))


def with_softmax_over_places(model):
    model.classifier = nn.Sequential(nn.Softmax(1), model.classifier)


def with_own_forward(model):
    def forward(self, labels, **batch):
        return {"loss": functional.cross_entropy(self.classifier(self.bert(**batch)[0].mean(1)), labels)}

    model.__class__ = type("Own", (type(model),), {"forward": forward})


CHANGES = {
    with_z_loss: ("llama", "ForCausalLM"),
    with_mean_head: ("roberta", "ForSequenceClassification"),
    with_softmax_over_places: ("bert", "ForTokenClassification"),
    with_own_forward: ("bert", "ForSequenceClassification"),
}


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_a_stock_head_that_was_changed_is_watched(change):
    stock, ours = pair(small(*CHANGES[change]))
    batch = labelled(stock)
    assert error_of(stock, ours, batch) < 1e-5
    change(stock), change(ours)
    with keeps_its_padding("code reads"):
        assert max(error_of(stock, ours, batch, lambda model, _: model(**batch)["loss"]) for _ in range(3)) < 1e-6


def test_a_classifier_without_its_pooling_layer_is_watched():
    stock, ours = pair(small("roberta", "ForSequenceClassification"))
    stock.classifier = ours.classifier = nn.Identity()
    batch = batch_of(stock, lengths=LONG)
    with keeps_its_padding("code reads"):
        assert error_of(stock, ours, batch, lambda model, _: model(**batch).logits.mean(1)[:, 0].sum()) < 1e-6


def test_a_loss_function_that_needs_all_logits_keeps_them():
    stock, ours = pair(small("llama", "ForCausalLM"), keep_logits=False)
    batch = with_labels(batch_of(stock, lengths=LONG))
    assert ours(**batch).logits is None
    with_z_loss(stock), with_z_loss(ours)
    with keeps_its_padding("code reads"), pytest.warns(UserWarning, match="keeps its logits"):
        assert error_of(stock, ours, batch) < 1e-6


HOOKED = {
    "the backbone": (lambda model: model.model, "code reads"),
    "the head's layer": (lambda model: model.score, "code reads"),
    "an inner layer": (lambda model: model.model.layers[0].mlp, "a hook reads the values of its LlamaMLP"),
}


@pytest.mark.parametrize("taken", [lambda x: x, torch.square], ids=["kept", "computed from"])
@pytest.mark.parametrize("where", HOOKED)
def test_a_hook_that_takes_values_away_gets_the_stock_ones(where, taken):
    def loss(model, batch):
        seen = []
        with layer_of(model).register_forward_hook(
            lambda _, __, x: seen.append(taken(x if torch.is_tensor(x) else x[0])) or x
        ):
            return model(**batch).loss + seen[-1].mean(1).square().mean()

    layer_of, why = HOOKED[where]
    stock, ours = pair(small("llama", "ForSequenceClassification"))
    with keeps_its_padding(why):
        assert max(error_of(stock, ours, labelled(stock), loss) for _ in range(3)) < 1e-6
    assert tokens_of(ours, labelled(stock)) == sum(LONG)


def test_a_hook_that_changes_each_token_by_itself_gains():
    stock, ours = pair(small("llama"))
    for model in (stock, ours):
        model.layers[0].mlp.register_forward_hook(lambda _, __, x: x + 1)
    batch = batch_of(stock, lengths=LONG)
    assert max(error_of(stock, ours, batch, loss_on_real_tokens) for _ in range(2)) < 1e-5
    assert tokens_of(ours, batch) == sum(LONG)


def test_a_hook_that_only_counts_sees_one_pass_of_the_check():
    _, ours = pair(small("llama", "ForSequenceClassification"))
    shapes = []
    ours.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[:2]))
    ours(**labelled(ours))
    assert shapes[1:] == [(1, sum(LONG))]


@pytest.mark.parametrize(
    ("look", "takes_values"),
    [
        (lambda x: x[..., 0].numel(), False),
        (lambda x: x.flatten(0, 1).shape, False),
        (lambda x: x.square().mean().item(), True),
        (lambda x: x.detach().numpy(), True),
        (lambda x: torch.zeros(()).add_(x.sum()).numel(), True),
    ],
)
def test_a_hook_takes_values_only_if_they_outlive_it(look, takes_values):
    _, ours = pair(small("llama", "ForSequenceClassification"))
    seen = []
    ours.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: seen.append(look(args[0])))
    with keeps_its_padding("a hook reads") if takes_values else nullcontext():
        assert (tokens_of(ours, labelled(ours)) == sum(LONG)) != takes_values


def test_a_forward_that_is_replaced_on_a_layers_class_is_checked(monkeypatch):
    stock, ours = pair(small("llama", "ForSequenceClassification"))
    batch, kind = labelled(stock), type(stock.model.layers[0].mlp)
    assert error_of(stock, ours, batch) < 1e-5
    monkeypatch.setattr(kind, "forward", lambda self, x, stock=kind.forward: stock(self, x + x.mean(1, keepdim=True)))
    with keeps_its_padding("its outputs at real tokens depend on the padding"):
        assert error_of(stock, ours, batch) == 0


def with_first_mlp_around(change):
    model = small("llama", "ForSequenceClassification")
    model.model.layers[0].mlp = Around(model.model.layers[0].mlp, change)
    return pair(model.eval())


def test_a_layer_that_mixes_rows_only_in_training():
    stock, ours = with_first_mlp_around(lambda layer, x: x + x.flip(0) if layer.training else x)
    batch = labelled(stock)
    assert tokens_of(ours, batch) == sum(LONG)
    with keeps_its_padding("its Around does something else in training"):
        assert error_of(stock.train(), ours.train(), batch) == 0


def test_a_layer_with_dropout_of_its_own_gains():
    stock, ours = with_first_mlp_around(lambda layer, x: functional.dropout(x, 0.1, layer.training))
    assert tokens_of(ours.train(), labelled(stock)) == sum(LONG)
