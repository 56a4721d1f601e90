"""Console output: log records, and progress as a bar on a terminal or as lines in a log."""

__lazy_modules__ = ["tqdm"]  # `vea --version` and `--help` need only the standard library

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from tqdm import tqdm

from vea_dist.errors import redact

LOG_INTERVAL_SECONDS = 15
_LINE_FORMAT = "{desc}: {n:.0f}/{total:.0f}{unit}, {rate_noinv_fmt}, {remaining} left"

logger = logging.getLogger(__name__)
output_logger = logging.getLogger("vea_dist.output")  # results, which the command sends to stdout


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


@contextmanager
def log_to_console(level: int = logging.INFO) -> Iterator[None]:
    """Send the package's log records to stderr, and those of `output_logger` to stdout."""
    package_logger = logging.getLogger("vea_dist")
    previous_level, previous_propagate = package_logger.level, package_logger.propagate
    stderr, stdout = logging.StreamHandler(sys.stderr), logging.StreamHandler(sys.stdout)
    stderr.addFilter(lambda record: record.name != output_logger.name)
    stdout.addFilter(logging.Filter(output_logger.name))
    for handler in (stderr, stdout):
        handler.setFormatter(_RedactingFormatter())
        package_logger.addHandler(handler)
    package_logger.setLevel(level)
    package_logger.propagate = False  # a library or a user's model may have set up the root logger
    try:
        yield
    finally:
        package_logger.setLevel(previous_level)
        package_logger.propagate = previous_propagate
        for handler in (stderr, stdout):
            package_logger.removeHandler(handler)


class ProgressReporter:
    """Reports progress if INFO records are enabled. Use it as a context manager."""

    def __init__(
        self, title: str, total: int, show_progress: bool = True, unit: str = "images"
    ) -> None:
        self.title, self.total, self.completed = title, total, 0.0
        self.unit = f" {unit}"
        self.start_time = self.last_log_time = time.monotonic()
        self.enabled = show_progress and total > 0 and logger.isEnabledFor(logging.INFO)
        self.bar = None
        if self.enabled and sys.stderr.isatty():
            layout = _LINE_FORMAT + " |{bar}|"
            self.bar = tqdm(desc=title, total=total, unit=self.unit, bar_format=layout, smoothing=0)

    def advance(self, amount: float) -> None:
        amount = min(amount, self.total - self.completed)
        self.completed += amount
        if self.bar is not None:
            self.bar.update(amount)
        elif self.enabled and time.monotonic() - self.last_log_time > LOG_INTERVAL_SECONDS:
            self._log_line()

    def close(self, failed: bool = False) -> None:
        if self.bar is not None:
            self.bar.close()
        elif self.enabled and not failed:
            self._log_line()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(failed=error_type is not None)

    def _log_line(self) -> None:
        self.last_log_time = time.monotonic()
        elapsed = self.last_log_time - self.start_time
        layout = {"prefix": self.title, "unit": self.unit, "bar_format": _LINE_FORMAT}
        logger.info(tqdm.format_meter(self.completed, self.total, elapsed, **layout))
