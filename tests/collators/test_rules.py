"""The choice of rules, and that a new one needs nothing but its own code and its name in the list."""

import pickle

import numpy as np

import fastbatch as fb
from fastbatch.collators import padder
from fastbatch.collators.labelling import read_tokens
from fastbatch.collators.rule import Rule

ROWS = [{"input_ids": [5, 6, 7], "tags": [1, 2, 3]}, {"input_ids": [8], "tags": [4]}]


def with_tags(monkeypatch):
    settled = []

    class Tags(Rule):
        def settle(self):
            self.pad = -7
            settled.append(self.names)

        def measure(self, columns, draft):
            draft.add(self.name, self.per_token(columns, draft), draft.width, self.pad)

        def per_token(self, columns, draft):
            return read_tokens(columns[self.name], self.name, draft.rows)

    monkeypatch.setitem(padder.RULES, "tags", Tags)
    return settled


def test_a_new_rule_serves_padding_and_packing(monkeypatch):
    with_tags(monkeypatch)
    assert fb.CausalLMCollator(pad_token_id=0, padding_side="left")(ROWS)["tags"].tolist() == [[1, 2, 3], [-7, -7, 4]]
    assert fb.PackingCollator(capacity=5)(ROWS)["tags"].tolist() == [[1, 2, 3, 4, -7]]


def test_rules_are_chosen_once_for_a_set_of_columns_and_never_pickled(monkeypatch):
    settled, collator = with_tags(monkeypatch), fb.Collator(pad_token_id=0)
    unused = pickle.dumps(collator)
    for rows in (ROWS, ROWS[:1], [ROWS[0] | {"label": 1}], ROWS):
        collator(rows)
    assert settled == [("input_ids", "tags"), ("input_ids", "tags", "label")]
    assert pickle.dumps(collator) == unused


def test_a_batch_does_not_depend_on_those_before_it():
    collator = fb.Collator(pad_token_id=0)
    assert collator([{"extra": None}])["extra"] == [None]
    assert collator([{"extra": [1]}, {"extra": []}])["extra"].tolist() == [[1], [0]]
    assert collator([{"extra": 0.5}])["extra"].tolist() == [0.5]


def test_a_rules_pad_value_serves_lists_and_arrays(monkeypatch):
    class Boxes(Rule):
        def settle(self):
            super().settle()
            self.pad = -7

    monkeypatch.setitem(padder.RULES, "boxes", Boxes)
    for form in (list, np.array):
        assert fb.Collator()([{"boxes": form([[1]])}, {"boxes": form([[2], [3]])}])["boxes"][0].tolist() == [[1], [-7]]
