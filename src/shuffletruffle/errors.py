"""Errors that a user can correct, and how they are reported."""

import importlib
import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

logger = logging.getLogger(__name__)


class UserError(Exception):
    """An error whose message names the cause and the remedy. Its traceback is shown only with `--verbose`."""


@contextmanager
def exit_with_message() -> Iterator[None]:
    """Turn a `UserError` or an `OSError` into a one-line message and exit status 1, and Ctrl-C into status 130."""
    try:
        yield
    except (UserError, OSError) as error:
        logger.debug("the error was raised here", exc_info=True)
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


@contextmanager
def report_user_code_errors(path: Path) -> Iterator[None]:
    """Raise any exception as a `UserError` that names its last line in `path`, a user's file or directory."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        locations = [f"{f.filename}, line {f.lineno}" for f in frames if Path(f.filename).is_relative_to(path)]
        raise UserError(f"{locations[-1] if locations else path}: {type(error).__name__}: {error}") from error


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, which only the optional dependencies named `extra` install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"this needs {module}. Install it with `pip install 'shuffletruffle[{extra}]'`") from error
