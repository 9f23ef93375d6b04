"""Saving and loading the state from which an interrupted training resumes."""

import io
import pickle
import time
import zipfile
from pathlib import Path
from typing import Any

import torch

from shuffletruffle.errors import UserError
from shuffletruffle.files import open_atomic, require_supported_format

FORMAT_VERSION = 1
FIRST_SAVE_SECONDS = 2
SAVE_INTERVAL_FACTOR = 50  # The interval is this multiple of the last save's duration, so saving takes 2% of the time.


class Checkpoint:
    """The checkpoint file `path`.

    `provenance` describes this process. `saved_provenance` lists that of every process that has saved to the file,
    since a training may resume on other hardware.
    """

    def __init__(self, path: Path, provenance: dict[str, str] | None = None) -> None:
        self.path = path
        self.provenance = provenance or {}
        self.saved_provenance: list[dict[str, str]] = []
        self.next_save_time = time.monotonic() + FIRST_SAVE_SECONDS

    @property
    def is_due(self) -> bool:
        """Whether the save interval has elapsed."""
        return time.monotonic() >= self.next_save_time

    def save(self, state: dict[str, Any]) -> None:
        """Write `state` atomically, and schedule the next save."""
        start_time = time.monotonic()
        if self.provenance not in self.saved_provenance:
            self.saved_provenance.append(self.provenance)
        buffer = io.BytesIO()  # Writing to a file, torch.save would report a full disk as an obscure RuntimeError.
        torch.save({"format_version": FORMAT_VERSION, "provenance": self.saved_provenance, **state}, buffer)
        with open_atomic(self.path) as file:
            file.write(buffer.getbuffer())
        end_time = time.monotonic()
        self.next_save_time = end_time + SAVE_INTERVAL_FACTOR * (end_time - start_time)

    def load(self) -> dict[str, Any] | None:
        """Return the saved state with its tensors on the CPU, or None if the file does not exist."""
        if not self.path.exists():
            return None
        try:
            with zipfile.ZipFile(self.path) as archive:
                if archive.testzip():  # torch.load does not verify the checksums.
                    raise zipfile.BadZipFile
            state = dict(torch.load(self.path, map_location="cpu", weights_only=True))
        except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, ValueError, EOFError) as error:
            raise UserError(
                f"the checkpoint {self.path} is corrupt. Delete its directory to train from the start"
            ) from error
        require_supported_format(self.path, state.get("format_version"), FORMAT_VERSION)
        self.saved_provenance = state["provenance"]
        return state
