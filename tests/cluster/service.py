"""`rl-cluster head` as a real process, and a user's project to submit to it."""

import json
import os
import socket
import subprocess
import sys
import time

import psutil
from ray.autoscaler._private.auth_token import load_or_create_cluster_token
from typer.testing import CliRunner

from rl_cluster.cli.main import app

COMMAND = [sys.executable, "-m", "rl_cluster"]
PROJECT = {
    "job.yaml": "env: my_env.py:make\nworkers: 1\nstop: {steps: 2000}\n",
    "my_env.py": (
        "import gymnasium, helper\n"
        "def make():\n"
        "    return gymnasium.make(helper.NAME, max_episode_steps=int(open('data/map.csv').read()))\n"
    ),
    "helper.py": "NAME = 'CartPole-v1'\n",
    "data/map.csv": "7\n",
    ".gitignore": "data/\n",
}


def write_project(folder):
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / "job.yaml"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Head:
    def __init__(self, home, cpus=2, **variables):
        self.home = home
        self.token, port = load_or_create_cluster_token(), free_port()
        self.process = psutil.Popen(
            [*COMMAND, "head", "--port", str(port), "--cpus", str(cpus)],
            env=os.environ | {"HOME": str(home), "RAY_AUTH_TOKEN": self.token} | variables,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # A test may signal its whole group.
        )
        self.url, self.ray_address = (self.process.stdout.readline().split()[-1] for _ in range(2))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.process.is_running():
            self.process.terminate()
        self.process.communicate(timeout=120)

    def __call__(self, *words):
        """Runs a command in this process, which saves Ray's import, and returns its standard output."""
        result = CliRunner().invoke(app, [*map(str, words), "--address", self.url], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout.strip()

    def status(self, name):
        return json.loads(self("status", name, "--json"))

    def until(self, name, condition=lambda status: False, timeout=180):
        """The first status that meets the condition, or is final."""
        deadline = time.monotonic() + timeout
        while not condition(status := self.status(name)) and status["status"] in ("PENDING", "RUNNING"):
            assert time.monotonic() < deadline, self("logs", name)
            time.sleep(0.5)
        return status
