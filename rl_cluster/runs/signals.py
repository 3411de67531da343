"""Ctrl-C, SIGTERM, a closed terminal and a closed pipe as a request to save and stop."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TextIO

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def accept_sigterm() -> None:
    """An embedded Ray's processes block it. The user's code, and the processes that it starts, must not."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def discard_output(stream: TextIO) -> None:
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class StopRequest:
    def __init__(self) -> None:
        self.signal_number: int | None = None
        self.on_signal: Callable[[], None] = lambda: None
        self._seen = 0

    def say(self, line: str) -> None:
        """Prints progress. Once that fails, it is discarded, so that no print can get in the way of saving."""
        try:
            print(line, file=sys.stderr, flush=True)
        except OSError as error:
            discard_output(sys.stderr)
            # A reader that has left wants no more. A terminal that has gone sends SIGHUP, if the run is meant to end.
            if isinstance(error, BrokenPipeError):
                self._handle(signal.SIGPIPE, None)

    def _handle(self, number: int, frame: Any) -> None:
        self.signal_number = self.signal_number or number
        self.on_signal()
        # Wrappers such as make and timeout pass a signal on, so one Ctrl-C can arrive twice.
        self._seen += number in (signal.SIGINT, signal.SIGTERM)
        if self._seen == 3:
            raise KeyboardInterrupt


@contextlib.contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """The third signal raises KeyboardInterrupt, for code that never comes back to look."""
    request = StopRequest()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) == signal.SIG_DFL:  # Under nohup it is ignored.
                    stack.callback(signal.signal, number, signal.signal(number, request._handle))
        yield request
