"""The commands of the Jobs service."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rl_cluster.cli.arguments import JobAndOverrides, split_args
from rl_cluster.cli.results import next_command, working

if TYPE_CHECKING:
    from rl_cluster.service.client import Service

LOCAL = "http://127.0.0.1:8265"
Url = Annotated[str, typer.Option(metavar="URL", envvar="RL_CLUSTER_ADDRESS", help="The cluster's Jobs API.")]
Id = Annotated[str, typer.Argument(metavar="ID", help="What submit printed.")]


def _service(address: str) -> "Service":
    from rl_cluster.service.client import Service

    return Service(address)


def head(
    port: Annotated[int, typer.Option(min=1, max=65_535, help="The Jobs API's port.")] = 8265,
    cpus: Annotated[int | None, typer.Option(min=1, max=4096, help="[default: the usable cores]")] = None,
) -> None:
    """Run a one-machine cluster with the Jobs API, until Ctrl-C."""
    from rl_cluster.service.head import serve

    def announce(url: str, ray_address: str) -> None:
        print(f"Jobs API: {url}\nRay, for train --address: {ray_address}", flush=True)

    serve(port, cpus, announce)


def submit(
    args: JobAndOverrides = None,
    resume: Annotated[
        str | None, typer.Option(metavar="ID", help="Continue this job, or the run at this storage URI.")
    ] = None,
    address: Url = LOCAL,
) -> None:
    """Run a job or a sweep on a cluster, and print its id."""
    if resume:
        print(_service(address).resume(resume, args or []))
        return
    from rl_cluster.service.submission import checked

    with working():
        submission = checked(*split_args(args))
    print(_service(address).submit(submission))


def status(
    name: Annotated[str | None, typer.Argument(metavar="[ID]", help="[default: every job]")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    address: Url = LOCAL,
) -> None:
    """Show the state, steps, return and live workers of submitted jobs."""
    service = _service(address)
    rows = [service.status(name)] if name else service.statuses()
    if as_json:
        print(json.dumps(rows[0] if name else rows))
        return
    print(f"{'id':22}{'status':11}{'steps':>13}{'return':>10}{'workers':>9}{'restarts':>10}")
    for row in rows:
        print(_line(row))
    if name and rows[0]["message"]:
        print(rows[0]["message"])


def _line(row: dict[str, Any]) -> str:
    score = "-" if row["return_mean"] is None else f"{row['return_mean']:.5g}"
    restarts = row["worker_restarts"] + row["server_restarts"]
    trials = f"  {row['trials_scored']} of {row['trials']} trials scored" if "trials" in row else ""
    return f"{row['id']:22}{row['status']:11}{row['steps']:>13,}{score:>10}{row['workers']:>9}{restarts:>10}{trials}"


def logs(
    name: Id,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    address: Url = LOCAL,
) -> None:
    """Print what a submitted job has printed."""
    for text in _service(address).logs(name, follow):
        print(text, end="", flush=True)


def stop(name: Id, address: Url = LOCAL) -> None:
    """End a submitted job. It saves first, and submit --resume continues it."""
    service = _service(address)
    service.stop(name)
    print(f"{name} {service.status(name)['status']}")


def fetch(
    name: Annotated[str, typer.Argument(metavar="ID", help="What submit printed, or a run's storage URI.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="[default: ./runs/ID]")] = None,
    address: Url = LOCAL,
) -> None:
    """Copy a submitted job's folder here, with its code, during or after the job."""
    from rl_cluster.runs.storage import Source, Stored, fetch_run

    source: Source = Stored(name) if "/" in name else _service(address).folder(name)
    out = (out or Path("runs", source.name)).absolute()
    fetch_run(source, out)
    print(out)
    if (out / "checkpoints").exists():
        print(f"score it: {next_command('evaluate', out)}", file=sys.stderr)


COMMANDS = (head, submit, status, logs, stop, fetch)
