"""The report's figures."""

import math
from collections.abc import Iterable
from textwrap import shorten
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from rl_cluster.maths.statistics import interquartile_mean
from rl_cluster.sweeps.design import text
from rl_cluster.sweeps.ranking import Row

MAX_CURVES = 8
TIME_COLORS = {"environment": "#4c9f70", "gradient": "#4878b0", "waiting": "#d9a441"}
STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


class Chart(NamedTuple):
    figure: Figure
    heading: str
    caption: str


class Series(NamedTuple):
    """Runs that differ only in their seeds."""

    name: str
    runs: list[list[dict[str, Any]]]


def _band(axes: Any, runs: list[list[dict[str, Any]]], x: str, y: str, **style: Any) -> None:
    """Draws the interquartile mean and the range over seeds. A stopped seed keeps its last value, to avoid a jump."""
    points = [np.array([(row[x], row[y]) for row in run if row.get(y) is not None]) for run in runs]
    if points := [each for each in points if len(each)]:
        grid = np.linspace(max(each[0, 0] for each in points), max(each[-1, 0] for each in points), 150)
        values = np.array([np.interp(grid, *each.T) for each in points])
        axes.fill_between(grid, values.min(0), values.max(0), color=style["color"], alpha=0.13, linewidth=0)
        axes.plot(grid, interquartile_mean(values.T), marker="o" if grid[0] == grid[-1] else "", **style)
    axes.set_xlabel(x)
    if x == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _evaluations(by_steps: Any, by_seconds: Any, runs: list[list[dict[str, Any]]], color: str) -> None:
    """Marks each evaluation at the step of the weights that it scored, not the later step at which it ended."""
    for run in runs:
        if scored := [row for row in run if row.get("evaluation_score") is not None]:
            steps, scores = ([row[f"evaluation_{part}"] for row in scored] for part in ("steps", "score"))
            seconds = np.interp(steps, [0, *(row["steps"] for row in run)], [0, *(row["seconds"] for row in run)])
            for axes, xs in ((by_steps, steps), (by_seconds, seconds)):
                axes.scatter(xs, scores, s=22, color=color, marker="x", linewidths=1, zorder=3)


def curves(series: list[Series]) -> Iterable[Chart]:
    series = [Series(shorten(item.name, 80), runs) for item in series if (runs := list(filter(None, item.runs)))]
    if not series:
        return
    key = "reward_per_step" if "average_value" in series[0].runs[0][0] else "return_mean"
    learning = Figure((10, 3.6 + 0.1 * len(series)), layout="constrained")
    workers = Figure((10, max(2.6, 1 + 0.25 * len(series))), layout="constrained")
    (by_steps, by_seconds), (stale, spent) = learning.subplots(1, 2, sharey=True), workers.subplots(1, 2)
    for i, (name, runs) in enumerate(series):
        style = {"color": f"C{i}", "linestyle": ("-", "--", ":")[i // 10 % 3], "zorder": 100 - i}
        _band(by_steps, runs, "steps", key, label=name, **style)
        _band(by_seconds, runs, "seconds", key, **style)
        _evaluations(by_steps, by_seconds, runs, f"C{i}")
        _band(stale, runs, "steps", "staleness_mean", **style)
        rows = [row for run in runs for row in run]
        durations = np.concatenate([np.diff([row["seconds"] for row in run], prepend=0) for run in runs]) + 1e-9
        percent = [100 * np.average([row[f"{part}_share"] for row in rows], weights=durations) for part in TIME_COLORS]
        bars = spent.barh(i, percent, left=np.cumsum([0, *percent[:-1]]), color=list(TIME_COLORS.values()))
    by_steps.set_ylabel("reward per step" if key == "reward_per_step" else "return")
    if by_steps.lines:
        learning.legend(loc="outside lower center", ncols=2)
    caption = (
        "A line is the mean of the last 100 training episodes: the interquartile mean over seeds, and their range."
    )
    caption = caption if by_steps.lines else "No episode has ended yet."
    if any(row.get("evaluation_score") is not None for item in series for run in item.runs for row in run):
        caption += " A cross is one evaluation of one run's frozen weights."
    yield Chart(learning, "Learning curves", caption)
    top = max(1, stale.get_ylim()[1])
    stale.set(ylabel="staleness, in updates", ylim=(-0.04 * top, top))  # The axis would hide a line at 0.
    spent.set(xlabel="% of the workers' time", xlim=(0, 100), ylim=(len(series) - 0.5, -0.5))
    spent.set_yticks(range(len(series)), [shorten(item.name, 50) for item in series])
    for i, name in enumerate(spent.get_yticklabels()):
        name.set_color(f"C{i}")
    spent.legend(bars, TIME_COLORS, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    caption = "Staleness is how many updates the server made while a gradient was on its way."
    yield Chart(workers, "Staleness, and where the workers' time went", caption)


def effects(rows: list[Row], rank_by: str) -> Iterable[Chart]:
    rows = [row for row in rows if row["score"] is not None]
    keys = [key for key in (rows[0]["values"] if rows else ()) if len({text(row["values"][key]) for row in rows}) > 1]
    if not keys:
        return
    columns, lines = min(len(keys), 3), math.ceil(len(keys) / 3)
    figure = Figure((10, 2.8 * lines), layout="constrained")
    scores, finished = np.array([row["score"] for row in rows]), np.array([bool(row["rank"]) for row in rows])
    for i, key in enumerate(keys):
        axes, values = figure.add_subplot(lines, columns, i + 1), [row["values"][key] for row in rows]
        numeric = all(type(value) in (int, float) for value in values)
        levels: list[Any] = sorted(set(values)) if numeric else list(dict.fromkeys(map(text, values)))
        if numeric and len(levels) > MAX_CURVES:
            xs = np.array(values)
            if 0 < levels[0] < levels[-1] / 20:
                axes.set_xscale("log")
                axes.xaxis.set_major_formatter("{x:g}")
        else:
            xs = np.array([levels.index(value if numeric else text(value)) for value in values])
            names = [f"{level:g}" if numeric else level[:24] for level in levels]
            slanted: dict[str, Any] = {} if numeric else {"rotation": 30, "ha": "right"}
            axes.set_xticks(range(len(levels)), names, **slanted)
            for x in set(xs[finished]):
                axes.hlines(scores[finished & (xs == x)].mean(), x - 0.25, x + 0.25, color="#222")
        axes.scatter(xs, scores, s=18, edgecolors="C0", facecolors=np.where(finished, "C0", "none"), zorder=3)
        axes.set(xlabel=key, ylabel="evaluation return" if rank_by == "return" else f"{rank_by} to target")
        if rank_by == "steps":
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    caption = "A dot for each configuration, hollow if it was scored before the end. A bar is the mean at that value."
    yield Chart(figure, "The effect of each setting", caption)
