"""A process that a simulator forks starts as it would under plain Python: without our signal handlers and our locks."""

import os
import signal
import threading
from typing import IO, Any
from weakref import WeakSet

USUAL_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGHUP: signal.SIG_DFL,
}
LOCK_FILES: WeakSet[IO[str]] = WeakSet()
_forking = threading.local()


def _hold_signals() -> None:
    """Python forgets a signal that reaches a child before these hooks have run, as an early `terminate` does."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, USUAL_HANDLERS)


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _start_plainly() -> None:
    for number, usual in USUAL_HANDLERS.items():
        module = getattr(signal.getsignal(number), "__module__", None) or ""
        if module.partition(".")[0] in ("rl_cluster", "ray"):
            signal.signal(number, usual)
    for file in LOCK_FILES:
        file.close()
    _release_signals()


os.register_at_fork(before=_hold_signals, after_in_parent=_release_signals, after_in_child=_start_plainly)
