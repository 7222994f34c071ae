import json

import pytest

from fastbatch.cli.main import main


@pytest.fixture
def report(capsys):
    """The figures, or the message. Without `repeats`, not those of distinct tokens."""

    def run(*arguments, repeats=False):
        status = main(["report", *map(str, arguments), "--json"])
        printed = capsys.readouterr()
        if status:
            return printed.err
        return {name: x for name, x in json.loads(printed.out).items() if repeats or not name.startswith("distinct")}

    return run
