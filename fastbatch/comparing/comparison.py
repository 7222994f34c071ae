"""Which strategy is fastest on a user's own model, data and device."""

import textwrap
from dataclasses import asdict
from typing import Any

from fastbatch._core.arguments import whole_number

_MOST_STEPS = 1000
_CLEAR_GAIN = 1.1
_VERDICTS = {True: "stock", False: "other", None: "unknown"}


class Comparison:
    """It prints as a table. `to_dict` has the same figures."""

    def __init__(
        self, strategies: dict[str, dict[str, Any]], heading: str, half_precision: float | None = None
    ) -> None:
        self._strategies, self._heading, self._half_precision = strategies, heading, half_precision

    def to_dict(self) -> dict[str, Any]:
        speeds = {
            name: entry["tokens_per_second"] for name, entry in self._strategies.items() if entry["tokens_per_second"]
        }
        ranked = sorted(speeds, key=speeds.__getitem__, reverse=True)
        keeping = (name for name in ranked if self._strategies[name]["stock_gradient"])
        named = {"fastest": next(iter(ranked), None), "fastest_with_stock_gradient": next(keeping, None)}
        return {**named, "half_precision_distance": self._half_precision, "strategies": self._strategies}

    def __repr__(self) -> str:
        stock = self._strategies["stock"]["tokens_per_second"]
        header = f"{'strategy':<13}{'tokens/s':>10}{'speed':>8}{'padding':>9}{'peak memory':>13}"
        header += f"{'distance':>10}  gradient  code"
        lines, notes = [self._heading, "", header], []
        for name, entry in self._strategies.items():
            outcome, _, reason = entry["note"].partition(": ")
            if (speed := entry["tokens_per_second"]) is None:
                lines.append(f"{name:<13}  {outcome}")
            else:
                ratio = f"{speed / stock:.2f}x" if stock else ""
                memory = "" if entry["peak_bytes"] is None else f"{entry['peak_bytes'] / 1e6:,.0f} MB"
                gradient, reason = _VERDICTS[entry["stock_gradient"]], entry["note"]
                distance = "" if entry.get("distance") is None else f"{entry['distance']:.1e}"
                figures = f"{speed:>10,.0f}{ratio:>8}{entry['padding']:>9.1%}{memory:>13}{distance:>10}"
                lines.append(f"{name:<13}{figures}  {gradient:<8}  {entry['code']}".rstrip())
            notes += [textwrap.fill(f"{name}: {reason}", 100, subsequent_indent="  ")] if reason else []
            if entry.get("shared"):
                notes.append(f"{name}: it skips {entry['shared']:.1%} of the real tokens too, which repeat a prefix.")
        scale = "" if not self._half_precision else f" Half precision alone gives {self._half_precision:.1e}."
        lines += ["", f"The distance is from the stock gradient of one step, as a share of its norm.{scale}"]
        return "\n".join([*lines, *self._new_shapes(), *notes, *self._advice()])

    def _new_shapes(self) -> list[str]:
        seconds = {name: entry.get("new_shapes_seconds") or 0 for name, entry in self._strategies.items()}
        listed = ", ".join(f"{name} {taken:,.0f} s" for name, taken in seconds.items() if taken >= 1)
        return (
            textwrap.wrap(f"The speeds include what the run would spend on new shapes: {listed}.", 100)
            if listed
            else []
        )

    def _advice(self) -> list[str]:
        fastest, keeping = (self.to_dict()[name] for name in ("fastest", "fastest_with_stock_gradient"))
        if fastest is None:
            return ["No strategy ran. Lower the batch size, and compare again."]
        lines = [f"Fastest with the stock gradient: {self._line(keeping)}"] if keeping else []
        lines += self._doubt(keeping, "stock")
        if fastest != keeping:
            lines += [f"Fastest, with another gradient: {self._line(fastest)}", *self._doubt(fastest, keeping)]
        return lines

    def _doubt(self, name: str | None, other: str | None) -> list[str]:
        speed, others = (self._strategies.get(key or "", {}).get("tokens_per_second") for key in (name, other))
        is_close = name != other and speed and others and speed < _CLEAR_GAIN * others
        return [f"  It is within a tenth of {other}, which may be chance. Raise steps to be sure."] if is_close else []

    def _line(self, name: str) -> str:
        return str(self._strategies[name]["code"] or "the stock trainer, on which fb.attach was never called")


def compare(trainer: Any, steps: int = 10) -> Comparison:
    """Times `steps` training steps of the stock trainer and of each strategy that applies, in turns, after a warm-up.

    It also measures how far each one's gradient is from the stock one. The trainer, its model and the random state
    are afterwards as they were. It runs in one process.
    """
    steps = whole_number("steps", steps, most=_MOST_STEPS)
    if not hasattr(trainer, "get_train_dataloader"):
        raise TypeError(f"compare takes a transformers.Trainer, not {type(trainer).__name__}.")
    from fastbatch.comparing.race import race

    (entries, half_precision, is_compiled), args = race(trainer, steps), trainer.args
    heading = f"Real input tokens a second on {args.device}, at batch size {args.train_batch_size:,}"
    heading += ", under torch.compile" if is_compiled else ""
    return Comparison({name: asdict(entry) for name, entry in entries.items()}, heading, half_precision)
