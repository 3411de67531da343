"""A run folder on any file system that pyarrow supports. Every call has a timeout, and no message holds a secret."""

import math
import os
import re
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from rl_cluster.errors import JobError, RunFailed
from rl_cluster.secrecy import redacted
from rl_cluster.variables import expanded

TIMEOUT_SECONDS = 30.0
BYTES_PER_TIMEOUT = 10_000_000  # A call gets one more timeout for every this many bytes that it moves.
LISTED_BYTES = 1000  # For the timeout, listing one file counts as moving this many bytes.
# Azure takes every option that it does not know as part of a token, so only these are known to be no secret.
PUBLIC_OPTIONS = (
    r"region|location|scheme|endpoint_override|project_id|retry_limit_seconds|smart_defaults|allow_\w+"
    r"|tls_ca_\w+_path|tls_verify_certificates|replication|buffer_size|default_block_size|user|kerb_ticket|use_mmap"
    r"|(blob|dfs)_storage_authority|credential_kind|tenant_id|client_id|enable_tls|background_writes"
    r"|s(v|p|t|e|r|s|i|rt|pr|ip|dd|koid|ktid|kt|ke|ks|kv)"
)


class StoreTimeout(TimeoutError, RunFailed):
    """The store did not answer within the timeout."""


class Entry(NamedTuple):
    size: int
    changed_ns: int  # By the store's clock.


def refuse_password(text: str | None) -> None:
    """Refuses a password, a signature or a token in the text of a URI. A `${NAME}` holds none."""
    written = re.sub(r"\$\{\w+\}", "", text or "")
    place, _, query = (written.replace("#", "?", 1) if "://" in written else written).partition("?")
    secret = None
    # A URI parser misses a secret key that holds slashes, so any `:…@` counts, except after an HDFS port.
    if re.match(r"(?!(hdfs|viewfs)://[^/:]*:\d+/)([\w+]+:/+)?+[^/:]*:.+@", place) or "@" in unquote(query):
        secret = "a password"
    elif re.match(r"(?!abfs|hdfs|viewfs)[\w+]+://(?!anonymous@)[^/:@]+@", place):
        secret = "a key or token"
    elif "://" in place or "=" in query:
        for key, equals, value in (option.partition("=") for option in re.split("[&;#?]", query)):
            if (value or (key and not (equals and key.isalpha()))) and not re.fullmatch(PUBLIC_OPTIONS, key):
                # The option's name is shown only if it cannot itself be a token.
                named = value.strip("=") and re.fullmatch(r"[A-Za-z_-]{1,24}", key)
                secret = f"a password, signature or token{f' (the option {key})' if named else ''}"
    if secret:
        raise JobError(
            f"storage: what looks like {secret} in the URI would be saved with the run; "
            "put it in an environment variable, and write ${NAME} in its place"
        )


class _Process:
    """A child process that runs store_process.py, and answers one request at a time."""

    def __init__(self, uri: str, name: str) -> None:
        self.connection, theirs = Pipe()
        script = Path(__file__).with_name("store_process.py")
        with theirs:
            # A new session shields it from Ctrl-C. The URI goes by the pipe, since any user can read arguments.
            self._child = subprocess.Popen(
                [sys.executable, "-P", script, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env={"AWS_MAX_ATTEMPTS": "4", **os.environ, "OPENBLAS_NUM_THREADS": "1"},
            )
        self.connection.send((uri, name))
        self.end = weakref.finalize(self, _kill, self._child)


def _kill(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    with suppress(subprocess.TimeoutExpired):  # A dead mount can hold even a killed process.
        child.wait(1)


class Stored:
    """The run folder at the URI that `text` gives, or the one called `name` under it.

    `timeout` returns how many seconds a call may wait. It is called again during the wait, so it can shrink.
    """

    def __init__(self, text: str, name: str = "", timeout: Callable[[], float] = lambda: TIMEOUT_SECONDS) -> None:
        refuse_password(text)
        self.text, self._uri = text, expanded(text, "storage")
        self._subfolder, self.timeout = name, timeout
        self._idle: list[_Process] = []
        self._listed: dict[str, Entry] = {}
        self.name: str
        self.local_path: Path | None
        try:
            self.name, self.local_path, self.lacks_parent = self._ask("locate")
        except StoreTimeout as error:
            raise JobError(f"storage: cannot open {text}: {error}") from None
        except OSError as error:
            raise JobError(f"storage: expected an absolute path, or a URI like s3://bucket/runs: {error}") from None

    def _ask(self, request: str, *arguments: Any, size: int = 0) -> Any:
        if self.timeout() <= 0:
            raise StoreTimeout("the time to wait for it is over")
        try:
            process = self._idle.pop()
        except IndexError:
            process = _Process(self._uri, self._subfolder)
        try:
            process.connection.send((request, arguments))
            began = time.monotonic()
            while not process.connection.poll(0.1):
                if (waited := time.monotonic() - began) > self.timeout() * (1 + size / BYTES_PER_TIMEOUT):
                    raise StoreTimeout(f"it gave no answer in {math.ceil(waited)} s")
            failure, answer = process.connection.recv()
        except BaseException as error:
            process.end()
            if isinstance(error, EOFError):
                raise OSError("the process that reaches it has died") from None
            raise
        self._idle.append(process)
        if failure:
            raise failure(redacted(answer))
        return answer

    def close(self) -> None:
        """Ends every call, in whichever thread it waits."""
        self.timeout = lambda: 0
        while self._idle:
            self._idle.pop().end()

    def listing(self, recursive: bool = True) -> dict[str, Entry]:
        found = self._ask("listing", recursive, size=recursive * LISTED_BYTES * len(self._listed))
        entries = {file: Entry(*entry) for file, entry in found.items()}
        if recursive:
            self._listed = entries
        return entries

    def files(self) -> list[str]:
        try:
            return list(self.listing())
        except OSError as error:
            raise JobError(f"storage: cannot read {self.text}: {error}") from None

    def modes(self, paths: list[str]) -> dict[str, int]:
        """The permissions of each path. Empty if the store keeps none."""
        return self._ask("modes", paths, size=LISTED_BYTES * len(paths))

    def read(self, file: str) -> bytes:
        return self._ask("read", file, size=self._listed[file].size if file in self._listed else 0)

    def write(self, file: str, content: bytes, modes: dict[str, int] | None = None) -> None:
        """The file appears whole or not at all. It and its new folders are private, unless `modes` names them."""
        self._ask("write", file, content, modes or {}, size=len(content))

    def delete(self, path: str) -> None:
        self._ask("delete", path)
