"""Every race has equally many rounds for each contender, in turn. A run ends with one table."""

import random
import time

import pytest
from races import NOTED, OURS, SECONDS, table
from sets import DATA


@pytest.fixture(autouse=True, scope="session")
def real_data():
    if not DATA.is_dir():
        pytest.skip(f"the real data is not at {DATA}; set FASTBATCH_DATA")


@pytest.fixture
def raced():
    """Times the contenders, and returns the last output of each, to be checked.

    A contender is the work itself, or if `prepared`, takes a round's number and makes the work. Times are divided by
    `per`, which may differ by contender. Each of `ours` is listed against the rest. With `shuffled`, each round has
    its own order, since the memory that one contender frees can speed up or slow down the next.
    """

    def run(race, contenders, rounds, per=1, prepared=False, ours=(), shuffled=False):
        seconds, outputs = {name: [] for name in contenders}, dict.fromkeys(contenders)
        for number in range(rounds):
            order = list(contenders.items())
            for name, given in random.Random(number).sample(order, len(order)) if shuffled else order:
                outputs[name] = None  # Freeing the last round's is not timed.
                work = given(number) if prepared else given
                start = time.perf_counter()
                outputs[name] = work()
                seconds[name].append((time.perf_counter() - start) / (per[name] if isinstance(per, dict) else per))
        peers = {name: own for name, own in seconds.items() if name not in ours}
        races = {f"{own}: {race}": {OURS: seconds[own], **peers} for own in ours} or {race: seconds}
        SECONDS.update({(name, who): own for name, times in races.items() for who, own in times.items()})
        return outputs

    return run


@pytest.fixture
def note():
    """Records a figure that is not a time."""
    return lambda race, what, value: NOTED.__setitem__((race, what), value)


def pytest_terminal_summary(terminalreporter):
    if SECONDS or NOTED:
        terminalreporter.write_line("\n" + "\n".join(table()))
