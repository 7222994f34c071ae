"""Counting what the host does in a pass, which on a GPU often decides its time."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# On CUDA, each of these waits for the device.
READING = {"cpu", "item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal"}
READING |= {"__contains__", "unique", "masked_select", "allclose"}


class Operators(TorchDispatchMode):
    """Those that are no views, and so launch a kernel. What a kernel calls itself is not seen."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names += [] if operator.is_view else [operator.__name__]
        return operator(*args, **kwargs or {})


class Waits(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in READING
        return function(*args, **kwargs or {})


def attention_shapes(run):
    """Of each call of SDPA: its queries' shape, and whether cuDNN might have taken it."""
    calls = []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                calls.append(
                    (tuple((args[0] if args else kwargs["query"]).shape), torch.backends.cuda.cudnn_sdp_enabled())
                )
            return function(*args, **kwargs or {})

    with Noting():
        run()
    return calls
