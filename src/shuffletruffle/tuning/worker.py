"""Training trials in a subprocess, possibly on another host.

A worker exchanges JSON lines with the search over its standard input and output, which launchers such as `srun`
forward. It opens neither the study nor MLflow's store, so those are only ever accessed from one host.
"""

import json
import os
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from shuffletruffle.errors import UserError, exit_with_message
from shuffletruffle.startup import initialize_process
from shuffletruffle.training.loop import History
from shuffletruffle.tuning.trial import PruningCallback, SearchInputs, TrialRequest, TrialResult, TrialTrainer
from shuffletruffle.workspace import LAUNCHER_VARIABLE

EXIT_TIMEOUT_SECONDS = 3
MESSAGE_PREFIX = "shuffletruffle-message "  # Distinguishes messages from the launcher's own output.


class Channel:
    """Reads messages from `reader` and writes them to `writer`. Both raise `EOFError` once the peer has exited."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self.reader = reader
        self.writer = writer

    def send_message(self, message: Any) -> None:
        try:
            self.writer.write(f"{MESSAGE_PREFIX}{json.dumps(message)}\n".encode())
            self.writer.flush()
        except BrokenPipeError as error:
            raise EOFError from error

    def receive_message(self) -> Any:
        for line in self.reader:
            _, prefix, payload = line.partition(MESSAGE_PREFIX.encode())
            if prefix and payload.endswith(b"\n"):
                return json.loads(payload)
        raise EOFError


class WorkerProcess:
    """A subprocess that trains trials with `search_inputs`, and writes its output to `log_path`.

    `slot` has its extra environment variables, one of which may name a launcher.
    """

    def __init__(self, search_inputs: SearchInputs, slot: dict[str, str], log_path: Path) -> None:
        self.search_inputs = search_inputs
        self.log_path = log_path
        command = [*shlex.split(slot.get(LAUNCHER_VARIABLE, "")), sys.executable, "-m", "shuffletruffle.tuning.worker"]
        log_path.parent.mkdir(exist_ok=True)
        with log_path.open("wb") as log_file:
            self.process = subprocess.Popen(
                command, env=os.environ | slot, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log_file
            )
        assert self.process.stdout
        assert self.process.stdin
        self.channel = Channel(self.process.stdout, self.process.stdin)

    def run_trial(self, request: TrialRequest, should_prune: PruningCallback) -> TrialResult:
        """Call `TrialTrainer.run_trial` with `request` in the subprocess. `should_prune` runs in this process."""
        try:
            self.channel.send_message([self.search_inputs.model_dump(), request.model_dump(mode="json")])
            while "history" in (message := self.channel.receive_message()):
                self.channel.send_message(should_prune(message["history"]))
        except EOFError:
            raise UserError(
                f"the job of trial {request.number} exited with status {self.process.wait()}; see {self.log_path}. "
                "Repeat the command to resume"
            ) from None
        return TrialResult.model_validate(message["result"])

    def close(self) -> None:
        """End the job's input, so that it exits. It is terminated if it is still queued or within an epoch."""
        with suppress(BrokenPipeError):
            self.channel.writer.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(EXIT_TIMEOUT_SECONDS)
        self.process.terminate()
        self.process.wait()


def serve_trials() -> None:
    """Train the trials that arrive on standard input, until it ends."""
    channel = Channel(sys.stdin.buffer, os.fdopen(os.dup(sys.stdout.fileno()), "wb"))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever a network prints goes to the log.

    def should_prune(history: History) -> bool:
        channel.send_message({"history": history})
        return bool(channel.receive_message())

    trainer = None
    with suppress(EOFError):
        while True:
            search_inputs, request = channel.receive_message()
            trainer = trainer or TrialTrainer(SearchInputs.model_validate(search_inputs))
            result = trainer.run_trial(TrialRequest.model_validate(request), should_prune)
            channel.send_message({"result": result.model_dump()})


if __name__ == "__main__":
    initialize_process()
    with exit_with_message():
        serve_trials()
