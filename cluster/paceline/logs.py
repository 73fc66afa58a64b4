"""Paceline's own log, on stderr."""

import logging
import sys

from huggingface_hub.utils.tqdm import disable_progress_bars


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    for package in ("paceline", "paceline_workers", "paceline_kernels"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
    if not sys.stderr.isatty():
        disable_progress_bars()
