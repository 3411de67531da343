"""One self-contained HTML page for runs and sweeps."""

import base64
import io
from collections.abc import Iterable
from html import escape
from os import PathLike
from pathlib import Path
from textwrap import shorten
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from rl_cluster.errors import JobError
from rl_cluster.job_file import read_settings
from rl_cluster.maths.statistics import interquartile_mean
from rl_cluster.runs.files import write_atomically
from rl_cluster.runs.folder import JOB, SUMMARY, read_metrics, read_summary
from rl_cluster.sweeps.design import label, text
from rl_cluster.sweeps.folder import is_sweep, read_index
from rl_cluster.sweeps.identity import ADJUSTABLE, environment_of
from rl_cluster.sweeps.ranking import Row, table

MOST_CURVES = 8
SHARES = {"environment": "#4c9f70", "gradient": "#4878b0", "waiting": "#d9a441"}
STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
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


class Series(NamedTuple):
    """Runs that differ only in their seeds."""

    name: str
    runs: list[list[dict[str, Any]]]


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
    return f"<{name}>{escape(content)}</{name}>"


def _table(lines: list[list[str]]) -> str:
    rows = ("".join(_tag("td" if i else "th", cell) for cell in line) for i, line in enumerate(lines))
    return f"<div><table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table></div>"


def _picture(figure: Figure, heading: str, caption: str) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    source = f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
    return f'{_tag("h3", heading)}{_tag("p", caption)}<img alt="{escape(heading)}" src="{source}">'


def _sweep(path: Path) -> Iterable[str]:
    read_index(path)
    summary = read_summary(path)
    rows: list[Row] = summary["ranking"]
    yield _tag("h2", f"Ranking of {path.name} ({summary['status']})")
    yield from (_tag("p", line) for line in summary["verdict"])
    yield _table(table(rows, summary["rank_by"]))
    for environment in list(dict.fromkeys(row["environment"] for row in rows))[:MOST_CURVES]:
        own = [row for row in rows if row["environment"] == environment]
        yield _tag("h2", f"Environment {environment}") * (len(own) < len(rows))
        names = [f"#{row['configuration']:03d} {label(row['values'], digits=3)}" for row in own]
        runs = [[read_metrics(path / trial) for trial in row["trials"]] for row in own[:MOST_CURVES]]
        yield _tag("p", f"The curves show the first {MOST_CURVES} of {len(own)}.") * (len(own) > MOST_CURVES)
        yield from _curves(list(map(Series, names, runs)))
        yield from _effects(own, summary["rank_by"])


def _runs(paths: list[Path]) -> Iterable[str]:
    groups: dict[str, dict[str, tuple[dict[str, Any], list[Path]]]] = {}
    for path in paths:
        settings = read_settings(path / JOB)
        own = {key: value for key, value in settings.items() if key not in (*ADJUSTABLE, "seed")}
        groups.setdefault(environment_of(settings), {}).setdefault(repr(own), (own, []))[1].append(path)
    for group in groups.values():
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
        yield _tag("h2", f"{jobs[0]['env']} {label(jobs[0].get('env_kwargs', {}))}") + _table(lines)
        yield from _curves(series)


def _band(axes: Any, runs: list[list[dict[str, Any]]], x: str, y: str, **style: Any) -> None:
    """A seed that has stopped keeps its last value, so that the band does not jump as seeds drop out."""
    points = [np.array([(row[x], row[y]) for row in run if row.get(y) is not None]) for run in runs]
    if points := [each for each in points if len(each)]:
        grid = np.linspace(max(each[0, 0] for each in points), max(each[-1, 0] for each in points), 150)
        values = np.array([np.interp(grid, *each.T) for each in points])
        axes.fill_between(grid, values.min(0), values.max(0), color=style["color"], alpha=0.13, linewidth=0)
        axes.plot(grid, interquartile_mean(values.T), marker="o" if grid[0] == grid[-1] else "", **style)
    axes.set_xlabel(x)
    if x == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _curves(series: list[Series]) -> Iterable[str]:
    series = [Series(shorten(item.name, 80), runs) for item in series if (runs := list(filter(None, item.runs)))]
    if not series:
        yield _tag("p", "Nothing has been reported yet.")
        return
    key = "reward_per_step" if "average_value" in series[0].runs[0][0] else "return_mean"
    learning = Figure((10, 3.6 + 0.1 * len(series)), layout="constrained")
    workers = Figure((10, max(2.6, 1 + 0.25 * len(series))), layout="constrained")
    (by_steps, by_seconds), (stale, spent) = learning.subplots(1, 2, sharey=True), workers.subplots(1, 2)
    for i, (name, runs) in enumerate(series):
        style = {"color": f"C{i}", "linestyle": ("-", "--", ":")[i // 10 % 3], "zorder": 100 - i}
        _band(by_steps, runs, "steps", key, label=name, **style)
        _band(by_seconds, runs, "seconds", key, **style)
        _band(stale, runs, "steps", "staleness_mean", **style)
        rows = [row for run in runs for row in run]
        lasted = np.concatenate([np.diff([row["seconds"] for row in run], prepend=0) for run in runs]) + 1e-9
        shares = [100 * np.average([row[f"{part}_share"] for row in rows], weights=lasted) for part in SHARES]
        bars = spent.barh(i, shares, left=np.cumsum([0, *shares[:-1]]), color=list(SHARES.values()))
    by_steps.set_ylabel("reward per step" if key == "reward_per_step" else "return")
    if by_steps.lines:
        learning.legend(loc="outside lower center", ncols=2)
    caption = "The mean of the last 100 training episodes: the interquartile mean over seeds, and their range."
    yield _picture(learning, "Learning curves", caption if by_steps.lines else "No episode has ended yet.")
    top = max(1, stale.get_ylim()[1])
    stale.set(ylabel="staleness, in updates", ylim=(-0.04 * top, top))  # The axis would hide a line at 0.
    spent.set(xlabel="% of the workers' time", xlim=(0, 100), ylim=(len(series) - 0.5, -0.5))
    spent.set_yticks(range(len(series)), [shorten(item.name, 50) for item in series])
    for i, name in enumerate(spent.get_yticklabels()):
        name.set_color(f"C{i}")
    spent.legend(bars, SHARES, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    caption = "Staleness is how many updates the server made while a gradient was on its way."
    yield _picture(workers, "Staleness, and where the workers' time went", caption)


def _effects(rows: list[Row], rank_by: str) -> Iterable[str]:
    rows = [row for row in rows if row["score"] is not None]
    keys = [key for key in (rows[0]["values"] if rows else ()) if len({text(row["values"][key]) for row in rows}) > 1]
    if not keys:
        return
    columns, lines = min(len(keys), 3), -(-len(keys) // 3)
    figure = Figure((10, 2.8 * lines), layout="constrained")
    scores, finished = np.array([row["score"] for row in rows]), np.array([bool(row["rank"]) for row in rows])
    for i, key in enumerate(keys):
        axes, values = figure.add_subplot(lines, columns, i + 1), [row["values"][key] for row in rows]
        numeric = all(type(value) in (int, float) for value in values)
        levels: list[Any] = sorted(set(values)) if numeric else list(dict.fromkeys(map(text, values)))
        if numeric and len(levels) > MOST_CURVES:
            places = np.array(values)
            if 0 < levels[0] < levels[-1] / 20:
                axes.set_xscale("log")
                axes.xaxis.set_major_formatter("{x:g}")
        else:
            places = np.array([levels.index(value if numeric else text(value)) for value in values])
            names = [f"{level:g}" if numeric else level[:24] for level in levels]
            axes.set_xticks(
                range(len(levels)), names, rotation=0 if numeric else 30, ha="center" if numeric else "right"
            )
            for place in set(places[finished]):
                axes.hlines(scores[finished & (places == place)].mean(), place - 0.25, place + 0.25, color="#222")
        axes.scatter(places, scores, s=18, edgecolors="C0", facecolors=np.where(finished, "C0", "none"), zorder=3)
        axes.set(xlabel=key, ylabel="evaluation return" if rank_by == "return" else f"{rank_by} to target")
        if rank_by == "steps":
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    caption = "A dot for each configuration, hollow if it was scored before the end. A bar is the mean at that value."
    yield _picture(figure, "The effect of each setting", caption)
