"""A Lightning logger that interrupts a job between a step and the write of its result."""

from lightning.pytorch.loggers.logger import DummyLogger


class SimulatedCrashError(Exception):
    pass


class CrashingLogger(DummyLogger):
    """Records each `log_metrics` call in `calls`, and raises in call number `crash_at`, from 1.

    Attributes:
        calls: The prefix of the metrics' names, such as "tune/one/ass", and the step.
    """

    def __init__(self, crash_at):
        super().__init__()
        self.crash_at, self.calls = crash_at, []

    def log_metrics(self, metrics, step=None):
        self.calls.append((next(iter(metrics)).rpartition("/")[0], step))
        if len(self.calls) == self.crash_at:
            raise SimulatedCrashError
