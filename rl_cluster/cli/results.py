"""What the commands print when they are done."""

import contextlib
import shlex
import sys
from pathlib import Path
from typing import Any

import typer

from rl_cluster.errors import Interrupted


def next_command(verb: str, path: Path, *more: str) -> str:
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return shlex.join(["rl-cluster", verb, f"./{shown}" if str(shown).startswith("-") else str(shown), *more])


def describe_run(path: Path, summary: dict[str, Any]) -> str:
    if "average_value" in summary:
        score = f"reward per step {summary['reward_per_step'] or 0:.4g}"
    elif summary["return_mean"] is None:
        score = "no episode has ended yet"
    else:
        score = f"mean return {summary['return_mean']:.5g} over the last {min(summary['episodes'], 100)} episodes"
    more = [f"stop.steps={2 * summary['steps'] or 1000}"]
    more += [f"stop.{summary['stop_reason']}=null"] * (summary["stop_reason"] != "steps")
    return (
        f"Reached stop.{summary['stop_reason']} after {summary['steps']:,} steps and {summary['seconds']:.1f} s: "
        f"{score}.\n"
        f"The run is in {path}\n"
        f"  score it:      {next_command('evaluate', path)}\n"
        f"  train further: {next_command('resume', path, *more)}"
    )


def describe_evaluation(result: dict[str, Any]) -> str:
    interval = " (95% interval {:.5g} to {:.5g})".format(*result["interval"]) if result["interval"] else ""
    lines = [
        f"mean return {result['mean_return']:.5g}{interval} over {result['episodes']} episodes, "
        f"{result['actions']} actions",
        f"mean length {result['mean_length']:.5g}; checkpoint {result['checkpoint']}, at {result['steps']:,} steps",
    ]
    if "average_value" in result:
        value = "" if result["average_value"] is None else f", average value {result['average_value']:.4g}"
        lines.insert(0, f"reward per step {result['reward_per_step']:.4g}{value}")
    if result["cut_short"]:
        lines.append(f"{result['cut_short']} episodes had not ended at evaluation.max_steps ({result['step_limit']:,})")
    return "\n".join(lines + [f"info/{key} {value:.4g}" for key, value in result["info"].items()])


@contextlib.contextmanager
def working() -> Any:
    """Keeps standard output for results, whatever an environment prints, and tells of a stop by signal."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except Interrupted as stopped:
        print(f"Stopped and saved. To go on:\n  {next_command('resume', stopped.path)}")
        raise typer.Exit(128 + stopped.signal_number) from None
