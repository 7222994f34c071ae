"""Runs every CUDA check and the training races on a machine that has a GPU, and prints a table for the manual.

Usage: PYTHONPATH=bench python -m races.gpu, or make gpu. It installs nothing.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from sets import DATA

ROOT = Path(__file__).parents[2]
CHECKS = [
    "tests/models/test_cuda.py",
    "tests/training/test_loader.py::test_on_cuda_batches_are_copied_ahead_and_counted_when_handed_out",
    "tests/collators/test_padding.py::test_batches_can_be_pinned",
]


def pytest(*arguments: str) -> tuple[bool, list[str]]:
    """Whether it passed, and what it printed, which is also shown as it comes."""
    command, lines = [sys.executable, "-m", "pytest", "-q", *arguments], []
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", file=sys.stderr, flush=True)
            lines.append(line.rstrip())
    return process.returncode == 0, lines


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA device here, so there is nothing to check or to time.")
    if not DATA.is_dir():
        sys.exit(f"The races need the real data, which is not at {DATA}. Set FASTBATCH_DATA.")
    # With several, Trainer would use nn.DataParallel.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    checked, checks = pytest(*CHECKS)
    raced, races = pytest("bench/races/test_gpu_training.py", "--record")
    print(f"One {torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}.")
    print(f"CUDA checks: {checks[-1]}. Races: {races[-1]}.\n")
    print("\n".join(line for line in races if line.startswith("|")))
    return 0 if checked and raced else 1


if __name__ == "__main__":
    sys.exit(main())
