"""Times a trainer from outside: a wrapper logs each episode, so no trainer reports on itself."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

ROOT = Path(__file__).resolve().parent.parent
COMMAND = str(Path(sys.executable).with_name("rl-cluster"))
WRAPPER = "benchmarks.stopwatch:Logged"
LOG_VARIABLE = "STOPWATCH_LOG"
WINDOW = 100
# A trainer may try an environment out for a few steps, long before it trains. Those do not start the clock.
FIRST_TRAINING_STEP = 10

_steps = 0  # Of every environment in this process.


class Logged(gymnasium.Wrapper):
    """Appends `time, process, its steps so far, return` as an episode ends. The first step's return is nan."""

    total = 0.0

    def reset(self, **options: Any) -> Any:
        self.total = 0.0
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        global _steps
        _steps += 1
        result = self.env.step(action)
        self.total += result[1]
        if _steps == FIRST_TRAINING_STEP:
            _log(math.nan)
        if result[2] or result[3]:
            _log(self.total)
        return result


def _log(total: float) -> None:
    # One appending write a line, so processes cannot garble each other. They share the monotonic clock.
    with open(os.environ[LOG_VARIABLE], "ab", buffering=0) as log:
        log.write(f"{time.monotonic()} {os.getpid()} {_steps} {float(total)}\n".encode())


class Timing(NamedTuple):
    first_step: float  # Seconds from launch; inf if it never came.
    target: float  # Likewise.
    steps: int
    steps_per_second: float  # From the first step on.
    return_mean: float


@contextlib.contextmanager
def launched(command: list[str]) -> Iterator[tuple[subprocess.Popen, Path]]:
    """Runs a command in a scratch folder and a session of its own, then kills it with all its descendants."""
    import psutil

    # A trainer that outlived a terminated benchmark would slow down every later timing.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="b", dir="/tmp") as scratch, Path(scratch, "output").open("w") as output:
        log = Path(scratch, "episodes")
        log.touch()
        variables = os.environ | {LOG_VARIABLE: str(log), "TMPDIR": scratch, "PYTHONPATH": str(ROOT)}
        process = subprocess.Popen(
            command, cwd=scratch, env=variables, stdout=output, stderr=output, start_new_session=True
        )
        try:
            yield process, log
            if process.poll():
                raise RuntimeError(f"{command} failed:\n{Path(output.name).read_text()[-4000:]}")
        finally:
            if process.poll() is None:
                tree = [root := psutil.Process(process.pid), *root.children(recursive=True)]
                for member in tree:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()
                process.wait()
                psutil.wait_procs(tree[1:], timeout=1)


def time_to_target(command: list[str], target: float, limit: float) -> Timing:
    """Runs a trainer whose environments are `Logged`, until the last 100 episodes average `target`, or `limit` s."""
    recent: deque[float] = deque(maxlen=WINDOW)
    steps: dict[float, float] = {}
    first = reached = last = math.inf
    start = time.monotonic()
    with launched(command) as (process, log):
        for at, pid, count, total in _entries(process, log, start + limit):
            first, last, steps[pid] = min(first, at), at, count
            if not math.isnan(total):
                recent.append(total)
            if len(recent) == WINDOW and sum(recent) / WINDOW >= target:
                reached = at
                break
    total_steps = int(sum(steps.values()))
    rate = total_steps / (last - first) if last > first else 0
    return Timing(first - start, reached - start, total_steps, rate, sum(recent) / len(recent) if recent else math.nan)


def _entries(process: subprocess.Popen, log: Path, deadline: float) -> Iterator[list[float]]:
    with log.open() as file:
        unfinished, running = "", True
        while running:
            time.sleep(0.2)
            running = process.poll() is None and time.monotonic() < deadline
            *lines, unfinished = (unfinished + file.read()).split("\n")
            entries = ([float(word) for word in line.split()] for line in lines)
            yield from (entry for entry in entries if entry[0] <= deadline)
