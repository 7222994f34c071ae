"""Ends a run with one table: each ratio or figure beside its target."""

import time
from itertools import product

import pytest
from sets import DATA
from targets import FIGURES, RATIOS

BEST_SECONDS: dict[tuple[str, str], float] = {}
NOTED: dict[tuple[str, str], float] = {}


@pytest.fixture(autouse=True, scope="session")
def real_data():
    if not DATA.is_dir():
        pytest.skip(f"the real data is not at {DATA}; set FASTBATCH_DATA")


@pytest.fixture
def timed(benchmark):
    """Times one contender in a race, by its best round, and returns its output to be checked."""

    def run(race, contender, work, rounds=5, per=1, setup=None):
        benchmark.group = race
        output = benchmark.pedantic(work, setup=setup, rounds=rounds)
        seconds = benchmark.stats.stats.min / per
        BEST_SECONDS[race, contender] = min(seconds, BEST_SECONDS.get((race, contender), seconds))
        return output

    return run


@pytest.fixture
def raced():
    """Times contenders in turn, on each of `parts` pieces of work. A time is the mean of the parts' best rounds.

    A contender takes a part's number, and makes the work to be timed. Each of `ours` is listed against the rest.
    """

    def run(race, contenders, rounds, parts=1, ours=()):
        best = {contender: [float("inf")] * parts for contender in contenders}
        for _, part, (contender, prepare) in product(range(rounds), range(parts), contenders.items()):
            work = prepare(part)
            start = time.perf_counter()
            work()
            best[contender][part] = min(best[contender][part], time.perf_counter() - start)
        means = {contender: sum(seconds) / parts for contender, seconds in best.items()}
        peers = {contender: seconds for contender, seconds in means.items() if contender not in ours}
        races = {f"{own}: {race}": {"fastbatch": means[own], **peers} for own in ours} or {race: means}
        BEST_SECONDS.update({(name, who): seconds for name, times in races.items() for who, seconds in times.items()})

    return run


@pytest.fixture(params=range(3))
def in_turns():
    """Runs a race three times over, so that a slow spell of the machine does not fall on one contender alone."""


@pytest.fixture
def note():
    """Records a figure that is not a time."""
    return lambda race, what, value: NOTED.__setitem__((race, what), value)


def duration(seconds):
    scale, unit = next(
        (s, u) for s, u in ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")) if seconds >= s or u == "ns"
    )
    return f"{seconds / scale:.3g} {unit}"


def verdict(value, target):
    if target is None:
        return ""
    side, bound = target
    return f"{side} {bound:,}: {'met' if (value >= bound if side == '≥' else value <= bound) else 'MISSED'}"


def pytest_terminal_summary(terminalreporter):
    lines = ["| work | ours | against | theirs | ratio | target |", "|---|--:|---|--:|--:|---|"]
    for (race, contender), theirs in BEST_SECONDS.items():
        ours = BEST_SECONDS.get((race, "fastbatch"))
        if contender != "fastbatch" and ours:
            target = RATIOS.get((race, contender), RATIOS.get((race.partition(":")[0], contender)))
            is_limit = target is not None and target[0] == "≤"
            ratio = ours / theirs if is_limit else theirs / ours
            shown = (
                f"{ratio:,.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}x {'the time' if is_limit else 'as fast'}"
            )
            lines.append(
                f"| {race} | {duration(ours)} | {contender} | {duration(theirs)} | {shown} | {verdict(ratio, target)} |"
            )
    for (race, what), value in NOTED.items():
        target = FIGURES.get((race.partition(":")[0], what))
        lines.append(f"| {race} | {round(value, 2):,} | {what} | | | {verdict(value, target)} |")
    terminalreporter.write_line("\n" + "\n".join(lines))
