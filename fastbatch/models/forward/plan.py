"""How one batch is laid out, or why it keeps its padding. These functions change nothing and keep nothing."""

from typing import NamedTuple

import numpy as np

from fastbatch._core.arguments import Array
from fastbatch._core.layout import KEEP_NONE
from fastbatch.models.forward.needs import Needs
from fastbatch.models.known.call import Call
from fastbatch.models.layout.line import HostMask, Layout, Tree, tree_of
from fastbatch.models.running.flat import Flat
from fastbatch.models.running.method import Method, Setting
from fastbatch.planning.prefixes import LEAST_SHARED
from fastbatch.reporting.advice import PAD_ON_THE_RIGHT

# Below this share of the tokens, moving them costs what skipping them saves.
LEAST_SAVING = 0.05
_SHIFTED = f"they stand at other positions in each row. {PAD_ON_THE_RIGHT}"
_OTHER_INPUTS = "their other inputs, such as positions, differ"


class Rows(NamedTuple):
    """A batch on the host: its mask, and its other inputs that are whole numbers for each place, by name."""

    mask: HostMask
    inputs: dict[str, Array]


class Admitted(NamedTuple):
    """A call that may be unpadded, with all that was found out on the way."""

    call: Call
    rows: Rows
    context_mask: HostMask | None
    method: Method
    setting: Setting
    # As in `Support` and `Structure`.
    cache: str | None
    steady_width: float
    # The unknown code that it reaches all the same, which the guard names.
    unknown: str


class Kept(NamedTuple):
    """A batch that keeps its padding. It prints as the end of the sentence "It keeps its padding"."""

    why: str
    warns: bool = False
    # Whether other rows would have been unpadded in such a call.
    is_for_rows: bool = False
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.why}. {self.remedy}" if self.remedy else self.why


class Plan(NamedTuple):
    layout: Layout
    # The tokens that go through the backbone, and those that count against the bound on a pass. A graph's
    # filler does not, or short micro-batches could never meet.
    computed: int
    held: int
    # Where rows share tokens: each place's token, and how many real tokens are spared.
    tokens: Array | None = None
    shared: int = 0


TOO_LITTLE = Kept(" in batches where skipping it would cost more time than it saves", is_for_rows=True)


def left_out(rows: Rows, method: Method) -> HostMask:
    """Finds the places whose outputs are not computed."""
    padded = ~rows.mask
    padded[:, 0] &= method.margin.lead == KEEP_NONE
    return padded


def refusal(rows: Rows, needs: Needs, method: Method, steady_width: float) -> Kept | None:
    """Says why no layout would be right for this batch."""
    padded = left_out(rows, method)
    if needs.places is not None and (needs.places.shape != padded.shape or (needs.places & padded).any()):
        before_first = np.arange(padded.shape[1]) == rows.mask.argmax(1)[:, None] - 1
        is_for_side = needs.places.shape == padded.shape and not (needs.places & padded & ~before_first).any()
        remedy = PAD_ON_THE_RIGHT if is_for_side else needs.remedy
        return Kept(" in batches whose loss reads a padded place", warns=True, is_for_rows=True, remedy=remedy)
    positions = rows.inputs.get("position_ids")
    # Flash attention drops a mask of ones, and then parts the documents at which positions begin again.
    if positions is not None and positions.ndim == 2 and rows.mask.all() and (np.diff(positions) != 1).any():
        return Kept(" in batches that have none, and whose positions begin again")
    if padded.shape[1] > steady_width and (method.name != "flat" or not rows.mask[:, -1].any()):
        return Kept(" in batches so wide that its rotary frequencies depend on it", warns=True, is_for_rows=True)
    return None


def plan(rows: Rows, method: Method, setting: Setting) -> Plan | None:
    """Lays the batch out as a prefix tree, or else as a line. None if neither would pay."""
    tree = _tree(rows, method) if setting.may_share else None
    if tree is not None and (layout := method.lay_out_tree(tree, rows.mask, setting)) is not None:
        repeats = method.spared(int(rows.mask.sum()) - tree.tokens)
        # Padding gets numbers of its own, so that its logits lead back to a padded place, where the guard looks.
        tokens = tree.arrays[3].reshape(rows.mask.shape)
        tokens = np.where(rows.mask, tokens, -1 - tokens)
        held = tree.tokens if layout.is_replayed else method.held(layout, setting)
        return Plan(layout, method.computed(layout), held, tokens, repeats)
    if (layout := method.lay_out(rows.mask, setting)) is None:
        return None
    saving = 1 - method.computed(layout) / rows.mask.size
    pays = saving > (LEAST_SAVING if setting.is_auto else 0) or setting.is_joined or layout.is_replayed
    held = int(rows.mask.sum()) if layout.is_replayed else method.held(layout, setting)
    return Plan(layout, method.computed(layout), held) if pays else None


def missed_sharing(rows: Rows, method: Method, setting: Setting, is_barred: bool) -> tuple[float, str] | None:
    """Gives the share of the tokens that repeat a prefix and could be saved, and what in the rows is in the way."""
    if "input_ids" not in rows.inputs or (tree := _tree_with_repeats(rows.mask, rows.inputs["input_ids"])) is None:
        return None
    share = 1 - tree.tokens / rows.mask.sum()
    if (tree := _tree(rows, method)) is None:
        return share, _OTHER_INPUTS if len(rows.inputs) > 1 else _SHIFTED
    would_pay = is_barred and (not isinstance(method, Flat) or method.lay_out_tree(tree, rows.mask, setting))
    return (share, "") if would_pay else None


def _tree(rows: Rows, method: Method) -> Tree | None:
    """Joins two tokens only if all that leads to them is equal."""
    (mask, inputs), values = rows, list(rows.inputs.values())
    # Without positions most models count the padding on the left, and a mixer runs over it.
    counts_columns = "position_ids" not in inputs or (isinstance(method, Flat) and method.mixers is not None)
    if counts_columns and not mask[:, 0].all():
        values.append(np.broadcast_to(np.arange(mask.shape[1]), mask.shape))
    return _tree_with_repeats(mask, *values) if "input_ids" in inputs else None


def _tree_with_repeats(mask: HostMask, *values: Array) -> Tree | None:
    tree = tree_of(mask, *values)
    return tree if tree is not None and tree.tokens <= (1 - LEAST_SHARED) * np.count_nonzero(mask) else None
