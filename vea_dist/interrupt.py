"""Bounds the time from Ctrl-C to the exit of the `vea` program."""

import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from types import FrameType

EXIT_INTERRUPTED = 130
CLEANUP_TIMEOUT_SECONDS = 3
INTERRUPT_MESSAGE = "vea: interrupted. Run the same command to resume."


class InterruptWatchdog:
    """Forces the exit if the main thread is blocked in native code, or waits for a stalled thread.

    Every write is atomic, so a forced exit loses only the work in progress.

    Attributes:
        is_interrupted: Whether the main thread has received SIGINT.
    """

    def __init__(self) -> None:
        self.is_interrupted = False
        self._report_lock = threading.Lock()

    def start(self) -> None:
        """Handle SIGINT, unless the parent process has set it to be ignored."""
        if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
            return
        receiver, sender = socket.socketpair()
        sender.setblocking(False)
        signal.set_wakeup_fd(sender.detach())  # written even while no Python handler can run
        signal.signal(signal.SIGINT, self._raise_interrupt)
        threading.Thread(target=self._exit_after_timeout, args=(receiver,), daemon=True).start()

    def report(self) -> None:
        """Print the resume message, at most once."""
        if self._report_lock.acquire(blocking=False):
            with suppress(OSError):  # Ctrl-C also ends the reader of a pipe
                print(INTERRUPT_MESSAGE, file=sys.stderr, flush=True)

    def _raise_interrupt(self, signal_number: int, frame: FrameType | None) -> None:
        if not self.is_interrupted:
            self.is_interrupted = True
            raise KeyboardInterrupt

    def _exit_after_timeout(self, receiver: socket.socket) -> None:
        while receiver.recv(1)[0] != signal.SIGINT:
            pass
        receiver.settimeout(CLEANUP_TIMEOUT_SECONDS)
        with suppress(TimeoutError):
            receiver.recv(1)  # a second signal ends the wait
        self.report()
        os._exit(EXIT_INTERRUPTED)
