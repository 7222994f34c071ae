"""Heads and losses, stock and the user's own, on an unpadded backbone."""

import warnings
from functools import partial

import families
import peft
import pytest
import torch
from families import LONG, error_of, expecting, own_loss, pair, passes_of, relative, small, tokens_of, with_labels
from torch.nn.functional import cross_entropy, normalize
from torchcrf import CRF

import fastbatch as fb

pytestmark = pytest.mark.filterwarnings("error:fastbatch")
both_methods = pytest.mark.parametrize("method", ["auto", "groups"])
batch_of = partial(families.batch_of, lengths=LONG)
CLASSES = torch.tensor([0, 1, 2, 2, 1, 2])


def assert_same_and_less_work(stock, ours, batch, loss=own_loss):
    assert error_of(stock, ours, batch, loss) < 1e-5
    computed = [
        sum(map(torch.Size.numel, map(torch.Size, passes_of(m, lambda m=m: loss(m, batch))))) for m in (ours, stock)
    ]
    assert computed[0] < 0.8 * computed[1]


def sparse_labels(batch):
    labels = with_labels(batch)["labels"]
    return batch | {"labels": labels.where(torch.arange(labels.numel()).view_as(labels) % 3 == 1, -100)}


def seq2seq_batch(model):
    return batch_of(model) | {"labels": with_labels(batch_of(model, lengths=(3, 30, 5, 1, 12, 4), seed=1))["labels"]}


@both_methods
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", ["bert", "albert", "gpt2", "llama"])
def test_classification(family, side, method):
    stock, ours = pair(small(family, "ForSequenceClassification", num_labels=3), method=method)
    assert_same_and_less_work(stock, ours, batch_of(stock, side) | {"labels": CLASSES})


@both_methods
def test_token_classification(method):
    stock, ours = pair(small("roberta", "ForTokenClassification", num_labels=64), method=method)
    assert_same_and_less_work(stock, ours, with_labels(batch_of(stock)))


@both_methods
def test_multiple_choice(method):
    stock, ours = pair(small("bert", "ForMultipleChoice"), method=method)
    batch = {name: rows.unflatten(0, (2, 3)) for name, rows in batch_of(stock).items()}

    def loss(model, batch):  # The stock loss of a fresh model has next to no gradient, so rounding would show.
        output = model(**batch, labels=torch.tensor([2, 0]))
        return output.loss + output.logits.sum()

    assert_same_and_less_work(stock, ours, batch, loss)


LANGUAGE_MODELS = [
    *((family, "ForMaskedLM") for family in ("bert", "distilbert", "roberta", "modernbert", "deberta-v2")),
    *((family, "ForCausalLM") for family in ("gpt2", "opt", "llama", "gemma2", "granite", "bloom", "mamba")),
    *((family, "ForSeq2SeqLM") for family in ("t5", "bart", "m2m_100")),
]


@pytest.mark.parametrize("keep_logits", [True, False])
@pytest.mark.parametrize(("family", "head"), LANGUAGE_MODELS)
def test_language_models(family, head, keep_logits):
    if family == "modernbert" and not keep_logits and not families.VERSION_5:
        pytest.skip("it is listed as a head that can skip its logits only from transformers 5 on")
    method = "auto" if family in ("bert", "llama") else "groups"
    stock, ours = pair(small(family, head), method=method, keep_logits=keep_logits)
    batch = seq2seq_batch(stock) if "Seq2Seq" in head else sparse_labels(batch_of(stock))
    assert_same_and_less_work(stock, ours, batch)

    labelled, expected = batch["labels"] != -100, stock(**batch).logits
    (projected,) = passes_of(ours, lambda: ours(**batch), ours.get_output_embeddings())
    if keep_logits:
        assert relative(ours(**batch).logits[labelled], expected[labelled]) < 1e-5
    else:
        assert ours(**batch).logits is None
        assert torch.Size(projected).numel() <= labelled.sum() + 1
        fb.unpad(ours, method=method, keep_logits=False, force=True)  # Or the next two calls would keep their padding.
        assert ours.eval()(**batch).logits.shape == expected.shape
        unlabelled = batch | {
            "labels": None,
            **({"decoder_input_ids": batch["labels"].abs() % 9} if "2" in head else {}),
        }
        assert ours.train()(**unlabelled).logits.shape == expected.shape


def test_the_decoder_of_an_encoder_decoder_skips_its_padding_too():
    ours = fb.unpad(small("t5", "ForSeq2SeqLM"), method="groups")
    batch = seq2seq_batch(ours)
    assert tokens_of(ours, batch, ours.decoder.final_layer_norm) < 0.7 * batch["labels"].numel()


def test_without_logits_a_sum_is_still_divided_by_the_steps_labels():
    stock, ours = pair(small("llama", "ForCausalLM"), keep_logits=False)
    assert error_of(stock, ours, with_labels(batch_of(stock)) | {"num_items_in_batch": torch.tensor(500)}) < 1e-5


def test_without_logits_a_batch_without_labels_still_reaches_every_weight():
    """DDP waits for each weight's gradient."""
    ours = fb.unpad(small("llama", "ForCausalLM"), keep_logits=False)
    batch = batch_of(ours)
    with expecting(ours):
        loss = ours(**batch, labels=torch.full_like(batch["input_ids"], -100), num_items_in_batch=torch.tensor(5)).loss
    loss.backward()
    assert loss == 0
    assert all(weight.grad is not None and not weight.grad.any() for weight in ours.parameters())


@both_methods
@pytest.mark.parametrize("keep_logits", [True, False])
def test_the_auxiliary_loss_of_a_mixture_of_experts(method, keep_logits):
    model = small("mixtral", "ForCausalLM", output_router_logits=True, router_aux_loss_coef=1.0)
    stock, ours = pair(model, method=method, keep_logits=keep_logits)
    assert_same_and_less_work(stock, ours, with_labels(batch_of(stock)))


ADAPTERS = {
    "lora": lambda: peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@both_methods
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("unpad_first", [False, True])
def test_peft(adapter, method, unpad_first):
    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, ADAPTERS[adapter]())

    stock, model = adapted(small("llama", "ForCausalLM")), small("llama", "ForCausalLM")
    options = {"method": method, "keep_logits": False}
    ours = adapted(fb.unpad(model, **options)) if unpad_first else fb.unpad(adapted(model), **options)
    batch = with_labels(batch_of(stock))
    assert_same_and_less_work(stock, ours, batch)
    assert ours(**batch).logits is None


@both_methods
def test_a_class_weighted_loss(method):
    stock, ours = pair(small("bert", "ForSequenceClassification", num_labels=3), method=method)

    def loss(model, batch):
        return cross_entropy(model(**batch).logits, CLASSES, weight=torch.tensor([9.0, 1.0, 0.1]))

    assert_same_and_less_work(stock, ours, batch_of(stock), loss)


@both_methods
@pytest.mark.parametrize("checkpointing", [None, True, False], ids=["plain", "reentrant", "not reentrant"])
def test_a_contrastive_loss_with_two_passes_before_one_backward(method, checkpointing):
    model = small("bert")
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    stock, ours = pair(model, method=method)

    def loss(model, pairs):
        sums = ((model(**batch)[0] * batch["attention_mask"][..., None]).sum(1) for batch in pairs)
        queries, answers = map(normalize, sums)
        return cross_entropy(queries @ answers.T * 20, torch.arange(len(queries)))

    pairs = batch_of(stock), batch_of(stock, lengths=(5, 30, 7, 7, 18, 2), seed=1)
    assert_same_and_less_work(stock, ours, pairs, loss)


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = small("bert")
        self.scores, self.crf = torch.nn.Linear(32, 5), CRF(5, batch_first=True)

    def forward(self, input_ids, attention_mask):
        scores = self.scores(self.encoder(input_ids, attention_mask)[0])
        return -self.crf(scores, input_ids % 5, attention_mask.bool())


@both_methods
def test_a_crf_in_the_users_own_module(method):
    stock, ours = pair(Tagger(), method=method, force=True)
    assert_same_and_less_work(stock, ours, batch_of(stock.encoder), lambda model, batch: model(**batch))


ANSWERS = {"start_positions": torch.tensor([5, 1, 0, 0, 2, 99]), "end_positions": torch.tensor([9, 3, 12, 1, 2, 99])}


def test_question_answering_keeps_its_padding_and_its_gradient():
    with pytest.warns(UserWarning, match='softmax reads padded places.*method="flat"'):
        stock, ours = pair(small("bert", "ForQuestionAnswering"))
    assert error_of(stock, ours, batch_of(stock) | ANSWERS, unpadded=False) == 0


def test_question_answering_by_a_named_method_has_each_rows_loss_alone():
    with pytest.warns(UserWarning, match="leaves padded places out of its softmax"):
        stock, ours = pair(small("bert", "ForQuestionAnswering"), method="groups")

    def loss(model, batch):
        if model is ours:
            return model(**batch).loss
        rows = [{name: batch[name][i : i + 1] for name in ("input_ids", *ANSWERS)} for i in range(5)]
        lengths = batch["attention_mask"].sum(1)
        return (
            sum(
                model(**row | {"input_ids": row["input_ids"][:, :n]}).loss
                for row, n in zip(rows, lengths, strict=False)
            )
            / 5
        )

    assert error_of(stock, ours, batch_of(stock) | ANSWERS, loss) < 1e-5


FIRST_TOKEN = "albert bert camembert deberta-v2 distilbert electra esm modernbert mpnet roberta xlm-roberta"
LAST_TOKEN = "bloom falcon gpt2 gpt_neox opt llama"


@pytest.mark.parametrize("family", [*FIRST_TOKEN.split(), *LAST_TOKEN.split()])
def test_a_known_classifier_gains_from_its_first_batch_and_its_rule_holds_for_every_batch(family):
    stock, ours = pair(small(family, "ForSequenceClassification", num_labels=3))
    right, left = (batch_of(stock, side) | {"labels": CLASSES} for side in ("right", "left"))
    assert sum(torch.Size(shape).numel() for shape in passes_of(ours, lambda: ours(**right))) < 0.6 * 6 * 150
    with_other_pads = right | {"input_ids": right["input_ids"].where(right["attention_mask"].bool(), 9)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fastbatch: .* whose loss reads a padded place")
        assert error_of(stock, ours, right) < 1e-5
        assert max(error_of(stock, ours, batch, unpadded=None) for batch in (left, with_other_pads)) < 1e-5


@pytest.mark.parametrize("keep_logits", [True, False])
@pytest.mark.parametrize("side", ["right", "left"])
def test_labels_that_a_padded_place_predicts_keep_the_stock_gradient_in_any_batch(side, keep_logits):
    stock, ours = pair(small("gpt2", "ForCausalLM"), keep_logits=keep_logits)
    batch = with_labels(batch_of(stock, side))
    unread = batch | {"labels": batch["labels"].where(batch["attention_mask"].cumsum(1) > 1, -100)}
    assert_same_and_less_work(stock, ours, unread)
    read = batch if side == "left" else batch | {"labels": batch["input_ids"]}
    with pytest.warns(UserWarning, match="batches whose loss reads a padded place"):
        assert error_of(stock, ours, read, unpadded=False) < 1e-5


def test_logits_are_skipped_without_an_attention_mask_too():
    stock, ours = pair(small("llama", "ForCausalLM"), keep_logits=False)
    batch = sparse_labels(batch_of(stock, lengths=(9, 9))) | {"attention_mask": None}
    assert error_of(stock, ours, batch, unpadded=False) < 1e-5
    assert passes_of(ours, lambda: ours(**batch), ours.lm_head) == [(1, 7)]
