"""Telling the user something that is no warning."""

import logging
import sys

logger = logging.getLogger("fastbatch")


def tell(line: str) -> None:
    """Logs at INFO, and is still seen by a user who has not set up logging."""
    if not logger.hasHandlers():
        print(line, file=sys.stderr)
        return
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    logger.info(line)
