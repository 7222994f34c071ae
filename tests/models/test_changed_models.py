"""Stock models into which a user has put layers, hooks or a loss of their own, before or after `unpad`."""

import pytest
import torch
from families import LONG, batch_of, error_of, loss_on_real_tokens, pair, small, tokens_of, with_labels
from torch import nn
from torch.nn import functional

pytestmark = [pytest.mark.filterwarnings("error:fastbatch"), pytest.mark.usefixtures("no_accelerator")]


def keeps_its_padding(why):
    return pytest.warns(UserWarning, match=f"keeps its padding, .*because {why}")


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
def test_a_stock_head_that_was_changed_keeps_its_padding(change):
    stock, ours = pair(small(*CHANGES[change]))
    batch = labelled(stock)
    assert error_of(stock, ours, batch) < 1e-5
    change(stock), change(ours)
    with keeps_its_padding("fastbatch does not know"):
        assert error_of(stock, ours, batch, lambda model, _: model(**batch)["loss"], unpadded=False) == 0


def test_a_classifier_without_its_pooling_layer_keeps_its_padding():
    def loss(model, batch):
        return model(**batch).logits.mean(1)[:, 0].sum()

    stock, ours = pair(small("roberta", "ForSequenceClassification"))
    stock.classifier = ours.classifier = nn.Identity()
    with keeps_its_padding("fastbatch does not know the classifier"):
        assert error_of(stock, ours, batch_of(stock, lengths=LONG), loss, unpadded=False) == 0


def test_a_loss_function_that_needs_all_logits_keeps_them():
    stock, ours = pair(small("llama", "ForCausalLM"), keep_logits=False)
    batch = with_labels(batch_of(stock, lengths=LONG))
    assert ours(**batch).logits is None
    with_z_loss(stock), with_z_loss(ours)
    with keeps_its_padding("fastbatch does not know the loss_function"):
        assert error_of(stock, ours, batch, unpadded=False) == 0
    assert torch.equal(ours(**batch).logits, stock(**batch).logits)


HOOKED = {
    "the backbone": lambda model: model.model,
    "the head's layer": lambda model: model.score,
    "an inner layer": lambda model: model.model.layers[0].mlp,
}


@pytest.mark.parametrize("where", HOOKED)
def test_a_hook_that_takes_values_away_gets_the_stock_ones(where):
    def loss(model, batch):
        seen = []
        with HOOKED[where](model).register_forward_hook(
            lambda _, __, x: seen.append(x if torch.is_tensor(x) else x[0])
        ):
            return model(**batch).loss + seen[-1].mean(1).square().mean()

    stock, ours = pair(small("llama", "ForSequenceClassification"))
    with keeps_its_padding("fastbatch does not know the hook"):
        assert error_of(stock, ours, labelled(stock), loss, unpadded=False) == 0
    assert tokens_of(ours, labelled(stock)) == sum(LONG)


def test_a_hook_that_changes_each_token_by_itself_gains_by_force():
    stock, ours = pair(small("llama"), force=True)
    for model in (stock, ours):
        model.layers[0].mlp.register_forward_hook(lambda _, __, x: x + 1)
    batch = batch_of(stock, lengths=LONG)
    assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5
    assert tokens_of(ours, batch) == sum(LONG)


def test_by_force_a_hook_that_only_counts_sees_the_line_and_no_pass_of_the_check():
    _, ours = pair(small("llama", "ForSequenceClassification"), force=True)
    shapes = []
    ours.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[:2]))
    ours(**labelled(ours))
    assert shapes == [(1, sum(LONG))]


def test_a_forward_that_is_replaced_on_a_layers_class_is_checked_by_force(monkeypatch):
    stock, ours = pair(small("llama", "ForSequenceClassification"), force=True)
    batch, kind = labelled(stock), type(stock.model.layers[0].mlp)
    assert error_of(stock, ours, batch) < 1e-5
    monkeypatch.setattr(kind, "forward", lambda self, x, stock=kind.forward: stock(self, x + x.mean(1, keepdim=True)))
    with keeps_its_padding("its outputs at real tokens depend on the padding"):
        assert error_of(stock, ours, batch, unpadded=False) == 0


def with_first_mlp_around(change, **options):
    model = small("llama", "ForSequenceClassification")
    model.model.layers[0].mlp = Around(model.model.layers[0].mlp, change)
    return pair(model.eval(), **options)


def test_a_layer_that_mixes_rows_only_in_training():
    stock, ours = with_first_mlp_around(lambda layer, x: x + x.flip(0) if layer.training else x)
    with keeps_its_padding("fastbatch does not know the layer Around"):
        assert error_of(stock.train(), ours.train(), labelled(stock), unpadded=False) == 0


def test_a_layer_with_dropout_of_its_own_gains_by_force():
    stock, ours = with_first_mlp_around(lambda layer, x: functional.dropout(x, 0.1, layer.training), force=True)
    assert tokens_of(ours.train(), labelled(stock)) == sum(LONG)
