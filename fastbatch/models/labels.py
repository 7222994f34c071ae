"""What a stock head's labels say: which outputs the loss reads, and how to compute those alone."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from fastbatch.collators.settings import IGNORED_LABEL
from fastbatch.models.call import Arguments
from fastbatch.models.layout import HostMask, Layout, chosen, spread
from fastbatch.models.outputs import mapped, with_fields
from fastbatch.models.state import State


def targets_of(labels: torch.Tensor, shifts: bool) -> torch.Tensor:
    """The label that each place's output is compared with."""
    return pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL) if shifts else labels


def decoder_inputs(model: Any, labels: torch.Tensor) -> torch.Tensor:
    """M2M100 and Blenderbot have no method for it. The trial of the head shows whether the usual rule is theirs."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return torch.as_tensor(model.prepare_decoder_input_ids_from_labels(labels))
    shifted = pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return shifted.where(shifted != IGNORED_LABEL, model.config.pad_token_id)


def implied_mask(labels: torch.Tensor, decoder_ids: torch.Tensor | None, pad_id: int | None) -> torch.Tensor:
    """A decoder's rows end at their last label, or at their last input if that is later."""
    used = labels.ne(IGNORED_LABEL)
    if decoder_ids is not None:
        used = used | decoder_ids.to(used.device).ne(IGNORED_LABEL if pad_id is None else pad_id)
    used[:, 0] = True
    return used.flip(1).cumsum(1).flip(1).ne(0).long()


class LabelledOnly:
    """Hands the stock head one line of the labelled places, so that its scaling, capping and loss stay its own."""

    def __init__(self, backbone: State, targets: torch.Tensor, labelled: HostMask, shifts: bool) -> None:
        self._backbone, self._shape, self._shifts = backbone, labelled.shape, shifts
        self._places = torch.from_numpy(np.flatnonzero(labelled)).to(targets.device, non_blocking=True)
        # One more place, without a label, gives a causal head room to shift and every head a place to run on.
        sides = (1, 0) if shifts else (0, 1)
        self.labels = pad(chosen(targets.flatten(), self._places), sides, value=IGNORED_LABEL)[None]

    def picked(self, backbone: State, output: Any, _: Layout | None) -> Any:
        if backbone is not self._backbone:
            return output
        hidden = output.last_hidden_state
        if hidden.shape[:2] != self._shape:
            raise ValueError(
                f"The labels have shape {self._shape} and the tokens {tuple(hidden.shape[:2])}. Give each a label."
            )
        # The first place again, which is as sure to be finite as any.
        places = torch.cat([self._places, self._places[:1] if len(self._places) else self._places.new_zeros(1)])
        return with_fields(output, last_hidden_state=chosen(hidden.flatten(0, 1), places)[None])

    def finish(self, output: Any) -> Any:
        """Drops the logits. What else has an entry for each label, such as TRL's log-probabilities, goes back."""
        count = len(self._places)

        def restored(name: str, values: torch.Tensor) -> torch.Tensor:
            if "hidden_state" in name or not self._shifts or values.shape[:2] != (1, count):
                return values
            return spread(values[0], self._places, self._shape)[:, :-1]

        return mapped(with_fields(output, logits=None) if "logits" in output else output, restored)


def answers_among_real_tokens(arguments: Arguments) -> tuple[Arguments, Callable[[Any], Any]]:
    """For question answering: the arguments without the answers, and how to get each row's loss as it is alone."""
    sides, mask = ("start", "end"), arguments["attention_mask"]
    answers = [arguments.get(f"{side}_positions") for side in sides]
    as_tuple = arguments.get("return_dict") is False

    def finish(output: Any) -> Any:
        fields, losses = {}, []
        for side, answer in zip(sides, answers, strict=True):
            logits = output[f"{side}_logits"]
            real = mask.ne(0).to(logits.device)
            fields[f"{side}_logits"] = logits = logits.where(real, torch.finfo(logits.dtype).min)
            if answer is not None:
                # As in the stock head, an answer past the row's end is ignored.
                answer = answer.to(logits.device).flatten().clamp(0, real.shape[1])
                inside = pad(real, (0, 1)).gather(1, answer[:, None]).squeeze(1)
                losses.append(torch.nn.functional.cross_entropy(logits, answer.where(inside, IGNORED_LABEL)))
        output = with_fields(output, **fields, loss=(losses[0] + losses[1]) / 2 if len(losses) == 2 else None)
        return output.to_tuple() if as_tuple else output

    return arguments | {"start_positions": None, "end_positions": None, "return_dict": True}, finish
