"""A progress bar that redraws itself on a terminal, and prints a line at intervals to a log file."""

import sys
import time
from collections.abc import Iterable, Iterator
from operator import length_hint

from tqdm import tqdm

LOG_INTERVAL_SECONDS = 10
BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar:20}| {elapsed}, {remaining} left{postfix}"


class ProgressBar(tqdm):
    """A bar named `label` on stderr, which counts from `initial` to `total`."""

    def __init__(self, label: str, total: int, initial: int = 0) -> None:
        self.is_terminal = sys.stderr.isatty()
        self.next_log_time = 0.0
        super().__init__(desc=label, total=total, initial=initial, bar_format=BAR_FORMAT, smoothing=0, miniters=1)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.is_terminal:
            super().display(msg, pos)
        elif self.disable or time.monotonic() >= self.next_log_time:  # tqdm sets `disable` for the final line.
            print(self, file=sys.stderr, end="" if self.disable else "\n", flush=True)
            self.next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS

    def show_epoch_metrics(self, metrics: dict[str, float], epoch_count: int) -> None:
        """Show the epoch out of `epoch_count`, and the losses and accuracies in `metrics`, after the bar."""
        fields = (f"{key} {value:.3g}" for key, value in metrics.items() if key.endswith(("_loss", "_acc")))
        self.set_postfix_str(", ".join([f"epoch {metrics['epoch']}/{epoch_count}", *fields]), refresh=False)


def track_progress[Item](label: str, items: Iterable[Item], count: int | None = None) -> Iterator[Item]:
    """Yield `items` under a progress bar named `label`. `count` is needed if `items` has no length."""
    with ProgressBar(label, length_hint(items) if count is None else count) as progress:
        for item in items:
            yield item
            progress.update()
