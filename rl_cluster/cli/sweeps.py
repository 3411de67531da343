"""The commands for sweeps and reports."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rl_cluster.cli.arguments import Address, JobAndOverrides, Out, split_args
from rl_cluster.cli.results import next_command, working

MAX_ROWS = 30


def tune(args: JobAndOverrides = None, out: Out = None, address: Address = None) -> None:
    """Run a job's tune section on Ray Tune. If --out holds a sweep, only the missing work runs."""
    job, overrides = split_args(args)
    from rl_cluster import api

    with working():
        sweep = api.tune_job(job, overrides, out, address, progress=True)
    print_sweep(sweep.path, sweep.summary)


def print_sweep(path: Path, summary: dict[str, Any]) -> None:
    from rl_cluster.sweeps.watch import console, ranking_table

    console(stderr=False).print(ranking_table(summary["ranking"], summary["rank_by"], MAX_ROWS))
    failed = [f"{summary['trials_failed']} of {summary['trials']} trials failed; resume tries them again."]
    print("", *summary["verdict"], *failed * bool(summary["trials_failed"]), f"The sweep is in {path}", sep="\n")
    print(f"  see the curves: {next_command('report', path)}")
    print(f"  train the best: {next_command('train', path / 'best.yaml')}")


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Folders of runs or sweeps.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="[default: report.html in the first DIR]")] = None,
) -> None:
    """Write learning curves and comparisons as one HTML file."""
    from rl_cluster.reports.page import report as write_report

    print(write_report(*folders, out=out))
