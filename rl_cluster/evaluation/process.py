"""The evaluator in a process of its own, which is replaced if it hangs or dies.

It is a child of the driver and not a Ray actor. So it claims no CPU slot, it has whatever let the driver check the
environment, it starts while Ray does, and it can do the final evaluation after Ray has gone.
"""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Generator
from concurrent import futures
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Self

import cloudpickle

from rl_cluster.background import in_thread
from rl_cluster.clock import awake_time
from rl_cluster.envs.env_batch import Halted, Watch
from rl_cluster.envs.isolation import python_running
from rl_cluster.envs.loading import users_code
from rl_cluster.errors import JobError, RunFailed
from rl_cluster.evaluation.evaluator import Evaluator
from rl_cluster.evaluation.results import EvalResult, OutOfTime, Request
from rl_cluster.training.packed_plan import pack_with, unpacked_in
from rl_cluster.training.plan import CLOSE_SECONDS, Plan

HEARTBEAT_SECONDS = 0.25
# On top of step_timeout, for the imports of a new process.
STARTING_SECONDS = 20.0
# An evaluator that is told to stop gets no time to close its environments if it has been silent for so long.
HALTING_SECONDS = 2.0
OPENING, PLAYING = "opening", "playing"


class EvaluatorProcess:
    """Runs can follow one another in it: each begins with `assign` and ends with `close`. `stop` ends the process."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._answer: futures.Future[Any] | None = None
        self._has_plan = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def start(self) -> None:
        """The first request starts the process too; starting it sooner hides the time that its imports take."""
        if self._process:
            return
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                python_running(serve, theirs.fileno()),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the driver, which then ends this process in good order.
            )

    def assign(self, plan: Plan, variables: dict[str, str]) -> Self:
        self.plan, self._assignment = plan, (pack_with(cloudpickle.dumps, plan), variables)
        return self

    def _send(self, *messages: Any) -> futures.Future[Any]:
        """Sends and receives in a thread, because even a send blocks if the evaluator's process is frozen."""
        connection = self._connection

        def talk() -> Any:
            for message in messages:
                connection.send(message)
            while isinstance(message := connection.recv(), str):
                self._heartbeat = message, awake_time()
            return message

        self._heartbeat = OPENING, awake_time()
        self._answer = in_thread(talk)
        return self._answer

    def play(self, request: Request) -> Generator[None, None, EvalResult]:
        """Yields until the result is there, and raises RunFailed if the simulator fails."""
        request = request.starting_at(awake_time())
        self.start()
        assert self._process
        task, timeout = self.plan.for_evaluation().task, self.plan.step_timeout
        timeouts = {PLAYING: timeout, OPENING: timeout + STARTING_SECONDS + 10 * task.start_seconds}
        answer = self._send(*([] if self._has_plan else [self._assignment]), request)
        self._has_plan = True
        try:
            while not answer.done() and self._process.poll() is None:
                doing, heartbeat_at = self._heartbeat
                if awake_time() - heartbeat_at > timeouts[doing] + HEARTBEAT_SECONDS:
                    self._kill()
                    raise RunFailed(f"the evaluator hung for over {timeouts[doing]:g} s (step_timeout)")
                if awake_time() > request.deadline + HALTING_SECONDS:
                    raise OutOfTime
                yield
        finally:
            if not answer.done() and self._process and self._process.poll() is None:
                self.stop()
        if not answer.done() or answer.exception():
            code = self._kill()
            raise RunFailed(f"the evaluator died ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})")
        if isinstance(outcome := answer.result(), Exception):
            self.stop()  # As with a worker, a new process leaves behind whatever state the error spoilt.
            raise outcome
        return outcome

    def wait(self, seconds: float) -> None:
        """Returns early if a result comes."""
        futures.wait([self._answer] if self._answer else [], seconds)

    def interrupt(self) -> None:
        """`play` never blocks here."""

    def close(self) -> None:
        if self._process and self._has_plan:
            try:
                self._send(None).result(CLOSE_SECONDS + 2 * self.plan.task.step_seconds)
                self._has_plan = False
            except (OSError, EOFError):  # A timeout is one of these.
                self._kill()

    def stop(self) -> None:
        if self._process and self._has_plan:
            self._process.terminate()
            stuck = awake_time() - self._heartbeat[1] > HALTING_SECONDS and not (self._answer and self._answer.done())
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0 if stuck else CLOSE_SECONDS)
        self._kill()

    def _kill(self) -> int:
        """The simulator's own child processes go too. Returns the exit status."""
        process, self._process, self._has_plan = self._process, None, False
        if not process:
            return 0
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        return process.wait()


AnyEvaluator = Evaluator | EvaluatorProcess


def serve(descriptor: int) -> None:
    """The child's main loop. A tuple assigns a run, a request is played, and None closes the run."""
    os.set_inheritable(descriptor, False)
    connection, watch, sending = Connection(descriptor), Watch(), threading.Lock()
    evaluator: Evaluator | None = None
    busy = waiting = False

    def send_heartbeats(driver: int) -> None:
        """Silence tells the driver that one call into the simulator has not returned."""
        seen = None
        while os.getppid() == driver:
            now = watch.calls, OPENING if not evaluator or evaluator.opening else PLAYING
            with sending, contextlib.suppress(OSError):
                if busy and evaluator and (now != seen or not watch.in_environment):
                    connection.send(now[1])
                    seen = now
            time.sleep(HEARTBEAT_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(CLOSE_SECONDS)
        os.killpg(0, signal.SIGKILL)

    def halt(number: int, frame: Any) -> None:
        nonlocal waiting
        watch.halted = True
        if waiting:  # Otherwise the next call into the simulator sees it, and no call is cut in two.
            waiting = False
            raise Halted

    signal.signal(signal.SIGTERM, halt)
    threading.Thread(target=send_heartbeats, args=[os.getppid()], daemon=True).start()
    run, assignment = contextlib.ExitStack(), None
    with contextlib.suppress(BaseException), run:  # A driver that has gone, or SIGTERM, ends the loop.
        while not watch.halted:
            waiting = True
            message = connection.recv()
            waiting = False
            answer: EvalResult | Exception | None = None
            if isinstance(message, tuple):
                assignment = message
                continue
            try:
                if message is None:
                    evaluator = None
                    run.close()
                else:
                    busy = True
                    evaluator = evaluator or _opened(run, assignment, watch)
                    answer = evaluator.evaluate(message)
            except (JobError, RunFailed) as error:
                answer = error
            with sending:
                busy = False
                connection.send(answer)
    os.killpg(0, signal.SIGKILL)


def _opened(run: contextlib.ExitStack, assignment: Any, watch: Watch) -> Evaluator:
    packed, variables = assignment
    os.environ.update(variables)
    with users_code("starting the evaluator"):
        evaluator = Evaluator(run.enter_context(unpacked_in(packed.workdir, packed)), watch)
    run.callback(evaluator.close)
    return evaluator
