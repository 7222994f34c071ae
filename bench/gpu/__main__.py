"""Runs the CUDA tests and the training races on one GPU, with no network. Without a command it runs both.

Usage: make gpu ARGS="COMMAND ...", or PYTHONPATH=bench python -m gpu COMMAND ...

It installs nothing. Beside torch, transformers 5, accelerate, peft and pytest, it needs these wheels with their needs:
  always     pyarrow, datasets, trl, and Cython and setuptools if the C core is not built yet
  optional   sentence-transformers, bitsandbytes, liger-kernel and unsloth, for the jobs and contenders that use them;
             pytest-xdist and pytest-timeout, for the checks
Unsloth needs an older TRL. Install both to a folder of their own, and name it in FASTBATCH_UNSLOTH_PATH.
"""

import argparse
import os
import sys
from pathlib import Path

from gpu import checks, races, report
from gpu.jobs import JOBS, WORDS, entries_of

ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}


def make_parser() -> argparse.ArgumentParser:
    plain = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    parser = argparse.ArgumentParser("make gpu", description=__doc__, **plain)
    commands = parser.add_subparsers(dest="command")

    check = commands.add_parser("checks", help="run the CUDA tests; other arguments go to pytest", **plain)
    check.add_argument("--workers", type=int, default=min(12, os.cpu_count() or 1), help="with pytest-xdist")
    check.add_argument("--minutes", type=float, default=7.5, help="stop after this long")

    names = ["jobs:", *(f"  {name:14} {job.title}; {job.steps} steps" for name, job in JOBS.items())]
    names += ['a contender is some of these words, joined by "+":', *(f"  {w:14} {does}" for w, does in WORDS.items())]
    race = commands.add_parser("races", help="time each contender in a new process", epilog="\n".join(names), **plain)
    race.add_argument("jobs", nargs="*", metavar="JOB[/STEPS][:CONTENDER,...]", help="by default, all jobs")
    race.add_argument("--contenders", help="for each job that names none, as in stock,attach,liger+graphs")
    race.add_argument("--steps", type=int, help="for each job that names none")
    race.add_argument("--limit", type=float, default=90, help="the seconds that one contender may train")
    race.add_argument("--minutes", type=float, default=15, help="stop after this long")
    race.add_argument("--out", type=Path, default=Path("build/gpu.jsonl"), help="each result is added to this file")
    race.add_argument("--profile", action="store_true", help="profile the last steps, on the host and the device")
    race.add_argument("--rehearse", action="store_true", help="train all at once, to find failures and fill caches")
    race.add_argument("--no-warm-up", action="store_true", help="the caches on disk are already full")
    race.add_argument("--layers", type=int, help="give the models only this many layers")
    race.add_argument("--tiny", action="store_true", help="tiny models and short rows, which a CPU can train")

    record = commands.add_parser("record", help="put the races' results into bench/results.json")
    record.add_argument("files", nargs="+", type=Path, help="what --out wrote; the last result of a contender counts")
    record.add_argument("--commit", help="the commit that was measured, if the results do not name it")
    return parser


def race(options: argparse.Namespace) -> bool:
    settings = {"tiny": options.tiny, "layers": options.layers, "profile": options.profile}
    try:
        entries = entries_of(options.jobs, options.contenders, options.steps, **settings)
    except ValueError as error:
        sys.exit(str(error))
    warm_up = not (options.no_warm_up or options.rehearse or options.tiny)
    return races.run(entries, options.out, options.limit, 60 * options.minutes, warm_up, options.rehearse)


def main(arguments: list[str]) -> int:
    parser = make_parser()
    options, for_pytest = parser.parse_known_args(arguments)
    if for_pytest and options.command != "checks":
        parser.error(f"unrecognized arguments: {' '.join(for_pytest)}")
    if options.command is None:
        return max(main(["checks"]), main(["races"]))
    if options.command == "record":
        report.record(options.files, options.commit)
        return 0

    os.environ.update(ENVIRONMENT)
    # With several devices, Trainer would use nn.DataParallel.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if not getattr(options, "tiny", False) and not has_cuda():
        sys.exit("torch finds no CUDA device here. On a CPU, only `races --tiny` can run.")
    if options.command == "checks":
        return 0 if checks.run(for_pytest, options.workers, 60 * options.minutes) else 1
    return 0 if race(options) else 1


def has_cuda() -> bool:
    import torch

    return torch.cuda.is_available()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
