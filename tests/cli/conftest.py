import json

import pytest

from fastbatch.cli.main import main


@pytest.fixture
def report(capsys):
    """The figures, or the message."""

    def run(*arguments):
        status = main(["report", *map(str, arguments), "--json"])
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return run
