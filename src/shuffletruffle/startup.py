"""Process-wide settings that every stage and command applies first."""

import gc
import logging
import os
import sys
import warnings

VERBOSE_VARIABLE = "SHUFFLETRUFFLE_VERBOSE"


class LevelFormatter(logging.Formatter):
    """Prefixes a message with its level in lower case, as in `warning: ...`."""

    def format(self, record: logging.LogRecord) -> str:
        return f"{record.levelname.lower()}: {super().format(record)}"


def initialize_process() -> None:
    """Configure logging, Matplotlib's backend and the garbage collector."""
    configure_logging()
    os.environ.pop("MPLBACKEND", None)  # Figures go to files. Jupyter sets a backend that may not be installed.
    # torch and MLflow create a million long-lived objects. At the default threshold, scanning them costs two seconds.
    gc.set_threshold(200_000)
    # These warnings about TIFF metadata name no file, and do not affect the pixels.
    warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def configure_logging() -> None:
    """Send the library's status messages to stdout, and its warnings and debug messages to stderr."""
    status_handler = logging.StreamHandler(sys.stdout)
    status_handler.addFilter(lambda record: record.levelno == logging.INFO)
    diagnostic_handler = logging.StreamHandler(sys.stderr)
    diagnostic_handler.addFilter(lambda record: record.levelno != logging.INFO)
    diagnostic_handler.setFormatter(LevelFormatter())
    logger = logging.getLogger("shuffletruffle")
    logger.handlers = [status_handler, diagnostic_handler]
    logger.propagate = False
    logger.setLevel(logging.DEBUG if os.environ.get(VERBOSE_VARIABLE) == "1" else logging.INFO)
