"""Runs the CUDA tests. This module is also the pytest plugin that prints each failure as it comes."""

import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
OTHER_TESTS = [
    "tests/training/test_loader.py::test_on_cuda_batches_are_copied_ahead_and_counted_when_handed_out",
    "tests/collators/test_padding.py::test_batches_can_be_pinned",
]


def cuda_tests() -> list[str]:
    return [str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("tests/models/test_cuda*.py"))] + OTHER_TESTS


def run(arguments: list[str], workers: int, seconds: float) -> bool:
    """Runs pytest and returns whether it passed. Test files among the arguments take the CUDA tests' place."""
    command = [sys.executable, "-m", "pytest", "-q", "-rfE", "--tb=short", "--disable-warnings"]
    command += ["-p", __name__, "-p", "no:benchmark", "--continue-on-collection-errors"]
    if workers > 1 and find_spec("xdist"):
        command += ["--numprocesses", str(workers), "--dist", "worksteal"]
    if find_spec("pytest_timeout"):
        command += ["--timeout", "180"]
    names_files = any(argument.partition("::")[0].endswith(".py") for argument in arguments)
    command += arguments if names_files else [*cuda_tests(), *arguments]
    environment = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", **os.environ}
    with subprocess.Popen(command, cwd=ROOT, env=environment) as pytest:
        try:
            return pytest.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            print(f"\nThe checks are stopped after {seconds:.0f} s.", flush=True)
            pytest.send_signal(signal.SIGINT)  # So that it still prints its summary.
        try:
            pytest.wait(15)
        except subprocess.TimeoutExpired:
            pytest.kill()
    return False


def pytest_runtest_logreport(report: Any) -> None:
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext[-2500:]}", flush=True)


def pytest_collectreport(report: Any) -> None:
    pytest_runtest_logreport(report)


def pytest_sessionfinish(session: Any) -> None:
    """Leaves the tracebacks out of the summary, since they have been printed."""
    session.config.option.tbstyle = "no"
