"""Watching whether code reads a backbone's outputs at padded places, which unpadding does not compute.

The first passes of each caller are stock passes, so that a reader gets the stock numbers and is found by them.
Later looks run unpadded and come ever more rarely. A reader that one of those finds is an error.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fastbatch.common.nested import mapped
from fastbatch.models.layout import HostMask, select, to_device
from fastbatch.models.shadow import shadowed
from fastbatch.models.view import View

# A round of looks covers one step. Without a backward pass to end it, that is taken to be two passes, as of a query
# and a document. Outputs that are held for later keep it open.
_FEWEST_LOOKS, _MOST_LOOKS = 2, 8
# The passes between two rounds grow by this many each time.
_GAP_GROWTH = 3
_PASSES_BEFORE_A_WARNING = 32
_HOW_TO_MASK = "To unpad it, mask those places before the values are pooled, stored or turned into arrays or lists"


class Caller(NamedTuple):
    """Calls that differ in this may well go to other code, or show what others could not."""

    training: bool
    has_gradients: bool
    pads_left: bool
    pads_right: bool
    arguments: object


class Watch:
    """On the outputs that go to one caller."""

    def __init__(self, name: str, caller: Caller, warn: Callable[[str], None]) -> None:
        self._name, self._caller, self._warn = name, caller, warn
        self.has_reader = False
        # What the present round has seen.
        self.has_seen_backward = self.has_seen_masking = False
        self._round: list[weakref.ref[Look]] = []
        # Results that have pooled padded places, and that no torch call has taken up since.
        self.dead_ends: list[weakref.ref[torch.Tensor]] = []
        self._stock_passes = 0
        # Unpadded passes: all so far, and those up to the end of the last round that found nothing.
        self.unpadded_passes = self.clean_passes = 0
        self._is_first_round, self._gap = True, 0

    def next_look(self, padded: HostMask) -> "Look | None":
        """Counts a pass. None if it runs unpadded, and nobody looks."""
        if self._round and self._round_is_over():
            if self.dead_ends:  # `torch.tensor` and assigning to `data` take a tensor without a call that we see.
                self.found_reader("a pooled result", self.clean_passes)
                return None
            # Outputs that nobody has used show nothing, so the next pass is looked at as well.
            self._gap += _GAP_GROWTH * (self.has_seen_backward or self.has_seen_masking)
            self._round, self.clean_passes, self._is_first_round = [], self.unpadded_passes, False
            self.has_seen_backward = self.has_seen_masking = False
        is_stock = self._is_first_round
        self._stock_passes += is_stock
        self.unpadded_passes += not is_stock
        if self._stock_passes == _PASSES_BEFORE_A_WARNING:
            self._warn(f"{self._name} keeps its padding while its first outputs are held, and may yet be read there.")
        if not is_stock and self.unpadded_passes <= self.clean_passes + self._gap:
            return None
        look = Look(self, padded, is_stock)
        self._round.append(weakref.ref(look))
        return look

    def _round_is_over(self) -> bool:
        if not self._is_first_round and len(self._round) >= _MOST_LOOKS:
            return True
        looks = [reference() for reference in self._round]
        is_open = any(look is not None and not look.is_settled for look in looks[:_FEWEST_LOOKS])
        are_collected = self._is_first_round and all(look is not None and look.is_held for look in looks)
        return not (is_open or are_collected) and (self.has_seen_backward or len(self._round) >= _FEWEST_LOOKS)

    def found_reader(self, how: str, clean_passes: int) -> None:
        self.has_reader, touched = True, self.unpadded_passes - clean_passes
        if touched:
            raise RuntimeError(
                f"Code has begun to read {self._name}'s outputs at padded places (seen in {how}), which fb.unpad does "
                f"not compute. It may have touched the last {touched:,} steps, counting each forward pass as one, or "
                f"any of the {self.unpadded_passes:,} unpadded ones if it runs only now and then. Go back to before "
                f'them. {_HOW_TO_MASK}, or call fb.unpad(model, method="off"), after any fb.attach.'
            )
        caller = self._caller
        where = (" on the left" if caller.pads_left else "") + ("" if caller.has_gradients else " without gradients")
        self._warn(
            f"{self._name} keeps its padding{where}, because code reads its outputs at padded places (seen in {how}), "
            f"as a pooling without the mask does, or a copy of all its logits. {_HOW_TO_MASK}."
        )


class Look:
    """At one pass. It lives as long as a watched tensor, or the pass's graph, does."""

    def __init__(self, watch: Watch, padded: HostMask, is_stock: bool) -> None:
        self._watch, self._padded, self._clean_passes = watch, padded, watch.clean_passes
        self.is_stock = is_stock
        # Whether the pass's step is over: by its backward pass, or without one as soon as its outputs were masked.
        self.is_settled = self._has_gradients = False
        self._witness: Callable[[], object] = lambda: None

    @property
    def is_held(self) -> bool:
        """Whether a watched tensor is alive, and not just the graph."""
        return self._witness() is not None

    @property
    def is_decided(self) -> bool:
        return self._watch.has_reader

    def do_without_stock(self) -> None:
        self.is_stock = False
        self._watch.unpadded_passes += 1

    def was_masked(self) -> None:
        self._watch.has_seen_masking = True
        self.is_settled |= not self._has_gradients

    def was_used(self, tensor: torch.Tensor) -> None:
        self._watch.dead_ends = [end for end in self._watch.dead_ends if end() is not tensor]

    def was_made(self, tensor: torch.Tensor) -> None:
        if {self._padded.shape[1], self._padded.size}.isdisjoint(tensor.shape):
            self._watch.dead_ends.append(weakref.ref(tensor))

    def was_read(self, how: str) -> None:
        self._watch.found_reader(how, self._clean_passes)

    def watched(self, output: Any) -> Any:
        """The output, with a shadow on each tensor that has an entry for each place."""
        done: dict[int, torch.Tensor] = {}
        witness: Any = View(self)  # This look, as an object that only the tensors keep alive.
        self._witness = weakref.ref(witness)

        def once(values: torch.Tensor) -> torch.Tensor:
            by_place = values.ndim > 2 and values.shape[:2] == self._padded.shape
            is_flattened = values.ndim == 2 and len(values) == self._padded.size  # As router logits are.
            if id(values) not in done and values.is_floating_point() and (by_place or is_flattened):
                done[id(values)] = shadowed(self._with_hooks(values), self._disturbed, witness)
            return done.get(id(values), values)

        return mapped(output, once)

    def _with_hooks(self, values: torch.Tensor) -> torch.Tensor:
        handed_out = values.view_as(values)
        if values.requires_grad:
            self._has_gradients = True
            values.register_hook(self._end_step)
            handed_out.register_hook(self._look_at_gradient)
        return handed_out

    def _end_step(self, _: torch.Tensor | None) -> None:
        self.is_settled = self._watch.has_seen_backward = True

    def _look_at_gradient(self, gradient: torch.Tensor | None) -> None:
        """For a reader in compiled code of its own, which no shadow gets through. NaN from an overflow is no sign."""
        if gradient is not None and not self.is_decided:
            is_pulled = gradient.reshape(self._padded.size, -1).abs().amax(1) > 0
            if (is_pulled.cpu().numpy() & self._padded.ravel()).any():
                self.was_read("the gradient")

    def _disturbed(self, values: torch.Tensor) -> torch.Tensor:
        """Each padded place gets a random real token's values, doubled and with noise, so that it can win a maximum."""
        generator, padded = torch.Generator().manual_seed(0), to_device(self._padded.ravel(), values.device)
        real = torch.from_numpy((~self._padded).ravel().nonzero()[0])
        by_place = values.reshape(len(padded), -1)
        drawn = select(by_place, real[torch.randint(len(real), padded.shape, generator=generator)])
        noise = torch.randn(by_place.shape[1], generator=generator).to(drawn.device) * drawn[0].float().abs().mean()
        return torch.where(padded[:, None], noise.to(drawn).add(drawn, alpha=2), by_place).view_as(values)
