"""fastbatch report: what each strategy would waste on a file."""

import argparse
import json
from pathlib import Path

from fastbatch.cli.measuring import measure
from fastbatch.cli.printing import tell
from fastbatch.cli.reading.files import FORMATS, add_file_options
from fastbatch.reporting.savings import report_on


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = (
        f"{FORMATS}, compressed or not; a folder of them; a saved dataset or table; or lengths as .json, .npy or .txt"
    )
    parser.add_argument("file", type=Path, nargs="+", help=kinds)
    parser.add_argument("--tokenizer", metavar="NAME", help="a Hugging Face tokenizer; without one, words are counted")
    stored = "a column of token ids or of lengths; with --apart, once for each part; default: input_ids or length"
    parser.add_argument("--column", action="append", help=stored)
    answers = "columns with one answer to --text, or a list of them; default: chosen and rejected, or completions"
    parser.add_argument("--answers", nargs="+", metavar="COLUMN", help=answers)
    parser.add_argument("--apart", action="store_true", help="pad each of several columns by itself, as in translation")
    parser.add_argument("--batch-size", type=int, default=32, help="default: 32")
    parser.add_argument("--gradient-accumulation-steps", type=int, default=1, metavar="N", help="default: 1")
    parser.add_argument("--max-length", type=int, help="cut longer rows to this, and count them")
    parser.add_argument("--max-tokens", type=int, help="the token budget to try")
    parser.add_argument("--plot", nargs="?", const="padding.png", metavar="FILE", help="draw it; default: padding.png")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    add_file_options(parser)


def run(options: argparse.Namespace) -> None:
    blocks, unit = measure(options)
    report = report_on(
        blocks, options.batch_size, options.gradient_accumulation_steps, options.max_length, options.max_tokens
    )
    if options.json:
        print(json.dumps({**report.to_dict(), "unit": unit}, indent=2))
    else:
        if unit == "words":
            print("These lengths count words. For tokens, pass --tokenizer NAME.")
        print(report)
    if options.plot:
        report.plot(options.plot)
        tell(f"the plot is in {options.plot}.")
