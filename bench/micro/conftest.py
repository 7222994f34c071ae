"""Each test times one contender of a group with pytest-benchmark, for as many rounds as the others.

A machine's speed drifts between two tests. So for the closing table of ratios, a group's rounds run again, in turns.
"""

import time
from itertools import cycle

import pytest
from results import OURS, ratios_of, record, tables

# By group and contender: its work, inputs and rounds.
TIMED, RATIOS = {}, []


@pytest.fixture
def timed(benchmark):
    """A round calls `work` on each of the `inputs`, and a time is that of one call."""

    def run(group, contender, work, inputs, rounds):
        benchmark.group, coming = group, cycle(inputs)
        benchmark.pedantic(lambda: work(next(coming)), rounds=rounds, iterations=len(inputs), warmup_rounds=1)
        if benchmark.enabled:
            TIMED.setdefault(group, {})[contender] = work, inputs, rounds

    return run


def in_turns(contenders):
    seconds = {name: [] for name in contenders}
    for _ in range(contenders[OURS][2]):
        for name, (work, inputs, _) in contenders.items():
            start = time.perf_counter()
            for given in inputs:
                work(given)
            seconds[name].append((time.perf_counter() - start) / len(inputs))
    return seconds


def pytest_sessionfinish(session):
    options = session.config.option
    if not TIMED and not (options.collectonly or options.benchmark_disable):
        session.exitstatus = session.exitstatus or pytest.ExitCode.NO_TESTS_COLLECTED
    if session.exitstatus:
        return
    for group, contenders in TIMED.items():
        RATIOS.extend(ratios_of(group, in_turns(contenders)) if OURS in contenders else ())
    if options.record:
        record("micro", RATIOS)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line("\n" + (tables(RATIOS) or "No pair of contenders was timed."))
