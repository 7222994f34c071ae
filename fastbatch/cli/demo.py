"""fastbatch demo: the same fine-tuning with four ways to treat the padding."""

import argparse
import ast
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastbatch._core.arguments import whole_number
from fastbatch._core.cells import simd
from fastbatch.cli.printing import tell
from fastbatch.cli.reading.blocks import Sought
from fastbatch.cli.reading.files import FORMATS, add_file_options, read_blocks
from fastbatch.reporting.plot import new_figure

if TYPE_CHECKING:
    from fastbatch.cli.finetune import Result

_FEWEST_ROWS, _STEPS_SHOWN = 10, 6
_STOCK, _ATTACHED = "stock Trainer", "fb.attach(trainer)"
_PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "urllib", "xml")
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, help=f"{FORMATS}; default: the standard library's docstrings")
    parser.add_argument("--label", default="label", metavar="COLUMN", help="the column of classes; default: label")
    parser.add_argument("--model", metavar="NAME", help="a pretrained model; default: a small, untrained BERT")
    parser.add_argument("--epochs", type=int, help="default: 4 on the docstrings, 1 on a file")
    parser.add_argument("--batch-size", type=int, default=32, help="default: 32")
    parser.add_argument("--max-length", type=int, default=256, help="the width that rows are cut to; default: 256")
    parser.add_argument("--plot", type=Path, metavar="PICTURE", help="draws each step's loss with and without attach")
    add_file_options(parser)


def run(options: argparse.Namespace) -> None:
    epochs = whole_number("--epochs", (1 if options.file else 4) if options.epochs is None else options.epochs)
    batch_size = whole_number("--batch-size", options.batch_size)
    max_length = whole_number("--max-length", options.max_length, 4, 1 << 16)
    texts, labels = _labelled_texts(options)
    figure = None if options.plot is None else _figure_for(options.plot)
    from fastbatch.cli.finetune import FineTuning

    tuning = FineTuning(texts, labels, options.model, max_length, batch_size, epochs)
    print(f"{len(labels):,} rows, {len(set(labels))} classes, {tuning.cut_rows:,} rows cut to {max_length} tokens")
    results = {}
    for name, fixed, strategy in (
        (f"fixed padding to {max_length}", True, None),
        (_STOCK, False, None),
        (_ATTACHED, False, "unpadded"),
        ('strategy="uniform"', False, "uniform"),
    ):
        print(f"\n{name}", flush=True)
        results[name] = tuning.run(fixed, strategy)

    print(f"\n{'run':<26}{'seconds':>9}{'speed':>8}{'padding':>9}{'accuracy':>10}")
    for name, result in results.items():
        speed = results[_STOCK].seconds / result.seconds
        print(f"{name:<26}{result.seconds:>9.1f}{speed:>7.1f}x{result.padding:>9.1%}{result.accuracy:>10.1%}")
    print(f"Accuracy is on {tuning.held_out_rows:,} held-out rows, from one seed. Compiled core: {simd()}.")
    _print_losses(results[_STOCK].losses, results[_ATTACHED].losses)
    if figure is not None:
        _draw_losses(figure, results[_STOCK], results[_ATTACHED])
        figure.savefig(options.plot)
        tell(f"the plot is in {options.plot}.")


def _draw_losses(figure: Any, stock: "Result", attached: "Result") -> None:
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for result, name, color, width in ((stock, _STOCK, "#f6ad55", 3.5), (attached, _ATTACHED, "#2b6cb0", 1)):
        by_step.plot(range(1, len(result.losses) + 1), result.losses, color=color, linewidth=width, label=name)
        by_time.plot(result.seconds_so_far, result.losses, color=color, linewidth=1)
    by_step.set(title="The same losses", xlabel="step", ylabel="loss")
    by_time.set(title=f"in {attached.seconds:.1f} seconds instead of {stock.seconds:.1f}", xlabel="seconds")
    by_step.legend()


def _print_losses(stock: list[float], attached: list[float]) -> None:
    print(f"\n{'loss at step':<14}{_STOCK:>15}{_ATTACHED:>21}")
    for step in np.unique(np.linspace(0, len(stock) - 1, _STEPS_SHOWN).round().astype(int)).tolist():
        print(f"{step + 1:<14,}{stock[step]:>15.5f}{attached[step]:>21.5f}")
    largest = np.abs(np.subtract(stock, attached)).max()
    print(f"Over all {len(stock):,} steps, the two losses differ by {largest:.1e} at most. Dropout is off.")
    print('Under "uniform" the batches are others, and so is the run.')


def _figure_for(path: Path) -> Any:
    """Made before the training, so that none of it is lost to a wrong name."""
    figure = new_figure(9, 2.8)
    formats = figure.canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats or not path.parent.is_dir():
        raise ValueError(f"--plot needs a file in a folder that exists, with an ending such as .png, not {path}.")
    return figure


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
    for block in read_blocks([options.file], options, Sought([*names, options.label])):
        for column, name in zip(texts, names, strict=True):
            column += block.texts(name)
        names_of_classes = [str(label).strip() for label in block.filled(options.label, "--label")]
        if "" in names_of_classes:
            row = names_of_classes.index("")
            raise ValueError(f"{block.place(options.label, row)} is empty. Fill or remove that row.")
        labels += names_of_classes
    if len(labels) < _FEWEST_ROWS or not 2 <= len(set(labels)) <= len(labels) // 2:
        raise ValueError(
            f"{options.file} has {len(labels):,} rows, and {len(set(labels)):,} classes in column {options.label!r}. "
            f"The demo needs {_FEWEST_ROWS} rows, two classes and two rows a class on average: check --label."
        )
    return texts, labels


def standard_library_docstrings() -> tuple[list[str], list[str]]:
    """Gives labelled text that every Python has: distinct docstrings, and the package that each is from."""
    packages: dict[str, str] = {}
    for package in _PACKAGES:
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            if path.parent.name.startswith("test"):
                continue
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, _DOCUMENTED) and (text := ast.get_docstring(node)):
                    packages.setdefault(text, package)
    return list(packages), list(packages.values())
