"""Ctrl-C and SIGTERM as a request to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequest:
    def __init__(self) -> None:
        self.signal_number: int | None = None
        self.on_signal: Callable[[], None] = lambda: None
        self._seen = 0

    def _handle(self, number: int, frame: Any) -> None:
        self.signal_number = self.signal_number or number
        self.on_signal()
        # Wrappers such as make and timeout pass a signal on, so one Ctrl-C can arrive twice.
        self._seen += 1
        if self._seen == 3:
            raise KeyboardInterrupt


@contextlib.contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """The third signal raises KeyboardInterrupt, for code that never comes back to look."""
    request = StopRequest()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, request._handle))
        yield request
