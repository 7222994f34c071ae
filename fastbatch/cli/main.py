"""The entry point."""

import argparse
import sys
from collections.abc import Sequence

from fastbatch.cli import demo, report

_HF_PACKAGES = ("transformers", "tokenizers", "accelerate", "datasets")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fastbatch", description="Train faster by not computing on padding.")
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
    except (ValueError, OSError, MemoryError, ImportError) as error:
        lacks_extra = isinstance(error, ImportError) and error.name in _HF_PACKAGES
        remedy = ". In fastbatch's folder, run: pip install '.[hf]'" if lacks_extra else ""
        print(f"fastbatch: {error}{remedy}", file=sys.stderr)
        return 1
    return 0
