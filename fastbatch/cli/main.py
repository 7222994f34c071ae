"""The entry point."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from fastbatch.cli import demo, report
from fastbatch.cli.printing import printable, tell

_HF_PACKAGES = ("transformers", "tokenizers", "accelerate", "datasets")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="fastbatch", description="Train faster by not computing on padding.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command, purpose in (
        ("demo", demo, "fine-tune a small model with and without its padding, and compare the runs"),
        ("report", report, "show what each strategy would waste on your data"),
    ):
        subparser = commands.add_parser(name, help=purpose, description=purpose)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
        return 0
    except RecursionError:
        tell("a row is nested deeper than the limit of 200 levels. Mend or remove that row.")
    except MemoryError as error:
        tell(str(error) or "memory ran out. Free some, or cut the longest rows.")
    except (ValueError, OSError, ImportError) as error:
        lacks_extra = isinstance(error, ImportError) and error.name in _HF_PACKAGES
        tell(f"{error}. In fastbatch's folder, run: pip install '.[hf]'" if lacks_extra else str(error))
    return 1
