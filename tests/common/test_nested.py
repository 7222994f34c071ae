from collections import namedtuple
from types import MappingProxyType

import numpy as np
import torch
from transformers import BatchEncoding
from transformers.modeling_outputs import BaseModelOutput

from fastbatch.common.nested import mapped, merged, tensors_in

Pair = namedtuple("Pair", "first second")


def test_a_mapped_value_keeps_its_kinds_and_leaves_the_given_one_alone():
    one = torch.ones(2)
    given = [BatchEncoding({"ids": one, "text": ["a"]}), Pair(one, None), BaseModelOutput(one, (one,)), one.sort()]
    doubled = mapped(given, lambda tensor: 2 * tensor)
    assert [*map(type, doubled)] == [*map(type, given)]
    for (name, after), (earlier_name, before) in zip(tensors_in(doubled), tensors_in(given), strict=True):
        assert name == earlier_name and torch.equal(after, 2 * before)
    assert (doubled[0]["text"], one.tolist()) == (["a"], [1, 1])
    assert mapped(MappingProxyType({3: np.ones(1), 4: one}), np.negative, np.ndarray) == {3: -1, 4: one}


def test_leaves_are_merged_by_their_place_and_know_their_fields_name():
    values = [{"a": (torch.tensor([n]),), "b": 7} for n in (1, 2)]
    assert merged(values, lambda name, parts: (name, torch.cat(parts).tolist())) == {"a": (("a", [1, 2]),), "b": 7}
