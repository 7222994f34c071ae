"""fastbatch demo: the same fine-tuning with four ways to treat the padding."""

import argparse
from pathlib import Path

from fastbatch._core.arguments import whole_number
from fastbatch._core.cells import simd
from fastbatch.cli.blocks import plain
from fastbatch.cli.docstrings import standard_library_docstrings
from fastbatch.cli.files import FORMATS, add_file_options, read_blocks

_FEWEST_ROWS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, help=f"{FORMATS}; default: the standard library's docstrings")
    parser.add_argument("--label", default="label", metavar="COLUMN", help="the column of classes; default: label")
    parser.add_argument("--model", metavar="NAME", help="a pretrained model; default: a small, untrained BERT")
    parser.add_argument("--epochs", type=int, help="default: 4 on the docstrings, 1 on a file")
    parser.add_argument("--batch-size", type=int, default=32, help="default: 32")
    parser.add_argument("--max-length", type=int, default=256, help="the width that rows are cut to; default: 256")
    add_file_options(parser)


def run(options: argparse.Namespace) -> None:
    epochs = whole_number("--epochs", (1 if options.file else 4) if options.epochs is None else options.epochs)
    batch_size = whole_number("--batch-size", options.batch_size)
    max_length = whole_number("--max-length", options.max_length, 4, 1 << 16)
    texts, labels = _labelled_texts(options)
    from fastbatch.cli.finetune import FineTuning

    tuning = FineTuning(texts, labels, options.model, max_length, batch_size, epochs)
    print(f"{len(labels):,} rows, {len(set(labels))} classes, {tuning.cut_rows:,} rows cut to {max_length} tokens")
    results = {}
    for name, fixed, strategy in (
        (f"fixed padding to {max_length}", True, "random"),
        ("dynamic padding", False, "random"),
        ("dynamic, uniform lengths", False, "uniform"),
        ("dynamic, unpadded", False, "unpadded"),
    ):
        print(f"\n{name}", flush=True)
        results[name] = tuning.run(fixed, strategy)

    slowest = next(iter(results.values())).seconds
    print(f"\n{'batches':<26}{'seconds':>9}{'speed':>8}{'padding':>9}{'accuracy':>10}")
    for name, result in results.items():
        speed = slowest / result.seconds
        print(f"{name:<26}{result.seconds:>9.1f}{speed:>7.1f}x{result.padding:>9.1%}{result.accuracy:>10.1%}")
    print(f"Accuracy is on {tuning.held_out_rows:,} held-out rows, from one seed. Compiled core: {simd()}.")


def _labelled_texts(options: argparse.Namespace) -> tuple[list[list[str]], list[str]]:
    if options.file is None:
        if options.text:
            raise ValueError("--text names columns of a FILE; give that first: fastbatch demo FILE --text COLUMN.")
        docstrings, packages = standard_library_docstrings()
        return [docstrings], packages
    names = options.text or ["text"]
    if len(names) > 2:
        raise ValueError(f"--text takes one or two columns, not {len(names)}.")
    texts: list[list[str]] = [[] for _ in names]
    labels: list[str] = []
    for block in read_blocks([options.file], options, {*map(plain, [*names, options.label])}.__contains__):
        for column, name in zip(texts, names, strict=True):
            column += block.texts(name)
        own = [str(label).strip() for label in block.filled(options.label, "--label")]
        if "" in own:
            raise ValueError(f"{block.place(options.label, own.index(''))} is empty. Fill or remove that row.")
        labels += own
    if len(labels) < _FEWEST_ROWS or not 2 <= len(set(labels)) <= len(labels) // 2:
        raise ValueError(
            f"{options.file} has {len(labels):,} rows, and {len(set(labels)):,} classes in column {options.label!r}. "
            f"The demo needs {_FEWEST_ROWS} rows, two classes and two rows a class on average: check --label."
        )
    return texts, labels
