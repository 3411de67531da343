"""Who may write a run's folder in storage.

Stores have no locks, but a listing shows every file that was written before it. So a writer adds a file of its own and
then lists the folder: of two that do so together, at least one sees the other and steps back. The holder rewrites its
file every few seconds, so a file that has not changed for long was left by a writer that died.
"""

import hashlib
import os
import random
import re
import secrets
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from rl_cluster.errors import JobError
from rl_cluster.runs.store import Entry, NoAnswer, Stored

RENEW_SECONDS, EXPIRY_SECONDS = 2.0, 20.0
CLAIM = re.compile(r"\.writer-(?P<machine>\w+)-(?P<process>\d+)-\w+")


def _machine() -> str:
    """The same for two processes only if they can see each other by id."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        identity = secrets.token_hex()
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def _known_dead(claim: str) -> bool:
    owner = CLAIM.fullmatch(claim)
    return bool(owner and owner["machine"] == _machine() and not psutil.pid_exists(int(owner["process"])))


class Claim:
    def __init__(self, stored: Stored, hurried: Callable[[], bool]) -> None:
        self._stored, self._hurried = stored, hurried
        self._file: str | None = None
        self._renewed = 0.0  # By the wall clock, which goes on while a machine sleeps.

    def take(self) -> None:
        """Waits until it is clear whether another claim's writer lives, and refuses if it does."""
        first_seen: dict[str, tuple[Entry, float]] = {}
        while True:
            self.release()
            # A new name each time, or a rival would take our attempts for a holder's renewals.
            self._file = f".writer-{_machine()}-{os.getpid()}-{secrets.token_hex(4)}"
            began = time.time()
            self._stored.write(self._file, b"")
            rivals = {file: entry for file, entry in self._stored.listing(False).items() if CLAIM.fullmatch(file)}
            if not (ours := rivals.pop(self._file, None)):
                raise OSError("a file that was just written there is not listed")
            for file, entry in list(rivals.items()):
                before, seen_at = first_seen.setdefault(file, (entry, time.monotonic()))
                if entry != before:
                    self.release()
                    raise JobError(
                        f"storage: {self._stored.text} already holds a run called {self._stored.name}, "
                        "which another process is writing now; stop that one, or use another folder name"
                    )
                age = max(((ours.changed_ns or 0) - (entry.changed_ns or 0)) / 1e9, time.monotonic() - seen_at)
                if age > EXPIRY_SECONDS or _known_dead(file):
                    self._stored.delete(file)
                    del rivals[file]
            if not rivals:
                self._renewed = began
                return
            self.release()
            if self._hurried():
                raise NoAnswer("another process has a claim on it")
            time.sleep(random.SystemRandom().uniform(0, 0.5 + 3 * min(time.time() - began, 1)))

    def renew(self) -> bool:
        """False if another writer may have come in since it was last renewed."""
        now = time.time()
        if not (self._file and 0 <= now - self._renewed < 0.75 * EXPIRY_SECONDS):
            return False
        if now - self._renewed > RENEW_SECONDS:
            if self._file not in self._stored.listing(False):
                return False
            self._stored.write(self._file, b"")
            self._renewed = now
        return True

    def release(self) -> None:
        self._renewed = 0.0
        if self._file:
            self._stored.delete(self._file)
            self._file = None
