import pytest


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="write what is measured to bench/results.json")


def pytest_configure(config):
    is_partial = config.option.keyword or any("::" in str(path) or "micro/test" in str(path) for path in config.args)
    if config.getoption("--record") and is_partial:
        raise pytest.UsageError(
            "--record replaces whole tables. Run all of bench/micro, or whole files of bench/races."
        )
