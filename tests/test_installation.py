"""Installed outside the checkout, the command trains. Dependencies come from the running environment."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.commands import ROOT, rl_cluster

pytestmark = pytest.mark.slow


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def pip(verb, *words):
    run(sys.executable, "-m", "pip", verb, "--no-deps", *words)


@pytest.fixture
def source(tmp_path):
    """A repository of what a build needs, so that the build leaves nothing in the checkout."""
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "rl_cluster", folder / "rl_cluster", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]):
        run("git", *words, cwd=folder)
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_trains(tmp_path, source, origin):
    site, requirement = tmp_path / "site", f"git+{source.as_uri()}"
    if origin == "wheel":
        pip("wheel", "--wheel-dir", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    pip("install", "--target", site, requirement)
    modules = [{path.relative_to(root) for path in root.glob("rl_cluster/**/*.py")} for root in (source, site)]
    assert modules[0] == modules[1]
    options = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    found = rl_cluster("-c", "import rl_cluster; print(rl_cluster.__file__)", command=[sys.executable], **options)
    assert found.stdout.startswith(str(site))
    options["command"] = [site / "bin/rl-cluster"]
    trained = rl_cluster("train", "env=CartPole-v1", "stop.steps=5000", "--out", "run", **options)
    assert trained.returncode == 0, trained.stderr
    assert json.loads(rl_cluster("evaluate", "run", "--json", **options).stdout)["mean_return"] > 0
