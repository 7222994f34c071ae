"""Telling the user something, in the log or as a warning."""

import inspect
import logging
import sys
import warnings

logger = logging.getLogger("fastbatch")


def tell(line: str) -> None:
    """Logs at INFO, and is still seen by a user who has not set up logging."""
    if not logger.hasHandlers():
        print(line, file=sys.stderr)
        return
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    logger.info(line)


def warn(message: str) -> None:
    """The warning points to the nearest line outside this package, however deep in it the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "fastbatch":
        frame, level = frame.f_back, level + 1
    warnings.warn(f"fastbatch: {message}", stacklevel=level)
