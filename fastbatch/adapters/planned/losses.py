"""What a trainer's loss is a mean of: by a table for those that we have read, and else by the user's word."""

from dataclasses import dataclass

from torch import nn

from fastbatch.adapters.trainer.profiles import (
    is_of_library,
    is_sentence_trainer,
    losses_of,
    own_steps,
    unknown_methods,
)
from fastbatch.adapters.trainer.upstream import Trainer
from fastbatch.models.known.head_rules import is_changed_head
from fastbatch.models.known.kinds import has_head, is_stock_head, shifts_labels, unwrapped, with_head
from fastbatch.training.weights import LossItems

# How the names of transformers' heads end whose loss is a mean over rows, or else over labels.
_HEADS_BY_ROWS = "ForCTC", "ForTDT"
_HEADS_BY_LABELS = (
    *("Classification", "ForMultipleChoice", "ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration"),
    *("EncoderDecoderModel", "ForSpeechToText", "ForRNNT"),
)
# The losses of sentence-transformers, and torch's inside them, that are a mean over rows.
_LOSSES_BY_ROWS = frozenset(
    {"CosineSimilarityLoss", "TripletLoss", "ContrastiveLoss", "SoftmaxLoss", "MatryoshkaLoss"}
    | {"MSELoss", "MarginMSELoss", "EmbedDistillLoss", "DistillKLDivLoss", "ListNetLoss", "PListMLELoss"}
    | {"BinaryCrossEntropyLoss", "CrossEntropyLoss", "BCEWithLogitsLoss", "KLDivLoss"}
)
# These of DPO sort a batch's rows, or count its tokens.
_DPO_BY_BATCH = "aot", "aot_unpaired", "sft"


@dataclass(frozen=True)
class Loss:
    items: LossItems
    # Whether a part is code that we have not read, and whether the user has then not said what it is a mean of.
    has_own_code: bool
    is_unknown: bool
    # Names a part of a library's by which a row's loss may depend on the other rows in its batch.
    batch_dependence: str
    # Whether it is known to gather through torch.distributed, which needs equally many rows on all ranks.
    gathers_rows: bool


def loss_of(trainer: Trainer, mean: str | None) -> Loss:
    """Looks the trainer's loss up. `mean` is `attach`'s `loss_mean`. An unknown loss counts by its labels."""
    model = with_head(trainer.model)
    by_rows = mean == "rows" if mean else has_head(model, *_HEADS_BY_ROWS)
    sums = has_head(model, "ForCTC") and model.config.ctc_loss_reduction == "sum"
    has_own_code = _has_unknown_code(trainer)
    gathers = any(getattr(loss, "gather_across_devices", False) for loss in losses_of(trainer))
    return Loss(
        LossItems(shifts_labels(model), by_rows, sums),
        has_own_code,
        is_unknown=has_own_code and mean is None,
        batch_dependence="" if mean or has_own_code else _batch_dependence(trainer),
        gathers_rows=gathers and trainer.args.world_size > 1,
    )


def has_own_loss(trainer: Trainer) -> bool:
    """Whether the user wrote a part of the loss outside the model."""
    parts = filter(callable, [trainer.compute_loss_func, *losses_of(trainer)])  # Older TRL has a string there.
    return not all(map(is_of_library, parts)) or any("loss" in name for name in unknown_methods(trainer))


def _has_unknown_code(trainer: Trainer) -> bool:
    head = unwrapped(trainer.model)
    has_own_head = not is_sentence_trainer(trainer) and (not is_stock_head(head) or is_changed_head(head))
    return has_own_head or own_steps(trainer) is not None or has_own_loss(trainer)


def _batch_dependence(trainer: Trainer) -> str:
    if is_sentence_trainer(trainer):
        return next((type(loss).__name__ for loss in losses_of(trainer) if not _is_mean_over_rows(loss)), "")
    head = unwrapped(trainer.model)
    if not has_head(head, *_HEADS_BY_ROWS, *_HEADS_BY_LABELS):
        return type(head).__name__
    if getattr(head.config, "output_router_logits", False) or getattr(trainer, "aux_loss_enabled", False):
        return "a router's loss"
    return next((f'loss_type="{name}"' for name in getattr(trainer, "loss_types", ()) if name in _DPO_BY_BATCH), "")


def _is_mean_over_rows(loss: nn.Module) -> bool:
    has_class_weights = getattr(loss, "weight", None) is not None
    return not has_class_weights and any(kind.__name__ in _LOSSES_BY_ROWS for kind in type(loss).__mro__)
