"""Padding a batch's columns, each by its rule."""

import re

from fastbatch.collators.batch import Batch, Draft
from fastbatch.collators.media import Audio, Images
from fastbatch.collators.rule import Rule
from fastbatch.collators.settings import Settings
from fastbatch.collators.text import Aligned, Labels, Tokens
from fastbatch.collators.values import Values
from fastbatch.table.row_source import Columns

# A column has the rule of the first pattern that its name matches, or else `Values`.
RULES: dict[str, type[Rule]] = {
    "input_ids": Tokens,
    "attention_mask|token_type_ids|special_tokens_mask|position_ids": Aligned,
    "labels|label|label_ids": Labels,
    "input_values|input_features": Audio,
    "pixel_values": Images,
}


class Padder:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._chosen: dict[tuple[str, ...], list[Rule]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Padder, (self.settings,)

    def pad(self, columns: Columns, draft: Draft) -> Batch:
        names = tuple(columns)
        for rule in self._chosen.get(names) or self.rules_for(names):
            rule.measure(columns, draft)
        return draft.filled(self.settings.as_torch)

    def rules_for(self, names: tuple[str, ...]) -> list[Rule]:
        if names not in self._chosen:
            rules = [_kind_of(str(name))(name, names, self) for name in names]
            taken = {name for rule in rules for name in rule.companions}
            self._chosen[names] = sorted((rule for rule in rules if rule.name not in taken), key=lambda rule: rule.turn)
        return self._chosen[names]


def _kind_of(name: str) -> type[Rule]:
    return next((kind for pattern, kind in RULES.items() if re.fullmatch(pattern, name)), Values)
