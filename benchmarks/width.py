"""Seconds for every command, Python call and method, on a small input and on one ten times as large."""

import argparse
import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import rl_cluster
from benchmarks.stopwatch import COMMAND
from rl_cluster.cluster.startup import embedded_ray
from rl_cluster.methods.table import METHODS, method_class

SIZES = (1, 10)
STEPS, EPISODES, TRIALS, TRIAL_STEPS, FRAMES, WIDTH, ACTS = 50_000, 100, 4, 5000, 50, 64, 1000
METHOD_STEPS, RLLIB_STEPS = 10_000, 4000
CARTPOLE = "env=CartPole-v1"
SWEEP = f"{CARTPOLE} workers=0 stop.steps={TRIAL_STEPS}"
Cases = dict[str, Callable[[int], Any]]


def table(heading: str, cases: Cases) -> None:
    print(f"\n| {heading} | small, s | ten times as large, s |\n| --- | --- | --- |")
    for name, case in cases.items():
        seconds = []
        for size in SIZES:
            started = time.monotonic()
            case(size)
            seconds.append(f"{time.monotonic() - started:.2f}")
        print(f"| {name} | {' | '.join(seconds)} |", flush=True)


def run(line: str) -> str:
    return subprocess.run([COMMAND, *line.split()], check=True, capture_output=True, text=True).stdout.strip()


def commands() -> None:
    for n in SIZES:
        run(f"train {CARTPOLE} workers=0 stop.steps=1 network.hidden=[{WIDTH * n},{WIDTH}] --out wide{n}")
    cases: Cases = {
        "`train`, 50k steps": lambda n: run(f"train {CARTPOLE} stop.steps={STEPS * n} --out run{n}"),
        "`train workers=0`": lambda n: run(f"train {CARTPOLE} stop.steps={STEPS * n} workers=0"),
        "`resume`, as many again": lambda n: run(f"resume run{n} stop.steps={2 * STEPS * n}"),
        "`evaluate`, 100 episodes": lambda n: run(f"evaluate run1 --episodes {EPISODES * n}"),
        "`evaluate --video`, 50 frames": lambda n: run(
            f"evaluate run1 evaluation.max_steps={FRAMES * n} --episodes 1 --video {n}.mp4"
        ),
        "`export`, 64 units": lambda n: run(f"export wide{n} --onnx {n}.onnx"),
        "`tune`, 4 trials": lambda n: run(f"tune {SWEEP} tune.seeds={TRIALS * n} --out sweep{n}"),
        "`report` of those": lambda n: run(f"report sweep{n}"),
    }
    table("command", cases)


@contextlib.contextmanager
def head() -> Iterator[None]:
    started = time.monotonic()
    with subprocess.Popen([COMMAND, "head"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            process.stdout.readline()
            print(f"\n`head` is ready in {time.monotonic() - started:.1f} s")
            yield
        finally:
            process.terminate()


def service() -> None:
    jobs = {}

    def to_the_end(words: str, size: int) -> None:
        jobs[size] = run(f"submit {words}")
        run(f"logs {jobs[size]} --follow")
        assert json.loads(run(f"status {jobs[size]} --json"))["status"] == "SUCCEEDED"

    cases: Cases = {
        "`submit` 50k steps, `logs --follow`, `status`": lambda n: to_the_end(f"{CARTPOLE} stop.steps={STEPS * n}", n),
        "the same with a sweep of 4 trials": lambda n: to_the_end(f"{SWEEP} tune.seeds={TRIALS * n}", n),
        "`status` of that sweep": lambda n: run(f"status {jobs[n]}"),
        "`logs`": lambda n: run(f"logs {jobs[n]}"),
        "`fetch`": lambda n: run(f"fetch {jobs[n]}"),
        "`submit` alone": lambda n: jobs.update({n: run(f"submit {CARTPOLE} stop.steps={STEPS * n}")}),
        "`stop`": lambda n: run(f"stop {jobs[n]}"),
    }
    os.environ["HOME"] = os.getcwd()  # The head writes its token there.
    os.chdir(tempfile.mkdtemp(dir="."))  # A submission uploads its folder.
    with head():
        table("submitted job", cases)


def python() -> None:
    quiet = {"env": "CartPole-v1", "progress": False}
    for n in SIZES:
        rl_cluster.train(**quiet, workers=0, stop={"steps": 1}, network={"hidden": [WIDTH * n, WIDTH]}, out=f"wide{n}")
    policy, observation = rl_cluster.load_policy("wide1"), np.zeros(4, np.float32)
    sweep = partial(rl_cluster.tune, **quiet, workers=0, stop={"steps": TRIAL_STEPS})
    cases: Cases = {
        "`train`": lambda n: rl_cluster.train(**quiet, stop={"steps": STEPS * n}, out=f"run{n}"),
        "`resume`": lambda n: rl_cluster.resume(f"run{n}", progress=False, stop={"steps": 2 * STEPS * n}),
        "`evaluate`": lambda n: rl_cluster.evaluate("run1", EPISODES * n),
        "`load_policy`": lambda n: rl_cluster.load_policy(f"wide{n}"),
        "`act`, 1,000 calls": lambda n: [policy.act(observation) for _ in range(ACTS * n)],
        "`export`": lambda n: rl_cluster.export(f"wide{n}", f"{n}.onnx"),
        "`tune`": lambda n: sweep(tune={"seeds": TRIALS * n}, out=f"sweep{n}"),
        "`report`": lambda n: rl_cluster.report(f"sweep{n}"),
    }
    table("Python call", cases)


def methods() -> None:
    def train(algorithm: str, size: int) -> None:
        steps = size * (RLLIB_STEPS if method_class({"algorithm": algorithm}).external else METHOD_STEPS)
        rl_cluster.train(env="CartPole-v1", algorithm=algorithm, stop={"steps": steps}, progress=False)

    with embedded_ray(warm_workers=3):
        table("method", {f"`{name}`": partial(train, name) for name in METHODS})


def main() -> None:
    parts = {part.__name__: part for part in (commands, service, python, methods)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            parts[name]()


if __name__ == "__main__":
    main()
