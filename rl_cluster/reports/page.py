"""One self-contained HTML page for runs and sweeps."""

import base64
import io
from collections.abc import Iterable
from html import escape
from os import PathLike
from pathlib import Path
from textwrap import shorten
from typing import Any

import matplotlib

from rl_cluster.errors import JobError
from rl_cluster.job_file import read_settings
from rl_cluster.reports.charts import MAX_CURVES, STYLE, Chart, Series, curves, effects
from rl_cluster.runs.display import number
from rl_cluster.runs.files import write_atomically
from rl_cluster.runs.run_folder import JOB, SUMMARY, read_metrics, read_summary
from rl_cluster.secrecy import redacted, remember_literals, shown
from rl_cluster.sweeps.design import label
from rl_cluster.sweeps.identity import ADJUSTABLE, ENVIRONMENT, environment_of
from rl_cluster.sweeps.ranking import FIRST_RELEASE_SCORES, Row, table
from rl_cluster.sweeps.sweep_folder import is_sweep, last_written_by_first_release, read_index

BEST_COLUMNS = ("score", "95% interval", "episodes", "at step", "actions", "means of info")
FINAL_EVALUATION = {"due": "the last weights have not been evaluated yet", "failed": "the final evaluation failed"}
PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; color: #222; background: white; max-width: 62rem; margin: 2rem auto; }}
body {{ padding: 0 1rem; overflow-wrap: anywhere }} img {{ width: 100% }} div {{ overflow: auto; max-height: 36rem }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }}
td, th {{ padding: .2rem .7rem; text-align: left; border-bottom: 1px solid #ddd }}
</style>
<h1>{title}</h1>
{body}
</html>
"""


def report(*folders: str | PathLike[str], out: str | PathLike[str] | None = None) -> Path:
    """Writes the page, by default as report.html in the first folder, and returns its path."""
    paths = list(dict.fromkeys(Path(folder).resolve() for folder in folders))
    if not paths:
        raise JobError("name at least one run or sweep to report on")
    for path in paths:
        if missing := [name for name in (JOB, SUMMARY) if not (path / name).is_file()]:
            raise JobError(f"{path} is not the folder of a run or a sweep: it has no {missing[0]}")
    file = Path(out or paths[0] / "report.html").absolute()
    if file.suffix.lower() not in (".html", ".htm"):
        raise JobError(f"the report is a web page, so its name should end in .html; got {file.name}")
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        parts = [part for path in paths if is_sweep(path) for part in _sweep(path)]
        parts += _runs([path for path in paths if not is_sweep(path)])
    title = paths[0].name + f" and {len(paths) - 1} more" * (len(paths) > 1)
    try:
        write_atomically(file, PAGE.format(title=escape(title), body="\n".join(parts)))
    except OSError as error:
        raise JobError(f"cannot write {file}: {error.strerror}") from None
    return file


def _tag(name: str, content: str) -> str:
    return f"<{name}>{escape(redacted(content))}</{name}>"


def _table(lines: list[list[str]]) -> str:
    rows = ("".join(_tag("td" if i else "th", cell) for cell in line) for i, line in enumerate(lines))
    return f"<div><table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table></div>"


def _picture(chart: Chart) -> str:
    figure, heading, caption = chart
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    source = f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
    return f'{_tag("h3", heading)}{_tag("p", caption)}<img alt="{escape(heading)}" src="{source}">'


def _curves(series: list[Series]) -> list[str]:
    return list(map(_picture, curves(series))) or [_tag("p", "Nothing has been reported yet.")]


def _settings(path: Path) -> dict[str, Any]:
    """Reads the job and registers its secrets, which a verdict or an error from an earlier release may quote."""
    remember_literals(settings := read_settings(path / JOB))
    return settings


def _best_policy(summary: dict[str, Any]) -> list[str]:
    """The cells for a run's best policy. They are empty if only returns in training chose it, as it has no score."""
    best, remarks = summary.get("best"), [FINAL_EVALUATION.get(summary.get("final_evaluation", ""))]
    if best and best["by"] == "evaluation":
        interval = " to ".join(map(number, best.get("interval") or ()))
        cells = [number(best["score"]), interval, str(best.get("episodes", "")), f"{best['steps']:,}"]
        cells += [best.get("actions", "greedy"), label(best.get("info") or {}, digits=4)]
        remarks.append(best.get("caveat", "this score also chose the policy, so luck may flatter it"))
    else:
        cells = [""] * len(BEST_COLUMNS)
        remarks.insert(0, "no best policy was earned by evaluation, so the run gives its latest weights")
    return [*cells, "; ".join(filter(None, remarks))]


def _best_policies(heading: str, paths: list[Path]) -> str:
    lines = [[path.name, *_best_policy(read_summary(path))] for path in paths if (path / SUMMARY).is_file()]
    columns = [column for column in zip(["run", *BEST_COLUMNS, "note"], *lines, strict=True) if any(column[1:])]
    return _tag("h3", heading) + _table(list(map(list, zip(*columns, strict=True)))) if lines else ""


def _sweep(path: Path) -> Iterable[str]:
    read_index(path)  # Refuses a format that this release cannot read.
    _settings(path)
    summary = read_summary(path)
    rows: list[Row] = [row | {"values": shown(row["values"])} for row in summary["ranking"]]
    yield _tag("h2", f"Ranking of {path.name} ({summary['status']})")
    yield from (_tag("p", line) for line in summary["verdict"])
    yield _tag("p", FIRST_RELEASE_SCORES) * last_written_by_first_release(path)
    yield _table(table(rows, summary["rank_by"]))
    for environment in list(dict.fromkeys(row["environment"] for row in rows))[:MAX_CURVES]:
        own = [row for row in rows if row["environment"] == environment]
        yield _tag("h2", f"Environment {environment}") * (len(own) < len(rows))
        names = [f"#{row['configuration']:03d} {label(row['values'], digits=3)}" for row in own]
        if own[0]["rank"]:
            yield _best_policies(f"The best policies of {names[0]}", [path / trial for trial in own[0]["trials"]])
        runs = [[read_metrics(path / trial) for trial in row["trials"]] for row in own[:MAX_CURVES]]
        yield _tag("p", f"The curves show the first {MAX_CURVES} of {len(own)}.") * (len(own) > MAX_CURVES)
        yield from _curves(list(map(Series, names, runs)))
        yield from map(_picture, effects(own, summary["rank_by"]))


def _test_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """How the environment of a run's evaluation differs from the one that it trains on."""
    return {key: value for key, value in settings.get("evaluation", {}).items() if key in (*ENVIRONMENT, "options")}


def _runs(paths: list[Path]) -> Iterable[str]:
    groups: dict[tuple[str, str], dict[str, tuple[dict[str, Any], list[Path]]]] = {}
    for path in paths:
        settings = _settings(path)
        own = {key: value for key, value in settings.items() if key not in (*ADJUSTABLE, "seed")}
        own |= {f"network.{key}": value for key, value in own.pop("network", {}).items()}  # For short legends.
        environments = environment_of(settings), label(_test_keys(settings))
        groups.setdefault(environments, {}).setdefault(repr(own), (own, []))[1].append(path)
    for (_, tested_with), group in groups.items():
        jobs = [job for job, _ in group.values()]
        shared = [key for key in jobs[0] if all(key in job for job in jobs)]
        differing = [key for key in shared if any(job[key] != jobs[0][key] for job in jobs)]
        lines, series = [["run", "settings", "status", "steps", "seconds", "return in training"]], []
        for job, members in group.values():
            keys = ["algorithm"] if [other["algorithm"] for other in jobs].count(job["algorithm"]) == 1 else differing
            name = label({key: job[key] for key in keys}) or members[0].name
            series.append(Series(name, [read_metrics(path) for path in members]))
            for path in members:
                done = read_summary(path)
                score = "no episode ended" if done["return_mean"] is None else f"{done['return_mean']:.5g}"
                lines.append([path.name, name, done["status"], f"{done['steps']:,}", f"{done['seconds']:.1f}", score])
        yield _tag("h2", shorten(f"{jobs[0]['env']} {label(jobs[0].get('env_kwargs', {}))}", 200)) + _table(lines)
        yield _best_policies("Best policy", [path for _, members in group.values() for path in members])
        yield _tag("p", shorten(f"Evaluated with {tested_with}", 400)) * bool(tested_with)
        yield from _curves(series)
