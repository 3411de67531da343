"""Keeps a copy of a live run's folder in the job's storage."""

import os
import secrets
import shlex
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from rl_cluster.errors import JobError, RunFailed
from rl_cluster.job import Job
from rl_cluster.job_file import read_settings, readers_within
from rl_cluster.runs.checkpoints import RECORD
from rl_cluster.runs.lease import Lease
from rl_cluster.runs.replay_files import REPLAY
from rl_cluster.runs.run_folder import JOB
from rl_cluster.runs.signals import StopRequest
from rl_cluster.runs.storage import CODE, CheckpointFolder, checkpoint_of, is_partial, read_in_parallel, worth_copying
from rl_cluster.runs.store import TIMEOUT_SECONDS, Entry, Stored, StoreTimeout

MIRROR_SECONDS = 5
# After a signal: the timeout of each call, and the time allowed for the whole last copy.
STOPPING_TIMEOUT_SECONDS, LAST_COPY_SECONDS = 3.0, 10.0
REPLAY_FIRST_BYTES = 32_000_000
FOLDER_BITS = {None: 0o777, "group": 0o770, "owner": 0o700}
Stat = tuple[int, int, int]  # When a file changed, its size and its mode.


def _scan(folder: Path) -> dict[str, Stat]:
    stats = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):  # The run has removed it meanwhile.
                if path.is_file():
                    status = path.stat()
                    stats[str(path.relative_to(folder))] = status.st_mtime_ns, status.st_size, status.st_mode
    return {file: stats[file] for file in worth_copying(stats)}


def _checkpoints(files: Iterable[str]) -> dict[CheckpointFolder, list[str]]:
    grouped = defaultdict(list)
    for file in files:
        if saved := checkpoint_of(file):
            grouped[saved].append(file)
    return dict(grouped)


def _newest(files: Iterable[str], kind: str) -> dict[str, CheckpointFolder]:
    """The newest checkpoint of that kind for the run, or for each trial of a sweep."""
    return {saved.run: saved for saved in sorted(_checkpoints(files)) if saved.kind == kind}


def _refuse_unless_continued(stored: Stored, listed: dict[str, Entry], folder: Path, local: dict[str, Stat]) -> None:
    """The folder must have come from what is stored, so that sending it loses nothing.

    The proof is the stored run's newest checkpoint. A folder that has moved past that one proves it by the event files:
    each start of a run writes one under a name of its own, and only ever appends to it.
    """
    remote = worth_copying(listed)
    events = [file for file in remote if "tensorboard/events." in file and not file.startswith(f"{CODE}/")]
    lacking = {
        file.partition("tensorboard/")[0]: file for file in events if local.get(file, (0, -1))[1] < listed[file].size
    }
    remote_latest, local_latest = _newest(remote, "latest"), _newest(local, "latest")
    remote_best, local_best = _newest(remote, "best"), _newest(local, "best")
    records = [file for saved in remote_latest.values() if (file := f"{saved.path}/{RECORD}") in local]
    related = any(file in local for file in events)
    for file, record in zip(records, read_in_parallel(stored, stored.read, records), strict=True):
        run = file.partition("checkpoints/")[0]
        if record != (folder / file).read_bytes():
            lacking[run] = remote_latest[run].path
        elif run in remote_best and (run not in local_best or local_best[run] < remote_best[run]):
            lacking[run], related = remote_best[run].path, True
        else:
            lacking.pop(run, None)
            related = True
    for run, saved in remote_latest.items():
        if run not in local_latest or local_latest[run] < saved:
            lacking[run] = saved.path
    taken = f"storage: {stored.text} already holds a run called {stored.name}"
    if lacking and related:
        place, mark, options = stored.text.partition("?")
        uri = shlex.quote(f"{place.rstrip('/')}/{stored.name}{mark}{options}")
        raise JobError(
            f"{taken}, and {folder} is an older copy of it or has diverged from it: it lacks the stored "
            f"{min(lacking.values())}. Rename the folder to go on from here, or get the stored run with: "
            f"rl-cluster fetch {uri} --out DIR"
        )
    # A run with no checkpoint or events yet is recognised only by its job naming this store.
    named = JOB in local and read_settings(folder / JOB).get("storage") == stored.text
    if lacking or (remote and not related and not named):
        raise JobError(f"{taken}; use another folder name")


class Mirror:
    def __init__(self, text: str, folder: Path, request: StopRequest, readers: str | None = None) -> None:
        self._folder, self._request, self._readers = folder.resolve(), request, readers
        self._ended = threading.Event()
        self._last_copy_began: float | None = None
        self._stored = Stored(text, self._folder.name, self._timeout)
        self._lease = Lease(self._stored, self._stopping)
        self._sent: dict[str, tuple[Stat, int]] = {}  # Each file's stat when sent, and the bytes sent.
        self._failure: Exception | None = None  # The error of the most recent copy.

    def _stopping(self) -> bool:
        """True after a signal, and also while the last copy waits for an earlier one to end."""
        return bool(self._request.signal_number) or (self._ended.is_set() and not self._last_copy_began)

    def _timeout(self) -> float:
        if not self._stopping():
            return TIMEOUT_SECONDS
        overdue = self._last_copy_began and time.monotonic() - self._last_copy_began > LAST_COPY_SECONDS
        return 0 if overdue else STOPPING_TIMEOUT_SECONDS

    def check(self) -> None:
        """Refuses an unusable store before the run begins. It takes the lease only for a run folder that exists."""
        if self._stored.lacks_parent:
            raise JobError(f"storage: the folder that should hold {self._stored.text} does not exist")
        if self._stored.local_path and self._folder in self._stored.local_path.parents:
            raise JobError(f"storage: {self._stored.text} lies inside the run folder, so it cannot keep a copy of it")
        if (self._folder / JOB).exists():
            self.begin()
        else:
            _refuse_unless_continued(self._stored, self._stored.listing(), self._folder, {})

    def begin(self) -> None:
        listed, local = self._take_lease()
        # The folder has come from the stored run, so these checkpoints are the same on both sides.
        for saved, files in _checkpoints(worth_copying(listed)).items():
            if saved.kind in ("latest", "kept", REPLAY):
                self._sent |= {file: (local[file], local[file][1]) for file in files if file in local}

    def _take_lease(self) -> tuple[dict[str, Entry], dict[str, Stat]]:
        self._lease.take()
        try:
            listed, local = self._stored.listing(), _scan(self._folder)
            _refuse_unless_continued(self._stored, listed, self._folder, local)
        except (JobError, FileNotFoundError):
            self._lease.release()
            raise
        return listed, local

    def _keep_lease(self) -> None:
        """Called before each change. After a lapse the store is checked again: the run may have resumed elsewhere."""
        if not self._lease.renew():
            self._take_lease()

    def send(self) -> None:
        """Sends what the store's listing lacks, so files that the store has lost are sent again."""
        self._keep_lease()
        if self._stored.local_path == self._folder:  # The stored copy itself is being resumed.
            return
        listed, local = self._stored.listing(), _scan(self._folder)
        checkpoints = _checkpoints(local)

        def send_together(files: list[str]) -> bool:
            """Sends the files that have changed. Returns False if the run has removed one of them meanwhile."""
            stale = [
                file for file in files if file not in listed or self._sent.get(file) != (local[file], listed[file].size)
            ]
            try:
                contents = {file: (self._folder / file).read_bytes() for file in stale}
                paths = {path for file in stale for path in (Path(file), *Path(file).parents)}
                modes = {str(path): (self._folder / path).stat().st_mode for path in paths}
                modes["."] = self._folder.stat().st_mode & FOLDER_BITS[self._readers]
            except FileNotFoundError:
                return False
            for file, content in contents.items():
                self._keep_lease()
                self._stored.write(file, content, modes)
                self._sent[file] = local[file], len(content)
            return True

        # What a resume needs goes first, in case this copy is cut short.
        send_together([JOB] if JOB in local else [])
        # A checkpoint should not arrive before its replay, unless that is so much that it might not arrive at all.
        pieces = sorted(saved for saved in checkpoints if saved.kind == REPLAY)
        backlog = sum(local[file][1] for saved in pieces for file in checkpoints[saved] if file not in listed)
        early = pieces if backlog <= REPLAY_FIRST_BYTES else []
        for saved in early:
            send_together(checkpoints[saved])
        newest = [saved for kind in ("latest", "best", "contender") for saved in _newest(local, kind).values()]
        arrived = {(saved.run, saved.kind) for saved in newest if send_together(checkpoints[saved])}
        for file in (file for file in local if file != JOB and not checkpoint_of(file)):
            send_together([file])
        for saved in sorted(checkpoints.keys() - {*early, *newest}, reverse=True):
            send_together(checkpoints[saved])
        for saved, files in _checkpoints(listed).items():
            # A checkpoint is deleted only after its successor has arrived. For a `contender` or a piece of replay
            # that is a `latest`. A `kept` one is never counted as arrived, so none of those is ever deleted.
            successor = "latest" if saved.kind in ("contender", REPLAY) else saved.kind
            if saved not in checkpoints and (saved.run, successor) in arrived:
                self._keep_lease()
                self._stored.delete(saved.path)
                for file in files:
                    self._sent.pop(file, None)
        with suppress(OSError):  # Leftovers of interrupted writes do no harm if they stay.
            for file in filter(is_partial, listed):
                self._stored.delete(file)

    def _try_to_send(self) -> None:
        try:
            self.send()
        except (OSError, JobError) as error:
            self._failure = error
        else:
            self._failure = None

    def keep_sending(self) -> None:
        while not self._ended.wait(MIRROR_SECONDS):
            before = self._failure
            self._try_to_send()
            if type(self._failure) is not type(before) and not self._ended.is_set():
                news = f"is falling behind: {self._failure}" if self._failure else "has caught up"
                print(f"the run's copy in {self._stored.text} {news}", file=sys.stderr)

    def send_last(self, sender: threading.Thread) -> Exception | None:
        """Makes the last copy. Returns the error that left it incomplete, if any."""
        self._ended.set()
        # The sender may be in a long copy. After a signal, that wait counts towards LAST_COPY_SECONDS.
        while sender.is_alive() and not self._request.signal_number:
            sender.join(0.1)
        self._last_copy_began = time.monotonic()
        sender.join()
        self._try_to_send()
        return self._failure

    def close(self) -> None:
        with closing(self._stored), suppress(OSError):  # A lease that cannot be released expires by itself.
            if not isinstance(self._failure, StoreTimeout):
                self._stored.timeout = lambda: STOPPING_TIMEOUT_SECONDS
                self._lease.release()


@contextmanager
def _refusing_unreachable(text: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JobError(f"storage: cannot keep a copy of the run in {text}: {error}") from None


def check_storage(job: Job, folder: Path | None) -> None:
    """Refuses a store that cannot take the run, and makes no run folder. None: the folder has no name yet."""
    if job.storage is None:
        return
    with _refusing_unreachable(job.storage):
        test_name = f".check-{secrets.token_hex(4)}"
        with closing(Mirror(job.storage, folder or Path(test_name), StopRequest())) as mirror:
            mirror.check()
        with closing(Stored(job.storage, test_name)) as stored:
            stored.write("check", b"")
            stored.delete("")


@contextmanager
def mirrored(job: Job, folder: Path, request: StopRequest | None = None) -> Iterator[None]:
    """Keeps a copy of `folder` under `job.storage` while the block runs, and once more as it ends."""
    if job.storage is None:
        yield
        return
    request = request or StopRequest()
    # The store lies outside the folders that may keep the job private. Submitted code is in the run's own folder,
    # which is private on every head, so there only the job can tell.
    submitted = Path(job.workdir) == folder.resolve() / CODE
    readers = job.readers if submitted else readers_within(Path(job.workdir), job.readers)
    with closing(Mirror(job.storage, folder, request, readers)) as mirror:
        with _refusing_unreachable(job.storage):
            mirror.begin()
        sender = threading.Thread(target=mirror.keep_sending, daemon=True)
        sender.start()
        succeeded = False
        try:
            yield
            succeeded = True
        finally:
            if failure := mirror.send_last(sender):
                advice = ". Resuming the run sends the rest" * isinstance(failure, OSError)
                message = f"the run is in {folder}, but its copy in {job.storage} is behind: {failure}{advice}"
                if succeeded and not request.signal_number:
                    raise RunFailed(message)
                print(message, file=sys.stderr)  # The signal, or the run's own error, decides how the call ends.
