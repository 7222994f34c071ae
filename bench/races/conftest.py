"""Every race has equally many rounds for each contender, in turns. Each file's results are one table."""

import random
import time

import pytest
import torch
from results import Figure, ratios_of, record, tables

# By the name of their file.
RATIOS, FIGURES, FAILED = {}, {}, set()


def name_of(path):
    return path.stem.removeprefix("test_")


@pytest.fixture
def compared(request):
    """Takes the name of a race, and the seconds of each contender's rounds."""
    return lambda work, seconds: RATIOS.setdefault(name_of(request.path), []).extend(ratios_of(work, seconds))


@pytest.fixture
def raced(compared):
    """Times the contenders, and returns the last output of each, to be checked.

    A contender is the work itself, or if `prepared`, takes a round's number and makes the work. With `shuffled`, each
    round has its own order, since the memory that one contender frees can speed up or slow down the next.
    """

    def run(race, contenders, rounds, prepared=False, shuffled=False):
        seconds, outputs = {name: [] for name in contenders}, dict.fromkeys(contenders)
        for number in range(rounds):
            order = list(contenders.items())
            for name, given in random.Random(number).sample(order, len(order)) if shuffled else order:
                outputs[name] = None  # Freeing the last round's is not timed.
                work = given(number) if prepared else given
                start = time.perf_counter()
                outputs[name] = work()
                seconds[name].append(time.perf_counter() - start)
        compared(race, seconds)
        return outputs

    return run


@pytest.fixture
def note(request):
    """Takes a figure that is not a race."""
    return lambda *figure: FIGURES.setdefault(name_of(request.path), []).append(Figure(*figure))


def pytest_runtest_makereport(item, call):
    if call.excinfo is not None:
        FAILED.add(name_of(item.path))


def pytest_sessionfinish(session):
    if not (RATIOS or FIGURES or session.config.option.collectonly):
        session.exitstatus = session.exitstatus or pytest.ExitCode.NO_TESTS_COLLECTED
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    for name in (RATIOS | FIGURES).keys() - FAILED if session.config.option.record else ():
        record(name, RATIOS.get(name, ()), FIGURES.get(name, ()), gpu)


def pytest_terminal_summary(terminalreporter):
    for name in RATIOS | FIGURES:
        terminalreporter.write_line(f"\n{name}\n{tables(RATIOS.get(name, ()), FIGURES.get(name, ()))}")
