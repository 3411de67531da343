"""Arguments that several commands share."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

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


def overrides_from(args: list[str] | None) -> dict[str, Any]:
    from rl_cluster.job_file import parse_overrides

    return parse_overrides(args or [])


def split_args(args: list[str] | None) -> tuple[str | None, dict[str, Any]]:
    """The job file, if the first argument is one, and the overrides."""
    if args and ("=" not in args[0] or os.path.isfile(args[0])):
        return args[0], overrides_from(args[1:])
    return None, overrides_from(args)
