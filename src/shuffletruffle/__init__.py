"""What do image classifiers lose when an image's patches are shuffled?"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["audit", "immunise", "load", "save", "shuffle", "train"]

if TYPE_CHECKING:
    from shuffletruffle.api import audit, immunise, load, save, shuffle, train


def __getattr__(name: str) -> Any:
    """Late, so that light stages need not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("shuffletruffle.api"), name)
