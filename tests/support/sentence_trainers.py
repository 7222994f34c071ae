"""The trainers of sentence-transformers over a tiny BERT."""

import copy
import functools
import random
import tempfile

import datasets
import sentence_transformers as st
import torch
import transformers
from sentence_transformers.cross_encoder import losses as cross_losses
from sentence_transformers.sentence_transformer import losses
from trainer_runs import tiny, weights_of
from unpadded_runs import inputs_of, logged_lines

import fastbatch as fb


def texts(count, *columns, seed=0, label=False, distinct=None):
    generator = random.Random(seed)

    def text(row):
        return f"{row % (distinct or count)} " + " ".join(generator.choices("abcd", k=generator.choice([1, 2, 5, 40])))

    rows = [{name: text(row) for name in columns} | ({"label": row % 2 * 1.0} if label else {}) for row in range(count)]
    return datasets.Dataset.from_list([rows[row % (distinct or count)] for row in range(count)])


PAIRS, SCORED = texts(32, "anchor", "positive"), texts(32, "first", "second", label=True)
TRIPLETS = texts(24, "anchor", "positive", "negative", seed=1)
# name: (the rows, the loss of a model)
BI_ENCODERS = {
    "in-batch negatives": (PAIRS, losses.MultipleNegativesRankingLoss),
    "triplets": (TRIPLETS, losses.MultipleNegativesRankingLoss),
    "cached": (PAIRS, lambda model: losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=4)),
    "guided": (PAIRS, lambda model: losses.GISTEmbedLoss(model, copy.deepcopy(model), temperature=0.1)),
    "scored": (SCORED, losses.CosineSimilarityLoss),
    "dict": (
        datasets.DatasetDict(triplets=TRIPLETS, scored=SCORED),
        lambda model: {"triplets": losses.TripletLoss(model), "scored": losses.CosineSimilarityLoss(model)},
    ),
}
CROSS_ENCODERS = {
    "cross": (SCORED, cross_losses.BinaryCrossEntropyLoss),
    "cross, dict": (datasets.DatasetDict(a=SCORED, b=SCORED.take(16)), cross_losses.BinaryCrossEntropyLoss),
    "cross, cached": (
        TRIPLETS,
        lambda model: cross_losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=8),
    ),
}
CASES = BI_ENCODERS | CROSS_ENCODERS


@functools.cache
def saved_model():
    folder = tempfile.TemporaryDirectory()
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    model = tiny("ForSequenceClassification", num_labels=1, vocab_size=len(tokenizer))
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder.name)  # The model's own method saves only on rank 0.
    torch.save(model.state_dict(), f"{folder.name}/pytorch_model.bin")
    tokenizer.save_pretrained(folder.name)
    return folder


def sentence_trainer(folder, case, rows=None, **arguments):
    kind, (own_rows, loss) = "SentenceTransformer" if case in BI_ENCODERS else "CrossEncoder", CASES[case]
    torch.manual_seed(0)
    model = getattr(st, kind)(saved_model().name, device="cpu")
    if case in CROSS_ENCODERS:  # Its update is so small that float32 rounds the stock one by 5e-5.
        model.double()
    defaults = {"per_device_train_batch_size": 8, "optim": "sgd", "learning_rate": 0.01, "max_grad_norm": 0}
    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True, "num_train_epochs": 1}
    args = getattr(st, f"{kind}TrainingArguments")(str(folder), **quiet | defaults | arguments)
    return getattr(st, f"{kind}Trainer")(model, args, copy.deepcopy(rows or own_rows), loss=loss(model))


def run(trainer, **options):
    """The update, the tokens that a layer computed, and the lines logged."""
    before = weights_of(trainer.model)
    with logged_lines() as lines:
        if options:
            fb.attach(trainer, **options)
        layer = trainer.model.transformers_model.base_model.encoder.layer[0].intermediate
        with inputs_of(layer, lambda own, hidden: hidden.shape[:-1].numel() * own.training) as tokens:
            trainer.train()
    return weights_of(trainer.model) - before, sum(tokens), lines
