"""A lease that lets one process at a time write a run's folder in storage.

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
from rl_cluster.runs.store import Entry, Stored, StoreTimeout

RENEW_SECONDS, EXPIRY_SECONDS = 2.0, 20.0
LEASE_FILE = re.compile(r"\.writer-(?P<machine>\w+)-(?P<process>\d+)-\w+")


def _machine_id() -> str:
    """Two processes get the same id only if they share a kernel and a PID namespace, so that their PIDs compare."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        identity = secrets.token_hex()
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def _known_dead(lease: str) -> bool:
    owner = LEASE_FILE.fullmatch(lease)
    return bool(owner and owner["machine"] == _machine_id() and not psutil.pid_exists(int(owner["process"])))


class Lease:
    def __init__(self, stored: Stored, stopping: Callable[[], bool]) -> None:
        self._stored, self._stopping = stored, stopping
        self._file: str | None = None
        self._renewed = 0.0  # By the wall clock, which goes on while a machine sleeps.

    def take(self) -> None:
        """Waits until it is clear whether another lease's writer lives, and refuses if it does."""
        first_seen: dict[str, tuple[Entry, float]] = {}
        while True:
            self.release()
            # Each attempt has a new name, or another writer would mistake the attempts for renewals.
            self._file = f".writer-{_machine_id()}-{os.getpid()}-{secrets.token_hex(4)}"
            began = time.time()
            self._stored.write(self._file, b"")
            others = {file: entry for file, entry in self._stored.listing(False).items() if LEASE_FILE.fullmatch(file)}
            if not (ours := others.pop(self._file, None)):
                raise OSError("a file that was just written there is not listed")
            for file, entry in list(others.items()):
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
                    del others[file]
            if not others:
                self._renewed = began
                return
            self.release()
            if self._stopping():
                raise StoreTimeout("another process holds the lease on it")
            time.sleep(random.SystemRandom().uniform(0, 0.5 + 3 * min(time.time() - began, 1)))

    def renew(self) -> bool:
        """Returns False if the lease has lapsed, in which case another writer may have taken it."""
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
