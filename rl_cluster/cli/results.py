"""What the commands print when they are done."""

import contextlib
import os
import shlex
import sys
import warnings
from collections.abc import Iterator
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
        score = f"reward per step {summary['reward_per_step'] or 0:.4g}, as no episode has ended"
    else:
        score = f"mean return {summary['return_mean']:.5g} over the last {min(summary['episodes'], 100)} episodes"
    more = [f"stop.steps={2 * summary['steps'] or 1000}"]
    reason = summary["stop_reason"]
    more += [f"stop.{reason}=null"] * (reason not in ("steps", "callback"))
    end = "A callback stopped the run" if reason == "callback" else f"Reached stop.{reason}"
    return (
        f"{end} after {summary['steps']:,} steps and {summary['seconds']:.1f} s: "
        f"{score} in training.\n"
        f"{describe_best(summary)}\n"
        f"The run is in {path}\n"
        f"  score it:      {next_command('evaluate', path)}\n"
        f"  train further: {next_command('resume', path, *more)}"
    )


def _interval(ends: list[float] | None) -> str:
    return " (95% interval {:.5g} to {:.5g})".format(*ends) if ends else ""


def _episodes(count: int) -> str:
    return f"{count} episode{'s' * (count != 1)}"


def describe_best(summary: dict[str, Any]) -> str:
    best = summary["best"]
    if not best or "actions" not in best:
        return "No policy has been evaluated, so the run gives its latest weights."
    line = (
        f"The best policy, from {best['steps']:,} steps, scores {best['score']:.5g}{_interval(best['interval'])} "
        f"over {_episodes(best['episodes'])}, with {best['actions']} actions"
    )
    return f"{line}; {best['caveat']}." if best["caveat"] else f"{line}."


def describe_evaluation(result: dict[str, Any]) -> str:
    lines = [
        f"mean return {result['mean_return']:.5g}{_interval(result['interval'])} over {_episodes(result['episodes'])}, "
        f"{result['actions']} actions",
        f"mean length {result['mean_length']:.5g}; checkpoint {result['checkpoint']}, at {result['steps']:,} steps",
    ]
    if "average_value" in result:
        value = "" if result["average_value"] is None else f", average value {result['average_value']:.4g}"
        lines.insert(0, f"reward per step {result['reward_per_step']:.4g}{value}")
    if result["episodes"] < result["episodes_played"]:
        lines.append(f"{result['episodes_played']} episodes were played, but the others only repeated these")
    if result["cut_short"]:
        lines.append(f"{result['cut_short']} episodes had not ended at evaluation.max_steps ({result['step_limit']:,})")
    return "\n".join(lines + [f"info/{key} {value:.4g}" for key, value in result["info"].items()])


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """A warning about a run is for the user, who has no use for the line of our code that gave it."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where: print(message, file=sys.stderr)
        yield


@contextlib.contextmanager
def _native_output_to_stderr() -> Any:
    """C libraries and child processes write to the descriptor, and know nothing of `sys.stdout`."""
    import ctypes

    results = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(results, 1)
        os.close(results)


@contextlib.contextmanager
def working() -> Any:
    """Keeps standard output for results, whatever an environment prints, and tells of a stop by signal."""
    try:
        with contextlib.redirect_stdout(sys.stderr), _native_output_to_stderr():
            yield
    except Interrupted as stopped:
        from rl_cluster.runs.signals import discard_output

        try:
            print(f"Stopped and saved. To go on:\n  {next_command('resume', stopped.path)}", flush=True)
        except OSError:  # The terminal or the pipe has gone, and Python would try it again as it exits.
            discard_output(sys.stdout)
        raise typer.Exit(128 + stopped.signal_number) from None
