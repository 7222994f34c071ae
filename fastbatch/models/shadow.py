"""A tensor with a shadow, which differs from it only in what came from padded places.

Each torch call runs on both. Where they give the same, the result is a plain tensor again: the padding was masked.
A difference that becomes one number, is written into another tensor or leaves torch has been read.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, Protocol, cast

import torch
from torch import nn

from fastbatch.models import upstream
from fastbatch.models.call import Arguments
from fastbatch.models.compiling import uncompiled
from fastbatch.models.upstream import Forward

# Calls that say nothing of a tensor's values, or only show them to a person. So do all attributes but the views.
_BLIND = {"size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "element_size", "dim_order"}
_BLIND |= {"register_hook", "retain_grad", "requires_grad_", "record_stream", "__len__", "__set__", "__repr__"}
_VIEWS = {"T", "mT", "H", "mH", "data", "real", "imag", "__cuda_array_interface__"}
_CASTS = {"float", "half", "bfloat16", "to", "cpu", "detach", "clone", "contiguous"}
# Calls that must not run twice.
_ACTIONS = {"backward", "grad", "__reduce_ex__", "__deepcopy__", "share_memory_"}
_COLLECTIVES = "torch.distributed", "torch._ops.c10d", "torch._ops._c10d"
# A kernel may add in another order each time.
_ROUNDING = 1e-6


class Witness(Protocol):
    """Is told what becomes of a tensor."""

    @property
    def is_decided(self) -> bool: ...

    def was_used(self, tensor: torch.Tensor) -> None: ...

    def was_made(self, tensor: torch.Tensor) -> None:
        """It is the one result of a call, and has a shadow."""

    def was_masked(self) -> None: ...

    def was_read(self, how: str) -> None: ...


class Shadowed(torch.Tensor):
    witnesses: frozenset[Witness]
    # Or how to make it from the tensor, which most logits never need.
    shadow: torch.Tensor | Callable[[torch.Tensor], torch.Tensor]

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, function: Forward, types: Iterable[type], args: Sequence[object] = (), kwargs: Arguments | None = None
    ) -> Any:
        with upstream.subclasses_as_tensors():
            call = _TorchCall(function, args, kwargs or {})
            if not call.witnesses or is_blind(function) or upstream.is_in_backward():
                return call.run()
            call.note_use()
            if call.is_cast_of_unused():
                return call.run_cast()
            if call.name not in _ACTIONS and not str(getattr(function, "__module__", "")).startswith(_COLLECTIVES):
                return call.run_with_shadow()
            call.report_reading()
            return call.run()


upstream.keep_out_of_graphs(Shadowed)


def shadowed(tensor: torch.Tensor, shadow: torch.Tensor | Forward, *witnesses: Witness) -> torch.Tensor:
    """Changes the tensor's class in place. A view would forbid some of what autograd allows the tensor itself."""
    tensor.__class__ = Shadowed
    vars(tensor).update(shadow=shadow, witnesses=frozenset(witnesses))
    return tensor


def is_blind(function: Forward) -> bool:
    """Whether a torch call makes no use of a tensor's values."""
    name = _name_of(function)
    if getattr(function, "__name__", "") == "__get__":
        return name not in _VIEWS
    return name.startswith(("new_", "is_")) or name.endswith("_like") or name in _BLIND


def _name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


def _make_plain(tensor: torch.Tensor) -> None:
    if isinstance(tensor, Shadowed):
        del tensor.shadow, tensor.witnesses
        cast(Any, tensor).__class__ = torch.Tensor


class _TorchCall:
    def __init__(self, function: Any, args: Sequence[object], kwargs: Arguments) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self._leaves, self._form = upstream.flatten((args, kwargs))
        self._shadowed = [leaf for leaf in self._leaves if isinstance(leaf, Shadowed)]
        self.witnesses = {witness for x in self._shadowed for witness in x.witnesses if not witness.is_decided}
        self.name = _name_of(function)

    def run(self) -> Any:
        if self.name not in ("__repr__", "__format__", "__reduce_ex__", "__deepcopy__"):
            return self._function(*self._args, **self._kwargs)
        return self._run_on([x.as_subclass(torch.Tensor) if isinstance(x, Shadowed) else x for x in self._leaves])

    def note_use(self) -> None:
        for witness, tensor in product(self.witnesses, self._shadowed):
            witness.was_used(tensor)

    def is_cast_of_unused(self) -> bool:
        first, *others = self._shadowed
        return self.name in _CASTS and not others and first is self._leaves[0] and callable(first.shadow)

    def run_cast(self) -> torch.Tensor:
        """Wrappers cast all logits, whether or not anyone wants them. That needs no shadow yet."""
        return shadowed(self.run(), self._shadowed[0].shadow, *self.witnesses)

    def _run_on(self, leaves: list[Any]) -> Any:
        args, kwargs = upstream.unflatten(leaves, self._form)
        return self._function(*args, **kwargs)

    def report_reading(self) -> None:
        """Also where the tensor is a view of one that has been masked in place since."""
        if not all(_same(tensor, _shadow_of(tensor)) for tensor in self._shadowed):
            self._report()

    def _report(self) -> None:
        for witness in self.witnesses:
            if not witness.is_decided:
                witness.was_read(f"{self.name}()")

    def run_with_shadow(self) -> Any:
        try:
            with _aside(self._shadowed[0].device):
                stand_ins = [_stand_in(leaf, is_first=not i) for i, leaf in enumerate(self._leaves)]
                shadows = upstream.flatten(self._run_on(stand_ins))[0]
        except torch.OutOfMemoryError:
            return self.run()  # A look must not end a run that fits without it. The gradient is still watched.
        except Exception:
            result = self.run()  # If the call itself is at fault, this says so.
            self._report()
            return result
        result = self.run()
        results = upstream.flatten(result)[0]
        if self.name == "__setitem__":
            results, shadows = self._leaves[:1], stand_ins[:1]
        copied = [
            (x, y) for x, y in zip(self._leaves, stand_ins, strict=True) if type(x) is torch.Tensor and x is not y
        ]
        if any(not (x is None or isinstance(x, torch.Tensor)) for x in results):
            self.report_reading()
        elif len(results) != len(shadows) or not all(_same(*pair) for pair in copied):
            self._report()
        else:
            for number, (tensor, shadow) in enumerate(zip(results, shadows, strict=True)):
                if tensor is not None:
                    self._follow(tensor, shadow, number)
        return self._handed_out(result)

    def _handed_out(self, result: Any) -> Any:
        if isinstance(result, Shadowed):
            for witness in self.witnesses:
                witness.was_made(result)
        elif type(result) is torch.Tensor and not result.requires_grad and upstream.is_view_of(result, Shadowed):
            return result.detach()  # A masked view would keep its base alive, which would then count as held.
        return result

    def _follow(self, tensor: torch.Tensor, shadow: torch.Tensor, number: int) -> None:
        if _same(tensor, shadow) and _same(tensor, shadow := self._past_zero_weights(tensor, number)):
            _make_plain(tensor)
            for witness in self.witnesses:
                witness.was_masked()
        elif tensor.shape != shadow.shape or tensor.numel() == 1 or type(tensor) not in (torch.Tensor, Shadowed):
            self._report()
        else:
            with _aside(tensor.device):
                if not shadow.isfinite().all():  # A mask's zeros would not clear these.
                    shadow = shadow.where(shadow.isfinite() | ~tensor.isfinite(), tensor + 1)
            shadowed(tensor, shadow, *self.witnesses)

    def _past_zero_weights(self, tensor: torch.Tensor, number: int) -> torch.Tensor:
        """A trained weight of zeros hides a difference that its gradient has. Gives a shadow that shows it."""
        zeros = {id(x): x for x in self._leaves if _is_trained(x) and not x.any()}
        if not zeros or any(tensor is leaf for leaf in self._leaves):
            return tensor
        generator = torch.Generator().manual_seed(0)
        noise = {key: torch.randn(x.shape, generator=generator).to(x) for key, x in zeros.items()}
        outcomes = []
        for leaves in (self._leaves, [_shadow_of(x) if isinstance(x, Shadowed) else x for x in self._leaves]):
            with _aside(self._shadowed[0].device), torch.no_grad():
                outcomes.append(upstream.flatten(self._run_on([noise.get(id(x), x) for x in leaves]))[0][number])
        difference: torch.Tensor = outcomes[1] - outcomes[0]
        return tensor.detach() + difference


@contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    """For a shadow's call. It keeps the random state, and has gradients as the real one does but saves nothing."""
    saves_nothing = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type), saves_nothing:
        yield


def _shadow_of(tensor: Shadowed) -> torch.Tensor:
    if all(witness.is_decided for witness in tensor.witnesses):
        return tensor.as_subclass(torch.Tensor).clone()
    if not isinstance(tensor.shadow, torch.Tensor):
        with _aside(tensor.device):
            tensor.shadow = tensor.shadow(tensor)
    return tensor.shadow


def _stand_in(leaf: Any, is_first: bool) -> Any:
    """What the shadow's call gets. That may write to its arguments, so it gets copies of all but the weights."""
    if isinstance(leaf, Shadowed):
        return _shadow_of(leaf)
    if isinstance(leaf, torch.Generator):
        return leaf.clone_state()
    may_be_written = type(leaf) is torch.Tensor or (is_first and type(leaf) is nn.Parameter)
    if not may_be_written or leaf.layout != torch.strided or 0 in leaf.stride():
        return leaf
    # With the same strides, so that it meets the same kernel.
    return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=leaf.device).copy_(leaf)


def _is_trained(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and not isinstance(leaf, Shadowed) and leaf.requires_grad


@torch.no_grad()
def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a is b or a.shape != b.shape:
        return a is b
    return a.equal(b) or (a.is_floating_point() and bool(a.isclose(b, _ROUNDING, 0, equal_nan=True).all()))
