"""Ctrl-C, SIGTERM, a closed terminal and a closed pipe as a request to save and stop."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from rl_cluster.forking import USUAL_HANDLERS

SIGNALS = tuple(USUAL_HANDLERS)


def accept_sigterm() -> None:
    """Unblocks SIGTERM, which an embedded Ray's processes block, for the user's code and its child processes."""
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
        """Prints progress. If that fails, all later output is discarded, so that no print can prevent saving."""
        try:
            print(line, file=sys.stderr, flush=True)
        except OSError as error:
            discard_output(sys.stderr)
            # A closed pipe stops the run. A closed terminal does so only by SIGHUP, which nohup ignores.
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
    """Turns signals into a StopRequest. The third raises KeyboardInterrupt, for code that never checks the request."""
    request = StopRequest()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) == signal.SIG_DFL:  # Under nohup it is ignored.
                    stack.callback(signal.signal, number, signal.signal(number, request._handle))
        yield request
