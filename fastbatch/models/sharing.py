"""Whether a batch's rows may share their prefixes. Two tokens are one only if all that leads to them is equal."""

from typing import NamedTuple

import numpy as np
import torch

from fastbatch._core.arguments import Array
from fastbatch.common.log import log_line
from fastbatch.common.peers import is_in_group
from fastbatch.common.sharing import SHAREABLE_PASSES
from fastbatch.models.attention import NOT_CAUSAL
from fastbatch.models.call import Call
from fastbatch.models.flat import Flat
from fastbatch.models.layout import HostMask, Layout, to_host
from fastbatch.models.method import Method, Setting
from fastbatch.models.reading import Reading
from fastbatch.models.support import Support
from fastbatch.models.support_cache import Structure
from fastbatch.models.tree import Tree, tree_of
from fastbatch.planning.prefixes import LEAST_SHARED

_SHIFTED = "they stand at other positions in each row. Pad on the right, or pass position_ids"
_OTHER_INPUTS = "their other inputs, such as positions, differ"
_UNSEEN = "no pass has shown yet whether a layer or a hook of your own draws noise"


class Shared(NamedTuple):
    layout: Layout
    # Each place's token, on the host, and how many real tokens are spared because another row owns them.
    tokens: Array
    repeats: int


class Draws(NamedTuple):
    """The state of the random generators before a training pass through the user's own layers or hooks."""

    code: object
    device: torch.device
    state: bytes


class Sharing:
    """For one backbone."""

    def __init__(self, name: str) -> None:
        self._name, self._logged = name, {_UNSEEN}
        # The user's code of the latest training pass that had any, and whether a pass with it has drawn numbers.
        self._seen: tuple[object, bool] = None, False

    def obstacle(
        self, support: Support, structure: Structure, call: Call, reading: Reading, training: bool
    ) -> str | None:
        """Why the rows of this call are not free to share, or "" if they are. None for a model that is not causal."""
        if support.unshared == NOT_CAUSAL:
            return None
        obstacle = support.unshared or self._noise(structure, training) or _inputs(structure, call, reading)
        SHAREABLE_PASSES.count += not obstacle
        return obstacle

    def _noise(self, structure: Structure, training: bool) -> str:
        """The check cannot show what the user's code does in training, so real passes do."""
        if rate := structure.active_noise():
            return f"its {rate} is on, which must be drawn for each row"
        if not training or not structure.has_user_code:
            return ""
        code, has_drawn = self._seen
        return _UNSEEN if code != structure.code else "a layer or a hook of your own draws noise" * has_drawn

    def draws(self, structure: Structure, device: torch.device, training: bool) -> Draws | None:
        is_wanted = training and structure.has_user_code and not structure.active_noise()
        return Draws(structure.code, device, _random_state(device)) if is_wanted else None

    def end_pass(self, before: Draws) -> None:
        had_drawn = self._seen == (before.code, True)
        self._seen = before.code, had_drawn or _random_state(before.device) != before.state

    def shared(
        self, method: Method, mask: HostMask, ids: Array, setting: Setting, call: Call | None = None, obstacle: str = ""
    ) -> Shared | None:
        """The call's other inputs are fetched only for a batch whose ids repeat."""
        if not (repeats := _repeats(tree := tree_of(mask, ids), mask)):
            return None
        if obstacle:
            self._explain(obstacle, repeats, mask)
            return None
        given = {} if call is None else _whole_numbers(call)
        others = to_host(*given.values()) if given else []
        # Without positions most models count the padding on the left, and a mixer runs over it.
        counts_columns = "position_ids" not in given or (isinstance(method, Flat) and method.mixers is not None)
        if counts_columns and not mask[:, 0].all():
            others.append(np.broadcast_to(np.arange(mask.shape[1]), mask.shape))
        if others and not _repeats(tree := tree_of(mask, ids, *others), mask):
            self._explain(_OTHER_INPUTS if given else _SHIFTED, repeats, mask)
            return None
        assert tree is not None
        layout = method.lay_out_tree(tree, mask, setting)
        _, _, _, scatter, _ = tree.arrays
        return layout and Shared(layout, scatter.reshape(mask.shape), method.spared(_repeats(tree, mask)))

    def _explain(self, why: str, repeats: int, mask: HostMask) -> None:
        if why not in self._logged and not (is_in_group() and torch.distributed.get_rank()):
            self._logged.add(why)
            tokens = f"{repeats / mask.sum():.0%} of a batch's tokens repeat a prefix of another row"
            log_line(f"fastbatch: {tokens}. {self._name} computes them for each row, because {why}.")


def _repeats(tree: Tree | None, mask: HostMask) -> int:
    """Too few count as none."""
    real = int(np.count_nonzero(mask))
    return real - tree.tokens if tree is not None and real - tree.tokens >= LEAST_SHARED * real else 0


def _inputs(structure: Structure, call: Call, reading: Reading) -> str:
    if "input_ids" not in call.tokens:
        # Equal embeddings can come from different weights or images, each of which needs its own gradient.
        is_lookup = reading.is_text_only and not structure.has_embedding_hook and not structure.has_user_layers
        return "" if is_lookup else "it is given embeddings, which may hold more than the tokens"
    floats = (name for name, x in call.tokens.items() if x.is_floating_point() and name != "attention_mask")
    return next((f"it is given {name} as floats" for name in floats), "")


def _whole_numbers(call: Call) -> dict[str, torch.Tensor]:
    """Beside the ids and the mask. Floats follow from the ids, or are an obstacle."""
    others = {name: x for name, x in call.tokens.items() if name not in ("input_ids", "attention_mask")}
    return {name: x for name, x in others.items() if not x.is_floating_point()}


def _random_state(device: torch.device) -> bytes:
    """A device keeps its generator's state on the host, so this does not wait for it."""
    of_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return b"".join(state.numpy().tobytes() for state in (torch.get_rng_state(), *of_device))
