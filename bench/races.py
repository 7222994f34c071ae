"""The rounds of each race, and the one table of them all."""

from collections.abc import Iterator
from statistics import median

from targets import FIGURES, RATIOS

# By race and contender, the seconds of each round. By race and meaning, what is not a time.
SECONDS: dict[tuple[str, str], list[float]] = {}
NOTED: dict[tuple[str, str], float] = {}
OURS = "fastbatch"


def table() -> Iterator[str]:
    yield "| work | ours | against | theirs | ratio (spread) | target |"
    yield "|---|--:|---|--:|--:|---|"
    for (race, contender), theirs in SECONDS.items():
        if contender != OURS:
            ours = SECONDS[race, OURS]
            target = RATIOS.get((race, contender), RATIOS.get((race.partition(":")[0], contender)))
            is_limit = target is not None and target[0] == "≤"
            ratios = sorted(a / b if is_limit else b / a for a, b in zip(ours, theirs, strict=True))
            low, middle, high = ratios[len(ratios) // 10], median(ratios), ratios[-1 - len(ratios) // 10]
            shown = f"{_short(middle)}x {'the time' if is_limit else 'as fast'} ({_short(low)} to {_short(high)})"
            yield f"| {race} | {_time(ours)} | {contender} | {_time(theirs)} | {shown} | {_verdict(middle, target)} |"
    for (race, what), value in NOTED.items():
        target = FIGURES.get((race.partition(":")[0], what))
        shown = f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"
        yield f"| {race} | {shown} | {what} | | | {_verdict(value, target)} |"


def _short(ratio: float) -> str:
    return f"{ratio:,.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}"


def _time(rounds: list[float]) -> str:
    seconds = median(rounds)
    scale, unit = next((own for own in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")) if seconds >= own[0]), (1e-9, "ns"))
    return f"{seconds / scale:.3g} {unit}"


def _verdict(value: float, target: tuple[str, float] | None) -> str:
    if target is None:
        return ""
    side, bound = target
    return f"{side} {bound:,}: {'met' if (value >= bound if side == '≥' else value <= bound) else 'MISSED'}"
