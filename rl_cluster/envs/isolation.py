"""A copy of a simulator in a process of its own, for simulators whose copies would disturb each other.

Each is a fork of a new interpreter that has imported rl_cluster and none of the user's code.
"""

import contextlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium

from rl_cluster.envs.env_batch import info_numbers
from rl_cluster.envs.interface import checked_step
from rl_cluster.envs.loading import users_code
from rl_cluster.envs.observations import MASK
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.forking import USUAL_HANDLERS


def python_running(function: Callable[[int], None], descriptor: int) -> list[str]:
    """The command for a new interpreter that imports as this one does, and calls one of our functions."""
    # This process may have found the package through a current folder that it has left since.
    home = str(Path(__file__).parents[2])
    call = f"from {function.__module__} import {function.__name__} as main; main(int(sys.argv[1]))"
    import_path = sys.path if home in sys.path else [home, *sys.path]
    return [sys.executable, "-c", f"import sys; sys.path[:] = sys.argv[2:]; {call}", str(descriptor), *import_path]


class _Forker:
    """It ends with the last copy that refers to it."""

    def __init__(self) -> None:
        self.requests, theirs = socket.socketpair()
        with theirs:
            command = python_running(fork_copies, theirs.fileno())
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        weakref.finalize(self, _stop, self.process, self.requests, os.getpid())


def _stop(process: subprocess.Popen[bytes], requests: socket.socket, owner: int) -> None:
    requests.close()
    if os.getpid() == owner:
        process.kill()
        process.wait()


_forkers: weakref.WeakSet[_Forker] = weakref.WeakSet()


class IsolatedCopy(gymnasium.Env[Any, Any]):
    """Of `info`, it passes on what rl_cluster reads: the action mask, and the numbers at an episode's end."""

    def __init__(self, make: Callable[[], Any]) -> None:
        try:
            maker = cloudpickle.dumps(make)
        except Exception as error:
            raise JobError(
                f"the environment cannot be sent to a process of its own ({error}); make such objects inside it"
            ) from None
        self._forker: _Forker | None = next((one for one in _forkers if one.process.poll() is None), None) or _Forker()
        _forkers.add(self._forker)
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._forker.requests, [b"!"], [theirs.fileno()])
        self._connection = Connection(ours.detach())
        self._methods: dict[str, Callable[..., Any]] = {}
        self.metadata = self._ask((os.getcwd(), sys.path, dict(os.environ), maker))

    def _ask(self, request: Any) -> Any:
        try:
            self._connection.send_bytes(pickle.dumps(request, -1))
            answer = pickle.loads(self._connection.recv_bytes())
        except BaseException as error:
            self._connection.close()  # Or else this answer would be taken for the next request's.
            if isinstance(error, EOFError | OSError):
                raise RunFailed("the process of one copy of the environment has died") from None
            raise
        if isinstance(answer, JobError | RunFailed):
            raise answer
        return answer

    def _call(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        return self._ask((name, arguments, keywords))

    def reset(self, **keywords: Any) -> Any:
        return self._call("reset", **keywords)

    def step(self, action: Any) -> Any:
        return self._call("step", action)

    def render(self) -> Any:
        return self._call("render")

    def get_wrapper_attr(self, name: str) -> Any:
        """Methods only."""
        if name not in self._methods and not self._call("has_wrapper_attr", name):
            raise AttributeError(name)
        return self._methods.setdefault(name, partial(self._call, name))

    def close(self) -> None:
        try:
            if not self._connection.closed:
                self._call("close")
        finally:
            self._connection.close()
            self._forker = None


def fork_copies(descriptor: int) -> None:
    """The forker's main loop: a process for each connection that it is sent."""
    import rl_cluster.envs.task  # noqa: F401 (every copy needs it)

    _leave_signals_to_the_owner()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=descriptor) as requests:
        while (connections := socket.recv_fds(requests, 1, 1)[1]) and os.fork():
            os.close(connections[0])
    if connections:
        os.set_inheritable(connections[0], False)
        _serve_copy(Connection(connections[0]))


def _leave_signals_to_the_owner() -> None:
    """Ctrl-C reaches the whole process group, and the run needs its environments until it has been saved."""
    for number in USUAL_HANDLERS:
        signal.signal(number, lambda *_: None)


def _serve_copy(connection: Connection) -> None:
    _leave_signals_to_the_owner()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    threading.Thread(target=_end_with_the_owner, args=[connection.fileno()], daemon=True).start()
    env = None
    with contextlib.suppress(EOFError, OSError):
        while True:
            request = connection.recv_bytes()
            try:
                with users_code("the environment, in its own process,"):
                    if env is None:
                        env = _made(*pickle.loads(request))
                        answer = pickle.dumps({"render_fps": env.metadata.get("render_fps")})
                    else:
                        answer = pickle.dumps(_answer(env, *pickle.loads(request)), -1)
            except (JobError, RunFailed) as error:
                answer = pickle.dumps(error)
            sys.stdout.flush()
            connection.send_bytes(answer)
    _end()


def _made(folder: str, import_path: list[str], variables: dict[str, str], maker: bytes) -> Any:
    import numpy as np

    os.chdir(folder)
    sys.path[:] = import_path
    os.environ.update(variables)
    np.random.seed()  # All forks would draw the same numbers.
    return pickle.loads(maker)()


def _answer(env: Any, name: str, arguments: Any, keywords: dict[str, Any]) -> Any:
    result = env.get_wrapper_attr(name)(*arguments, **keywords)
    if name not in ("reset", "step"):
        return result
    *others, info = checked_step(result) if name == "step" else result
    numbers = info_numbers(info) if any(others[2:]) else {}
    return *others, numbers | ({MASK: info[MASK]} if MASK in info else {})


def _end_with_the_owner(descriptor: int) -> None:
    """Even in the middle of a step that never returns."""
    hang_up = select.poll()
    hang_up.register(descriptor, select.POLLHUP)
    hang_up.poll()
    _end()


def _end() -> None:
    import psutil

    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    os._exit(0)
