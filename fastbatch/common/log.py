"""The log and warnings."""

import inspect
import logging
import sys
import warnings

from tqdm import tqdm

logger = logging.getLogger("fastbatch")


def log_line(line: str) -> None:
    """Logs at INFO, and is still seen by a user who has not set up logging."""
    if logger.disabled or logger.level > logging.INFO:
        return
    if not logger.hasHandlers():
        tqdm.write(line, file=sys.stderr)  # Above a progress bar, and not into it.
        return
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    logger.info(line)


def warn(message: str) -> None:
    """Warns at the nearest line outside this package and torch, however deep in them the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("fastbatch", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"fastbatch: {message}", stacklevel=level)
