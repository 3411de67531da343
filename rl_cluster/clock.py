"""A clock that stands still while this process is frozen, as it is after Ctrl-Z or in a suspended machine."""

import functools
import os
import threading
import time

TICK_SECONDS = 0.25
# A busy machine can keep a thread waiting, but not for this long.
FROZEN_SECONDS = 2.0


class _AwakeClock:
    """A thread reads it several times a second, so a long gap in which no CPU time was used is a pause."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._read_at, self._cpu_seconds, self._paused_seconds = time.monotonic(), time.process_time(), 0.0
        threading.Thread(target=self._tick, daemon=True).start()

    def _tick(self) -> None:
        while True:
            self.read()
            time.sleep(TICK_SECONDS)

    def read(self) -> float:
        with self._lock:
            now, cpu_seconds = time.monotonic(), time.process_time()
            idle = now - self._read_at - (cpu_seconds - self._cpu_seconds)
            if idle > FROZEN_SECONDS:
                self._paused_seconds += idle - TICK_SECONDS
            self._read_at, self._cpu_seconds = now, cpu_seconds
            return now - self._paused_seconds


_clock = functools.cache(_AwakeClock)
os.register_at_fork(after_in_child=_clock.cache_clear)  # The thread does not survive a fork.


def awake_time() -> float:
    """Like `time.monotonic`, without the pauses. Budgets and timeouts use it, so that a pause uses up neither."""
    return _clock().read()
