"""The embedded Ray's workers are forks of one process, so that their second of imports is spent only once.

Importing this module is quick, so a command can start that process before it does its own imports.
"""

import contextlib
import gc
import marshal
import os
import resource
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

EMBEDDED_VARIABLES = {
    # Despite its name, this keeps every Ray process on loopback on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_worker_niceness": "0",  # At Ray's default of 15, any other busy process starves training.
    "OPENBLAS_NUM_THREADS": "1",
}
# Ray's serialiser imports the last two in every worker.
PRELOADED = ("rl_cluster.cluster.actors", "rl_cluster.methods.asynchronous_ppo", "pydantic.v1", "pyarrow.json")
_running: list["ForkServer"] = []


def socket_folder() -> str:
    """A new private folder for Unix sockets, whose paths may have only 107 bytes."""
    return tempfile.mkdtemp(prefix="rl", dir=None if len(tempfile.gettempdirb()) < 25 else "/tmp")


class ForkServer:
    def __init__(self) -> None:
        self._address = Path(socket_folder(), "forks")
        # It listens from now on, so a request can wait for the server's imports.
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self._address))
            listener.listen(socket.SOMAXCONN)
            # Ray writes a worker's title over its arguments, so they have to be long enough for one.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(listener.fileno()), str(self._address.parent).ljust(100)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                env=os.environ | EMBEDDED_VARIABLES,
                start_new_session=True,
            )

    @property
    def launcher(self) -> list[str]:
        """The arguments to put between Python and a worker's script."""
        return ["-I", "-S", str(Path(__file__).with_name("fork_request.py")), str(self._address)]

    def stop(self) -> None:
        """Kills it with all its workers and their children."""
        import psutil

        if self._process.poll() is None:
            self._process.send_signal(signal.SIGSTOP)  # Or else it could fork once more.
            for member in psutil.Process(self._process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        with self._process:
            self._process.kill()
        shutil.rmtree(self._address.parent, ignore_errors=True)
        if self in _running:
            _running.remove(self)


@contextlib.contextmanager
def fork_server() -> Iterator[ForkServer]:
    """The one that an outer block has started, or else a new one. It stops at the end of either block."""
    if not _running:
        _running.append(ForkServer())
    server = _running[0]
    try:
        yield server
    finally:
        server.stop()


def _serve(listener: socket.socket) -> None:
    """Returns in each fork, with the worker's command in `sys.argv`. The server itself ends with its standard input."""
    # Like Ray's other processes, so that a SIGTERM to all, as Slurm sends it, leaves a Ray to save from.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    for module in PRELOADED:
        import_module(module)
    gc.freeze()  # A collection would write to every object, and so copy the pages that the forks share.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The raylet would take a zombie for a living worker.
    with listener:
        while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
            with listener.accept()[0] as request:
                if not os.fork():
                    return _become_worker(request)
        shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)
    sys.exit()


def _become_worker(request: socket.socket) -> None:
    import numpy as np

    os.setsid()  # The raylet kills a worker's whole process group.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with request.makefile("rb") as message, open(os.devnull) as nothing:
        sys.argv, variables, open_files = marshal.loads(message.read())
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    os.environ.clear()
    os.environ.update(variables)
    resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
    with contextlib.suppress(OSError):  # As the raylet does, so that the kernel kills workers before the driver.
        Path("/proc/self/oom_score_adj").write_text("1000")
    np.random.seed()  # Simulators that draw from NumPy's global generator would all get the same numbers.
    request.sendall(b"!")


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
    runpy.run_path(sys.argv[0], run_name="__main__")
