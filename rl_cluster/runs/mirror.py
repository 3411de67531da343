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
from rl_cluster.runs.claims import Claim
from rl_cluster.runs.run_folder import JOB
from rl_cluster.runs.signals import StopRequest
from rl_cluster.runs.storage import CODE, Saved, checkpoint_of, is_partial, read_together, worth_copying
from rl_cluster.runs.store import PATIENCE_SECONDS, Entry, NoAnswer, Stored

MIRROR_SECONDS = 5
# After a signal, one call may take the first of these, and the last copy the second.
HURRIED_SECONDS, LAST_COPY_SECONDS = 3.0, 10.0
FOLDER_BITS = {None: 0o777, "group": 0o770, "owner": 0o700}
Stamp = tuple[int, int, int]  # When a file changed, its size and its mode.


def _scan(folder: Path) -> dict[str, Stamp]:
    stamps = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):  # The run has removed it meanwhile.
                if path.is_file():
                    status = path.stat()
                    stamps[str(path.relative_to(folder))] = status.st_mtime_ns, status.st_size, status.st_mode
    return {file: stamps[file] for file in worth_copying(stamps)}


def _checkpoints(files: Iterable[str]) -> dict[Saved, list[str]]:
    grouped = defaultdict(list)
    for file in files:
        if saved := checkpoint_of(file):
            grouped[saved].append(file)
    return dict(grouped)


def _newest(files: Iterable[str], kind: str) -> dict[str, Saved]:
    """For the run, or for each trial."""
    return {saved.run: saved for saved in sorted(_checkpoints(files)) if saved.kind == kind}


def _refuse_unless_continued(stored: Stored, listed: dict[str, Entry], folder: Path, here: dict[str, Stamp]) -> None:
    """The folder must have come from what is stored, so that sending it loses nothing.

    The proof is the stored run's newest checkpoint. A folder that has moved past that one proves it by the event files:
    each start of a run writes one under a name of its own, and only ever appends to it.
    """
    there = worth_copying(listed)
    events = [file for file in there if "tensorboard/events." in file and not file.startswith(f"{CODE}/")]
    lacking = {
        file.partition("tensorboard/")[0]: file for file in events if here.get(file, (0, -1))[1] < listed[file].size
    }
    their_latest, our_latest = _newest(there, "latest"), _newest(here, "latest")
    their_best, our_best = _newest(there, "best"), _newest(here, "best")
    records = [file for saved in their_latest.values() if (file := f"{saved.path}/{RECORD}") in here]
    related = any(file in here for file in events)
    for file, record in zip(records, read_together(stored, stored.read, records), strict=True):
        run = file.partition("checkpoints/")[0]
        if record != (folder / file).read_bytes():
            lacking[run] = their_latest[run].path
        elif run in their_best and (run not in our_best or our_best[run] < their_best[run]):
            lacking[run], related = their_best[run].path, True
        else:
            lacking.pop(run, None)
            related = True
    for run, saved in their_latest.items():
        if run not in our_latest or our_latest[run] < saved:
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
    # A run that has hardly begun has no proof but that its job names this store.
    named = JOB in here and read_settings(folder / JOB).get("storage") == stored.text
    if lacking or (there and not related and not named):
        raise JobError(f"{taken}; use another folder name")


class Mirror:
    def __init__(self, text: str, folder: Path, request: StopRequest, readers: str | None = None) -> None:
        self._folder, self._request, self._readers = folder.resolve(), request, readers
        self._ended = threading.Event()
        self._last_copy_began: float | None = None
        self._stored = Stored(text, self._folder.name, self._patience)
        self._claim = Claim(self._stored, self._hurried)
        self._sent: dict[str, tuple[Stamp, int]] = {}  # Each file as it was, and how many bytes went.
        self._failure: Exception | None = None  # That of the most recent copy.

    def _hurried(self) -> bool:
        """Also while the last copy waits for an earlier one to end."""
        return bool(self._request.signal_number) or (self._ended.is_set() and not self._last_copy_began)

    def _patience(self) -> float:
        if not self._hurried():
            return PATIENCE_SECONDS
        overdue = self._last_copy_began and time.monotonic() - self._last_copy_began > LAST_COPY_SECONDS
        return 0 if overdue else HURRIED_SECONDS

    def check(self) -> None:
        """Refuses what can be refused before the run begins. Only a folder that exists is claimed for this."""
        if self._stored.lacks_parent():
            raise JobError(f"storage: the folder that should hold {self._stored.text} does not exist")
        if self._stored.local_path and self._folder in self._stored.local_path.parents:
            raise JobError(f"storage: {self._stored.text} lies inside the run folder, so it cannot keep a copy of it")
        if (self._folder / JOB).exists():
            self.begin()
        else:
            _refuse_unless_continued(self._stored, self._stored.listing(), self._folder, {})

    def begin(self) -> None:
        listed, here = self._enter()
        # The folder has come from the stored run, so these checkpoints are the same on both sides.
        for saved, files in _checkpoints(worth_copying(listed)).items():
            if saved.kind in ("latest", "kept"):
                self._sent |= {file: (here[file], here[file][1]) for file in files if file in here}

    def _enter(self) -> tuple[dict[str, Entry], dict[str, Stamp]]:
        self._claim.take()
        try:
            listed, here = self._stored.listing(), _scan(self._folder)
            _refuse_unless_continued(self._stored, listed, self._folder, here)
        except (JobError, FileNotFoundError):
            self._claim.release()
            raise
        return listed, here

    def _hold(self) -> None:
        """Comes before each change. If the claim has lapsed, the run may have been resumed elsewhere."""
        if not self._claim.renew():
            self._enter()

    def send(self) -> None:
        """Goes by what the store lists, and so heals one that has lost files."""
        self._hold()
        if self._stored.local_path == self._folder:  # The stored copy itself is being resumed.
            return
        listed, here = self._stored.listing(), _scan(self._folder)
        checkpoints = _checkpoints(here)

        def send_together(files: list[str]) -> bool:
            """False if the run has removed one of them meanwhile."""
            stale = [
                file for file in files if file not in listed or self._sent.get(file) != (here[file], listed[file].size)
            ]
            try:
                contents = {file: (self._folder / file).read_bytes() for file in stale}
                paths = {path for file in stale for path in (Path(file), *Path(file).parents)}
                modes = {str(path): (self._folder / path).stat().st_mode for path in paths}
                modes["."] = self._folder.stat().st_mode & FOLDER_BITS[self._readers]
            except FileNotFoundError:
                return False
            for file, content in contents.items():
                self._hold()
                self._stored.write(file, content, modes)
                self._sent[file] = here[file], len(content)
            return True

        # What a resume needs goes first, in case this copy is cut short.
        send_together([JOB] if JOB in here else [])
        newest = [saved for kind in ("latest", "best", "contender") for saved in _newest(here, kind).values()]
        arrived = {(saved.run, saved.kind) for saved in newest if send_together(checkpoints[saved])}
        for file in (file for file in here if file != JOB and not checkpoint_of(file)):
            send_together([file])
        for saved in sorted(checkpoints.keys() - newest, reverse=True):
            send_together(checkpoints[saved])
        for saved, files in _checkpoints(listed).items():
            # A checkpoint goes only once its successor is there. A contender has none, and a kept one stays.
            successor = "latest" if saved.kind == "contender" else saved.kind
            if saved not in checkpoints and (saved.run, successor) in arrived:
                self._hold()
                self._stored.delete(saved.path)
                for file in files:
                    self._sent.pop(file, None)
        with suppress(OSError):  # They do no harm where they are.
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
        """What kept the copy from being whole, if anything did."""
        self._ended.set()
        # The sender may be in the middle of a long copy, and the time after a signal covers that too.
        while sender.is_alive() and not self._request.signal_number:
            sender.join(0.1)
        self._last_copy_began = time.monotonic()
        sender.join()
        self._try_to_send()
        return self._failure

    def close(self) -> None:
        with closing(self._stored), suppress(OSError):  # A claim that stays behind expires.
            if not isinstance(self._failure, NoAnswer):
                self._stored.patience = lambda: HURRIED_SECONDS
                self._claim.release()


@contextmanager
def _refusing(text: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JobError(f"storage: cannot keep a copy of the run in {text}: {error}") from None


def check_storage(job: Job, folder: Path | None) -> None:
    """Refuses a store that cannot take the run, and makes no run folder. None: the folder has no name yet."""
    if job.storage is None:
        return
    with _refusing(job.storage):
        trial_name = f".check-{secrets.token_hex(4)}"
        with closing(Mirror(job.storage, folder or Path(trial_name), StopRequest())) as mirror:
            mirror.check()
        with closing(Stored(job.storage, trial_name)) as stored:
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
        with _refusing(job.storage):
            mirror.begin()
        sender = threading.Thread(target=mirror.keep_sending, daemon=True)
        sender.start()
        went_well = False
        try:
            yield
            went_well = True
        finally:
            if failure := mirror.send_last(sender):
                advice = ". Resuming the run sends the rest" * isinstance(failure, OSError)
                message = f"the run is in {folder}, but its copy in {job.storage} is behind: {failure}{advice}"
                if went_well and not request.signal_number:
                    raise RunFailed(message)
                print(message, file=sys.stderr)  # The signal, or the run's own error, decides how the call ends.
