"""The process that touches a store on behalf of `Stored`.

A call to a frozen store cannot be interrupted, and a thread that is stuck in pyarrow's S3 client keeps Python from
exiting. A process can be killed. This file runs as a script, and imports nothing of ours, so that it starts quickly.
"""

import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path, PurePosixPath

from pyarrow import fs

OBJECT_STORES = ("s3", "gcs")  # A file appears there whole or not at all, and needs no folder.


class Folder:
    """The folder called `name` under `uri`. Each method is a request that `Stored` can make."""

    def __init__(self, uri: str, name: str) -> None:
        self._filesystem, base = fs.FileSystem.from_uri(uri)
        self._base, self._root = Path(base), Path(base, name)
        self._local = self._filesystem.type_name == "local"

    def locate(self) -> tuple[str, Path | None, bool]:
        """The folder's name; and on a mounted disk, its real path and whether the folder above `uri` is missing."""
        if not self._local:
            return self._root.name, None, False
        return self._root.name, self._root.resolve(), not self._base.parent.is_dir()

    def listing(self, recursive: bool) -> dict[str, tuple[int, int]]:
        selector = fs.FileSelector(str(self._root), allow_not_found=True, recursive=recursive)
        files = (item for item in self._filesystem.get_file_info(selector) if item.is_file)
        return {str(PurePosixPath(item.path).relative_to(self._root)): (item.size, item.mtime_ns) for item in files}

    def modes(self, paths: list[str]) -> dict[str, int]:
        modes = {}
        for path in paths if self._local else []:
            with suppress(FileNotFoundError):
                modes[path] = (self._root / path).stat().st_mode
        return modes

    def read(self, file: str) -> bytes:
        with self._filesystem.open_input_stream(str(self._root / file), compression=None) as stream:
            return stream.read()

    def write(self, file: str, content: bytes, modes: dict[str, int]) -> None:
        path = self._root / file
        if self._local:
            self._write_locally(file, content, modes)
        elif self._filesystem.type_name in OBJECT_STORES:
            try:
                self._put(path, content)
            except OSError:  # The bucket may be missing. This makes it if the URI allows, or raises a clearer error.
                self._filesystem.create_dir(str(path.parent))
                self._put(path, content)
        else:
            partial = path.with_name(f".{path.name}.partial")
            self._filesystem.create_dir(str(path.parent))
            self._put(partial, content)
            self._filesystem.move(str(partial), str(path))

    def _put(self, path: Path, content: bytes) -> None:
        with self._filesystem.open_output_stream(str(path), compression=None) as stream:
            stream.write(content)

    def _write_locally(self, file: str, content: bytes, modes: dict[str, int]) -> None:
        """Everything begins private, and is then opened as far as `modes` says."""
        self._base.mkdir(parents=True, exist_ok=True)
        for folder in reversed(Path(file).parents):
            (self._root / folder).mkdir(0o700, exist_ok=True)
            if str(folder) in modes:
                _set_mode(self._root / folder, modes[str(folder)] | 0o700)
        path = self._root / file
        descriptor, partial = tempfile.mkstemp(".partial", ".", path.parent)
        try:
            with open(descriptor, "wb") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(descriptor)
            _set_mode(Path(partial), modes.get(file, 0o600))
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)

    def delete(self, path: str) -> None:
        """A file, or a folder with all that it holds."""
        target = str(self._root / path)
        with suppress(FileNotFoundError):
            is_folder = self._filesystem.get_file_info(target).type == fs.FileType.Directory
            (self._filesystem.delete_dir if is_folder else self._filesystem.delete_file)(target)


def _set_mode(path: Path, mode: int) -> None:
    with suppress(OSError):  # Some mounts have no modes, and a folder may be a colleague's.
        # A shared folder passes its group on through the set-group-id bit, so that bit stays.
        path.chmod(mode & 0o777 | path.stat().st_mode & 0o2000)


def _exit_with_parent(parent: int) -> None:
    """Exits when the parent dies. Otherwise a stuck write could land long after its run was killed."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def _serve(connection: Connection) -> None:
    location, folder = connection.recv(), None
    while True:
        request, arguments = connection.recv()
        try:
            folder = folder or Folder(*location)
            connection.send((None, getattr(folder, request)(*arguments)))
        except Exception as error:
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
            connection.send((kind, str(error)))


if __name__ == "__main__":
    # A scheduler signals every process of a job, and this one must stay to send the last checkpoint.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=[int(sys.argv[2])], daemon=True).start()
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
