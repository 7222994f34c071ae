"""Computing a language model's logits only at the places that have a label, and once for a shared token."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import pad

from fastbatch._core.arguments import Array
from fastbatch.collators.settings import IGNORED_LABEL
from fastbatch.common.nested import mapped_by_name
from fastbatch.models.layout.line import HostMask, select, to_device
from fastbatch.planning.prefixes import LEAST_SHARED


def places_read(labelled: HostMask, shifts: bool) -> HostMask:
    """Finds the places whose output is compared with a label."""
    if not shifts:
        return labelled
    places = np.zeros_like(labelled)
    places[:, :-1] = labelled[:, 1:]
    return places


def decoder_inputs(model: Any, labels: torch.Tensor) -> torch.Tensor:
    """Shifts the labels into a decoder's inputs. M2M100 and Blenderbot have no method for that."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return torch.as_tensor(model.prepare_decoder_input_ids_from_labels(labels))
    shifted = pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return shifted.where(shifted != IGNORED_LABEL, model.config.pad_token_id)


def implied_mask(labels: torch.Tensor, decoder_ids: torch.Tensor | None, pad_id: int | None) -> torch.Tensor:
    """Ends each of a decoder's rows at its last label, or at its last input if that is later."""
    used = labels.ne(IGNORED_LABEL)
    if decoder_ids is not None:
        used = used | decoder_ids.to(used.device).ne(IGNORED_LABEL if pad_id is None else pad_id)
    used[:, 0] = True
    return used.flip(1).cumsum(1).flip(1).ne(0).long()


class LabelledOnly:
    """Hands the stock head one line of the labelled places, so that its scaling, capping and loss stay its own."""

    def __init__(self, labels: torch.Tensor, read: HostMask, shifts: bool) -> None:
        self._shape, self._shifts, places = read.shape, shifts, np.flatnonzero(read)
        # One more place, without a label, gives a causal head room to shift and every head a place to run on.
        # It is the first again, which is as sure to be finite as any.
        self.picked = np.append(places, places[:1] if len(places) else 0)
        indices = np.concatenate([self.picked, places + shifts])
        self._places, of_labels = to_device(indices, labels.device).split_with_sizes([len(places) + 1, len(places)])
        self.labels = pad(labels.take(of_labels), (1, 0) if shifts else (0, 1), value=IGNORED_LABEL).unsqueeze(0)

    def pick(self, output: Any, tokens: Array | None) -> Any:
        """Leaves only the labelled places in the backbone's output."""
        hidden = output.last_hidden_state
        if hidden.shape[:2] != self._shape:
            raise ValueError(
                f"The labels have shape {self._shape} and the tokens {tuple(hidden.shape[:2])}. Give each a label."
            )
        output.last_hidden_state = select(hidden.flatten(0, 1), self._places).unsqueeze(0)
        return output

    def finish(self, output: Any) -> Any:
        """Drops the logits. What else has an entry for each label, such as TRL's log-probabilities, goes back."""

        def put_back(name: str, values: torch.Tensor) -> torch.Tensor:
            if "hidden_state" in name or not self._shifts or values.shape[:2] != (1, len(self._places) - 1):
                return values
            zeros: torch.Tensor = values.new_zeros(self._shape[0] * self._shape[1], *values.shape[2:])
            by_place = zeros.index_copy(0, self._places[:-1].to(values.device), values[0])
            return by_place.view(*self._shape, *values.shape[2:])[:, :-1]

        return type(output)(**mapped_by_name({name: x for name, x in output.items() if name != "logits"}, put_back))


class OnceForEachToken:
    """Stands in for the projection onto the vocabulary, for one call. `only` is set if it gets only labelled places."""

    def __init__(self, projection: nn.Module, only: LabelledOnly | None, count: Callable[[int], None]) -> None:
        self._projection, self._only, self._count_skipped = projection, only, count
        self._tokens: Array | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_projection"], name)

    def pick(self, output: Any, tokens: Array | None) -> Any:
        """Notes which places of the backbone's output are one token."""
        if self._only is None:
            self._tokens = tokens
            return output
        self._tokens = None if tokens is None else tokens.take(self._only.picked)[None]
        return self._only.pick(output, tokens)

    def __call__(self, hidden: torch.Tensor) -> Any:
        if (tokens := self._tokens) is None or hidden.shape[:-1] != tokens.shape:
            return self._projection(hidden)
        _, first, back = np.unique(tokens.ravel(), return_index=True, return_inverse=True)
        if 1 - len(first) / tokens.size < LEAST_SHARED:
            return self._projection(hidden)
        self._count_skipped(tokens.size - len(first))
        once, copies = to_device(np.append(first, back), hidden.device).split_with_sizes([len(first), len(back)])
        return select(self._projection(select(hidden.flatten(0, 1), once)), copies.view(tokens.shape))
