"""Which strategy is fastest on a user's own model, data and device."""

import textwrap
from dataclasses import dataclass
from typing import Any

from fastbatch._core.arguments import whole_number
from fastbatch.common.log import logger
from fastbatch.common.overriding import overridden
from fastbatch.reporting import advice

_HEADER = f"{'strategy':<13}{'tokens/s':>10}{'speed':>8}{'padding':>9}{'peak memory':>13}{'distance':>10}  gradient"
_VERDICTS = {True: "stock", False: "other", None: "unknown"}


@dataclass(repr=False)
class Comparison:
    """It prints as a table. `to_dict` has the same figures."""

    _rows: dict[str, dict[str, Any]]
    _heading: str
    _half_precision: float | None = None

    def to_dict(self) -> dict[str, Any]:
        named = dict(zip(("fastest", "fastest_with_stock_gradient"), advice.fastest(self._rows), strict=True))
        return {**named, "half_precision_distance": self._half_precision, "strategies": self._rows}

    def __repr__(self) -> str:
        notes = ["The distance is from the stock gradient of one step, as a share of its norm."]
        notes += [f"Half precision alone gives {self._half_precision:.1e}."] if self._half_precision else []
        for name, row in self._rows.items():
            notes += [f"{name}: {row['note']}"] if row["note"] else []
            if row.get("shared"):
                notes.append(f"{name}: it skips {row['shared']:.1%} of the real tokens too, which repeat a prefix.")
            if (seconds := row.get("new_shapes_seconds") or 0) >= 1:
                notes.append(f"{name}: its speed leaves out {seconds:,.0f} s that these steps spent on new shapes.")
        table = [self._heading, "", f"{_HEADER}  code", *map(self._line, self._rows), ""]
        wrapped = (textwrap.fill(note, 100, subsequent_indent="  ") for note in notes)
        return "\n".join([*table, *wrapped, *advice.for_race(self._rows)])

    def _line(self, name: str) -> str:
        row, stock = self._rows[name], self._rows["stock"]["tokens_per_second"]
        if (speed := row["tokens_per_second"]) is None:
            return f"{name:<13}  {row['note'].partition(': ')[0]}"
        ratio = f"{speed / stock:.2f}x" if stock else ""
        memory = "" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 1e6:,.0f} MB"
        distance = "" if row.get("distance") is None else f"{row['distance']:.1e}"
        figures = f"{speed:>10,.0f}{ratio:>8}{row['padding']:>9.1%}{memory:>13}{distance:>10}"
        return f"{name:<13}{figures}  {_VERDICTS[row['stock_gradient']]:<8}  {row['code']}".rstrip()


def compare(trainer: Any, steps: int = 10) -> Comparison:
    """Trains a copy of the trainer for `steps` + 2 steps under each strategy that applies, and times the last `steps`.

    It also measures how far each one's first gradient is from the stock one. Nothing is saved or reported, and the
    trainer, its model and the random state are afterwards as they were. It runs in one process.
    """
    steps = whole_number("steps", steps, most=1000)
    if not hasattr(trainer, "get_train_dataloader"):
        raise advice.wrong_object("compare", "a transformers.Trainer", trainer)
    from fastbatch.comparing.race import Race

    with overridden(logger, disabled=True):
        rows = (race := Race(trainer, steps)).run()
    heading = f"Real input tokens a second on {trainer.args.device}, at batch size {trainer.args.train_batch_size:,}"
    heading += ", under torch.compile" if race.is_compiled else ""
    return Comparison(rows, heading, race.half_precision_distance)
