"""Padding a batch's columns, each by its rule."""

import re

from fastbatch.collators.batch import Batch, Draft
from fastbatch.collators.conventions import of_model
from fastbatch.collators.labelling import LOSS_MASKS
from fastbatch.collators.media import Audio, Images, Joined
from fastbatch.collators.rule import Rule
from fastbatch.collators.settings import Settings
from fastbatch.collators.text import Aligned, Boxes, Labels, Marks, Positions, Tokens
from fastbatch.table.media import DETAILS
from fastbatch.table.row_source import Columns

# A column has the rule of the first pattern that its name matches, or else `Rule` itself.
RULES: dict[str, type[Rule]] = {
    "input_ids": Tokens,
    "attention_mask|token_type_ids|special_tokens_mask": Aligned,
    "position_ids": Positions,
    "|".join(["mm_token_type_ids", "cross_attention_mask", *LOSS_MASKS]): Marks,
    "bbox": Boxes,
    "labels|label|label_ids": Labels,
    "input_values|input_features": Audio,
    "pixel_values": Images,
    "|".join(["pixel_values_videos", *DETAILS]): Joined,
}


class Padder:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._chosen: dict[tuple[str, ...], list[Rule]] = {}
        self._nested: dict[str, Padder] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Padder, (self.settings,)

    def pad(self, columns: Columns, draft: Draft) -> Batch:
        names = tuple(columns)
        for rule in self._chosen.get(names) or self.rules_for(names):
            rule.measure(columns, draft)
        return draft.filled(self.settings.as_torch)

    def pad_by_row(self, columns: Columns, draft: Draft) -> Batch:
        """What is left beside tokens that were packed."""
        for rule in self.rules_for(("input_ids", *columns))[1:]:
            rule.measure(columns, draft)
        return draft.filled(self.settings.as_torch)

    def meet(self, model: object) -> None:
        """Takes from a trainer's model what no processor or model has said yet."""
        if (known := self.settings.conventions | of_model(model)) != self.settings.conventions:
            self.settings.conventions = known
            self._chosen.clear()

    def inside(self, name: str) -> "Padder":
        """Gives the padder for a column of dicts, whose columns are not those of the same names outside it."""
        return self._nested.setdefault(name, Padder(self.settings))

    def rules_for(self, names: tuple[str, ...]) -> list[Rule]:
        if names not in self._chosen:
            rules = [_kind_of(str(name))(name, names, self) for name in names]
            taken = {name for rule in rules for name in rule.companions}
            self._chosen[names] = sorted((rule for rule in rules if rule.name not in taken), key=lambda rule: rule.turn)
        return self._chosen[names]


def _kind_of(name: str) -> type[Rule]:
    return next((kind for pattern, kind in RULES.items() if re.fullmatch(pattern, name)), Rule)
