"""Each private name of torch that fingerprints lean on, so that an upgrade which moves one says so."""

import torch

from fastbatch.store import upstream


def test_a_module_keeps_its_weights_buffers_hooks_and_children_where_we_look():
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.register_buffer("unsaved", torch.zeros(1), persistent=False)
    layer.child = torch.nn.ReLU()
    layer.register_forward_pre_hook(print)
    layer.register_forward_hook(repr)
    state, hooks, children = upstream.insides_of(layer)
    assert (set(state), hooks, children) == ({"weight", "unsaved"}, [print, repr], {"child": layer.child})
