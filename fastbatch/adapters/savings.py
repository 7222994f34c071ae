"""What unpadding has saved, as counted in a model's real passes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import nn

from fastbatch.models.forward.plan import Kept
from fastbatch.models.unpad import unpadded_backbones
from fastbatch.reporting.advice import counted, wrong_object


@dataclass(frozen=True)
class Savings:
    """It prints as a sentence."""

    # The tokens of the padded batches, those that were computed, and the real ones that repeated a prefix.
    padded: int = 0
    computed: int = 0
    shared: int = 0
    # The places for which a head made no logits of their own.
    skipped_logits: int = 0
    # An encoder's and its decoder's count as one.
    passes: int = 0
    passes_with_gradients: int = 0
    # The reason, if most tokens were in batches that kept their padding.
    kept: Kept | None = field(default=None, repr=False)

    def __str__(self) -> str:
        kept = f"; it kept its padding{self.kept}" if self.kept else ""
        return f"In {counted(self.passes, 'pass')}, the model {in_words(self)}{kept}"


def savings(model: nn.Module) -> Savings:
    """Gives the tokens, logits and passes of a model since `unpad` was called on it, and what was saved of them."""
    if not isinstance(model, nn.Module):
        raise wrong_object("savings", "a torch.nn.Module", model)
    if not (backbones := unpadded_backbones(model)):
        raise ValueError("This model is not unpadded. Call fb.unpad(model) first. fb.attach logs what it saves.")
    return savings_of([backbone.counts for backbone in backbones])


def savings_of(counts: Sequence[Counter[object]]) -> Savings:
    """Adds up the counts of a model's backbones."""
    total = sum(counts, Counter[object]())
    kept = Counter({reason: tokens for reason, tokens in total.items() if isinstance(reason, Kept)})
    return Savings(
        padded=total["padded"],
        computed=total["computed"],
        shared=total["shared"],
        skipped_logits=total["skipped_logits"],
        passes=max((own["passes"] for own in counts), default=0),
        passes_with_gradients=max((own["passes_with_gradients"] for own in counts), default=0),
        kept=kept.most_common(1)[0][0] if 2 * kept.total() > total["padded"] else None,
    )


def in_words(saved: Savings) -> str:
    share = 1 - saved.computed / saved.padded if saved.padded else 0
    change = f"{share:.1%} fewer" if share >= 0 else f"{-share:.1%} more, with the filler of joined or replayed passes"
    shared = f" ({saved.shared:,} were repeats of a prefix)" if saved.shared else ""
    logits = f", and skipped the logits of {saved.skipped_logits:,} places" if saved.skipped_logits else ""
    return f"computed {saved.computed:,} tokens for {saved.padded:,} padded ones, {change}{shared}{logits}"
