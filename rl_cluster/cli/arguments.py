"""Arguments that several commands share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rl_cluster.errors import JobError

if TYPE_CHECKING:
    from rl_cluster.job import Job

JobAndOverrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="JOB | KEY=VALUE", help="A job file, then keys to set; either can be left out."),
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Job keys to change.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The folder to write.  [default: a new one in ./runs]")]
Address = Annotated[
    str | None,
    typer.Option(metavar="RAY", help="A Ray cluster's host:port, or auto.  [default: start Ray here]"),
]
Best = Annotated[bool, typer.Option("--best", help="The best checkpoint, however it was chosen.")]
Latest = Annotated[bool, typer.Option("--latest", help="The last weights, and not the best.")]
Kept = Annotated[
    float | None, typer.Option("--checkpoint", metavar="STEPS", help="The checkpoint that was kept at so many steps.")
]
Greedy = Annotated[bool, typer.Option("--greedy", help="Take the likeliest actions.")]
Sampled = Annotated[bool, typer.Option("--sampled", help="Sample actions, as training does.")]


def policy_options(best: bool, latest: bool, checkpoint: float | None, greedy: bool, sampled: bool) -> dict[str, Any]:
    """The flags that name a policy, as the Python calls take them."""
    if greedy and sampled:
        raise JobError("--greedy and --sampled exclude each other")
    acting = greedy if greedy or sampled else None
    return {"best": best or None, "latest": latest, "checkpoint": checkpoint, "greedy": acting}


def overrides_from(words: list[str] | None) -> dict[str, Any]:
    from rl_cluster.job_file import parse_overrides

    return parse_overrides(words or [])


def split_words(words: list[str] | None) -> tuple[str | None, dict[str, Any]]:
    """The job file, if the first word is one, and the overrides."""
    if words and ("=" not in words[0] or os.path.isfile(words[0])):
        return words[0], overrides_from(words[1:])
    return None, overrides_from(words)


def job_from(words: list[str] | None) -> "Job":
    from rl_cluster.job_loading import load_job

    return load_job(*split_words(words))
