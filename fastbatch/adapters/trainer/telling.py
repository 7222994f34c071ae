"""The line that says what `attach` did."""

import logging
import sys

from fastbatch.samplers.base import logger


def tell(line: str) -> None:
    """Logs at INFO, and is still seen by a user who has not set up logging."""
    if not logger.hasHandlers():
        print(line, file=sys.stderr)
        return
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    logger.info(line)
