"""The `sas` logger and progress bars. Both write to standard error, so that standard output holds results only."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

LOG_INTERVAL_SECONDS = 20

logger = logging.getLogger("sas")
# Markup is off because messages contain class names and MLLM responses.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=os.environ.get("RANK", "0") != "0")


def _escape_surrogates(record: logging.LogRecord) -> bool:
    """Escape the bytes of file names that are not UTF-8, which no handler could encode."""
    record.msg = str(record.msg).encode(errors="backslashreplace").decode()
    return True


logger.addFilter(_escape_surrogates)


class ConsoleHandler(logging.Handler):
    """Prints log records above any live progress bar, on the main process only."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record), soft_wrap=True)


def enable_console_logging() -> None:
    """Print the `sas` logger's messages from level INFO. Library callers configure `logging` themselves."""
    logger.handlers = [ConsoleHandler()]
    logger.setLevel(logging.INFO)


@contextmanager
def track_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)`, which updates a progress bar on a terminal and logs a periodic line elsewhere."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    bar = Progress(*columns, TimeRemainingColumn(), console=console, transient=True, disable=not console.is_terminal)
    task_id = bar.add_task(description, total=total)
    start_time = last_log_time = last_advance_time = time.monotonic()
    completed_count = 0

    def advance(count: int) -> None:
        nonlocal completed_count, last_log_time, last_advance_time
        now = time.monotonic()
        # The rate is measured up to the previous call, because this one may be the first of several that end together.
        if bar.disable and completed_count and now - last_log_time > LOG_INTERVAL_SECONDS:
            last_log_time = now
            total_seconds = (last_advance_time - start_time) * total / completed_count
            remaining = timedelta(seconds=round(max(0, total_seconds - (now - start_time))))
            logger.info(f"{description}: {completed_count + count}/{total}, {remaining} remaining")
        completed_count += count
        last_advance_time = now
        bar.advance(task_id, count)

    with bar:
        yield advance
