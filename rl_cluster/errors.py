"""The ways in which a call ends badly."""

import traceback
from importlib import import_module
from pathlib import Path
from types import ModuleType

from rl_cluster.secrecy import redacted


class _Redacted(Exception):
    """Its message is printed, logged and stored, and often quotes the user's code, so it holds no secret."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(redacted(item) if isinstance(item, str) else item for item in arguments))


class JobError(_Redacted, ValueError):
    """The job or the call is wrong. The command exits with 2."""


class RunFailed(_Redacted, RuntimeError):
    """The run could not go on. The command exits with 1."""


class NonFinite(RunFailed):
    """A NaN or an infinity, caught before it reached anything that is kept."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work, and it has been saved in `path`."""

    def __init__(self, signal_number: int, path: Path) -> None:
        super().__init__(f"stopped by signal {signal_number}; saved in {path}")
        self.signal_number = signal_number
        self.path = path


class Terminated(SystemExit):
    """SIGTERM ends a command, as opposed to a `sys.exit` in the user's code."""


def user_traceback(error: BaseException) -> str:
    """The traceback from where our own code handed over to the user's."""
    report = traceback.TracebackException.from_exception(error)
    package = Path(__file__).parent
    ours = [i for i, frame in enumerate(report.stack) if package in Path(frame.filename).parents]
    theirs = report.stack[ours[-1] + 1 :] if ours else []
    if theirs:
        report.stack[:] = [frame for frame in theirs if not frame.filename.startswith("<frozen")]
    return redacted("".join(report.format()).rstrip())


def missing_extra(purpose: str, extra: str) -> JobError:
    return JobError(f"{purpose} needs the '{extra}' extra. In the rl_cluster checkout, run: pip install '.[{extra}]'")


def import_extra(module: str, purpose: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError:
        raise missing_extra(purpose, extra) from None
