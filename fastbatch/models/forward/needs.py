"""What a caller tells a model, and a head its backbone: who reads the outputs, and which places."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from fastbatch._core.arguments import Array, one_of
from fastbatch.models.layout.line import HostMask, to_host

if TYPE_CHECKING:
    from fastbatch.models.forward.step import Step

ANY_CODE = "the code that gets its outputs"
Fetched = tuple[tuple[torch.Tensor, Array], ...]


@dataclass(frozen=True)
class Options:
    """What the user gave `unpad`. Pickles store these by name."""

    method: str = "auto"
    keep_logits: bool = True
    share_prefixes: bool = True
    force: bool = False
    cuda_graphs: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            one_of(name, value, *("auto", "flat", "groups", "off") if name == "method" else (True, False))


@dataclass(frozen=True)
class Caller:
    """The code that gets a model's outputs."""

    # What is unknown of it, or nothing; and whether the user could do anything about that.
    unknown: str = ANY_CODE
    is_worth_a_warning: bool = True
    is_trainer: bool = False
    takes_loss_only: bool = False
    # The labels by which it reads the logits, if the head is not given them.
    labels: torch.Tensor | None = None
    # What the user gave `attach`.
    force: bool = False
    cuda_graphs: bool = False
    # The micro-batches that a trainer is about to run.
    step: "Step | None" = None


@dataclass(frozen=True)
class Needs:
    """What is read of one call of a backbone."""

    # The unknown code that gets an output for each place, or nothing. It may get it unpadded if it `is_admitted`.
    unknown: str
    is_admitted: bool = False
    is_worth_a_warning: bool = True
    # The places that the head reads, and what to do if one of those is padding.
    places: HostMask | None = None
    remedy: str = ""
    # Why the head needs the padding in any case.
    refusal: str = ""
    # Whether the user has asked for a cache. None leaves that to the backbone's own arguments.
    wants_cache: bool | None = None
    # The real places of a decoder that is called without a mask.
    implied_mask: torch.Tensor | None = None
    # The head's ids, if the backbone's embeddings follow from those alone.
    ids: torch.Tensor | None = None
    # What the head has already brought to the host.
    fetched: Fetched = ()
    # Makes the head's input of the backbone's output and, if rows share tokens, of each place's token.
    pick: Callable[[Any, Array | None], Any] | None = None


# From a head to its backbones, by their patches.
NEEDS: ContextVar[Mapping[object, Needs] | None] = ContextVar("needs", default=None)


def fetch(tensors: Mapping[str, torch.Tensor], fetched: Fetched = ()) -> dict[str, Array]:
    """Brings tensors to the host, with one wait for the device, or with none if all are among those `fetched`."""
    known = {id(tensor): array for tensor, array in fetched}
    if missing := [tensor for tensor in tensors.values() if id(tensor) not in known]:
        known.update(zip(map(id, missing), to_host(*missing), strict=True))
    return {name: known[id(tensor)] for name, tensor in tensors.items()}
