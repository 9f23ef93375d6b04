"""One script per DVC stage, run as `python -m stages.<name> PLAN PATH...`."""

import sys
from pathlib import Path

# A queued experiment runs in a copy of the project, and must import from that copy's src/, not the original's.
sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

from shuffletruffle.fork_server import run_in_fork_server
from shuffletruffle.startup import initialize_process

initialize_process()
run_in_fork_server()
