"""The commands. Heavy imports wait until a command runs, so that help and refusals are quick."""

import gc
import json
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from rl_cluster import __version__
from rl_cluster.cli import service, sweeps
from rl_cluster.cli.arguments import Address, Folder, JobAndOverrides, Out, Overrides, overrides_from, split_args
from rl_cluster.cli.results import describe_evaluation, describe_run, plain_warnings, working
from rl_cluster.cluster.fork_server import fork_server
from rl_cluster.errors import JobError, RunFailed, Terminated
from rl_cluster.secrecy import redact_stream

Best = Annotated[bool, typer.Option("--best", help="The best checkpoint, however it was chosen.")]
Latest = Annotated[bool, typer.Option("--latest", help="The last weights, and not the best.")]
Kept = Annotated[
    float | None, typer.Option("--checkpoint", metavar="STEPS", help="The checkpoint that was kept at so many steps.")
]
Greedy = Annotated[bool, typer.Option("--greedy", help="Take the likeliest actions.")]
Sampled = Annotated[bool, typer.Option("--sampled", help="Sample actions, as training does.")]

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _policy_options(best: bool, latest: bool, checkpoint: float | None, greedy: bool, sampled: bool) -> dict[str, Any]:
    """The flags that name a policy, as the Python calls take them."""
    if greedy and sampled:
        raise JobError("--greedy and --sampled exclude each other")
    acting = greedy if greedy or sampled else None
    return {"best": best or None, "latest": latest, "checkpoint": checkpoint, "greedy": acting}


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"rl-cluster {__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train reinforcement-learning agents by policy gradient, on Ray."""


@app.command()
def train(args: JobAndOverrides = None, out: Out = None, address: Address = None) -> None:
    """Train a job, such as: rl-cluster train env=CartPole-v1 stop.return=475"""
    with fork_server() as forks:  # Its imports use a core that is idle during ours.
        from rl_cluster.job_loading import load_job

        job = load_job(*split_args(args))
        if address or not job.workers:
            forks.stop()
        from rl_cluster import api

        with working():
            run = api.train_job(job, out, address, progress=True)
    print(describe_run(run.path, run.summary))


@app.command()
def resume(folder: Folder, args: Overrides = None, address: Address = None) -> None:
    """Continue a run or a sweep, such as: rl-cluster resume DIR stop.steps=2e6"""
    overrides = overrides_from(args)
    from rl_cluster import api

    with working():
        run = api.resume_run(folder, overrides, address, progress=True)
    if "ranking" in run.summary:
        sweeps.print_sweep(run.path, run.summary)
    else:
        print(describe_run(run.path, run.summary))


@app.command()
def evaluate(
    folder: Folder,
    args: Overrides = None,
    episodes: Annotated[int | None, typer.Option(help="How many episodes.  [default: 20]")] = None,
    best: Best = False,
    latest: Latest = False,
    checkpoint: Kept = None,
    greedy: Greedy = False,
    sampled: Sampled = False,
    seed: Annotated[int, typer.Option(min=0, help="Fixes the episodes' starts and sampled actions.")] = 0,
    video: Annotated[Path | None, typer.Option(metavar="FILE", help="Also film an episode, as .mp4 or .gif.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Score a run's best policy on whole episodes, acting in the way that scored best."""
    overrides = overrides_from(args)
    if clash := overrides.keys() & {"episodes", "seed", "best", "latest", "checkpoint", "greedy", "path", "video"}:
        raise JobError(f"{min(clash)} is not a setting of evaluate; see rl-cluster evaluate --help")
    from rl_cluster import api

    if video:  # pygame would look for a screen and a sound card.
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    with working(), plain_warnings():
        policy = _policy_options(best, latest, checkpoint, greedy, sampled)
        result = api.evaluate(folder, episodes, seed=seed, video=video, **policy, **overrides)
    print(json.dumps(result) if as_json else describe_evaluation(result))


@app.command()
def export(
    folder: Folder,
    onnx: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")],
    best: Best = False,
    latest: Latest = False,
    checkpoint: Kept = None,
    greedy: Greedy = False,
    sampled: Sampled = False,
    trunk: Annotated[str | None, typer.Option(metavar="FILE.py:NAME", help="Where network.trunk is now.")] = None,
) -> None:
    """Write a run's best policy as one ONNX file: raw observation in, action out."""
    from rl_cluster.runs.export import export as write_onnx

    with working(), plain_warnings():
        ports = write_onnx(folder, onnx, trunk=trunk, **_policy_options(best, latest, checkpoint, greedy, sampled))
    print(f"Wrote {onnx}; ONNX Runtime agrees with the trained policy.")
    print("\n".join(f"  {side[:-1]:6} {line}" for side, lines in ports.items() for line in lines))


for command in (sweeps.tune, sweeps.report, *service.COMMANDS):
    app.command()(command)


def _terminate(number: int, frame: object) -> None:
    raise Terminated(128 + number)


def main() -> None:
    # Before NumPy loads: its idle threads would spin on the workers' cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Until a run takes the signal over, leave by an exception, so that environments are closed.
    signal.signal(signal.SIGTERM, _terminate)
    redact_stream(sys.stderr)
    try:
        app(prog_name="rl-cluster")
    except (JobError, RunFailed) as error:
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(2 if isinstance(error, JobError) else 1)
    finally:
        gc.freeze()  # Skips the slow garbage collection at exit over everything that Ray has imported.
