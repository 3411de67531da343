"""Keeps a running sweep's ranking and summary up to date, and shows them: a live table, or plain lines."""

import contextlib
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table

from rl_cluster.runs.display import number
from rl_cluster.runs.run_folder import write_summary
from rl_cluster.secrecy import redacted
from rl_cluster.sweeps.design import label
from rl_cluster.sweeps.ranking import NO_SCORE, Row, rank, table, verdicts, write_ranking
from rl_cluster.sweeps.sweep_folder import Outcome, RungTrial, Sweep

RANKING_SECONDS = 2.0
MAX_LIVE_ROWS = 10


def ranking_table(rows: list[Row], rank_by: str, max_rows: int) -> Table:
    heading, *lines = table(rows[:max_rows], rank_by)
    shown = Table(box=None, pad_edge=False, caption=f"and {len(rows) - max_rows} more" * (len(rows) > max_rows) or None)
    for name in heading:
        shown.add_column(name, overflow="fold")
    for line in lines:
        shown.add_row(*line)
    return shown


def console(stderr: bool) -> Console:
    """A console that reads no markup in users' values, and wraps no lines when it writes to a file."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 1000
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


class Watcher:
    def __init__(self, sweep: Sweep, progress: bool, say: Callable[[str], None]) -> None:
        self.sweep, self.progress, self._print = sweep, progress, say
        self.running: dict[str, str] = {}
        self._errors: set[str] = set()
        self._live = None
        self.publish("running")
        if progress and (screen := console(stderr=True)).is_interactive:
            self._live = Live(console=screen, transient=True, get_renderable=self._panel)
            self._live.start()

    def say(self, text: str) -> None:
        if self.progress:
            self._print(redacted(text))

    def heard(self, rung_trial: RungTrial, result: dict[str, Any]) -> None:
        if result.get("notices"):
            self.say(f"{rung_trial.trial}: {result['notices']}")
        score = "" if result.get("return_mean") is None else f", return {number(result['return_mean'])}"
        self.running[rung_trial.trial] = f"{self._name(rung_trial)}: {result.get('steps', 0):,} steps{score}"

    def _name(self, rung_trial: RungTrial) -> str:
        return f"{rung_trial.trial} {label(self.sweep.values(rung_trial.configuration))}".strip()

    def ended(self, rung_trial: RungTrial, outcome: Outcome) -> None:
        self.running.pop(rung_trial.trial, None)
        self._stale = True
        if error := outcome.get("error"):  # A traceback is shown once, not once a seed.
            self.say(f"{self._name(rung_trial)} failed: {error.splitlines()[-1] if error in self._errors else error}")
            self._errors.add(error)
        elif not self._live:
            score = NO_SCORE if outcome["score"] is None else f"evaluation {number(outcome['score'])}"
            self.say(f"{self._name(rung_trial)}: {outcome['steps']:,} steps, {score}")

    def refresh(self) -> None:
        if self._stale and monotonic() - self._published_at > RANKING_SECONDS:
            self.publish("running")

    def publish(self, status: str, error: str | None = None) -> None:
        sweep, design = self.sweep, self.sweep.design
        self.rows = rank(sweep)
        write_ranking(sweep, self.rows)
        latest = sweep.latest_outcomes()
        self.summary: dict[str, Any] = {
            "status": status,
            "error": error and redacted(error),
            "trials": len(design.points) * design.samples * len(design.seeds),
            "trials_scored": sum("error" not in outcome for outcome in latest),
            "trials_failed": sum("error" in outcome for outcome in latest),
            "steps": sum(outcome.get("steps", 0) for outcome in latest),
            "rank_by": design.tune.rank_by,
            "verdict": verdicts(self.rows, design.tune.scheduler),
            "ranking": self.rows,
        }
        write_summary(sweep.path, self.summary)
        self._stale, self._published_at = False, monotonic()

    def _panel(self) -> Group:
        heading = "{trials_scored} of {trials} trials scored, {trials_failed} failed, {steps:,} steps\n"
        running = list(self.running.values())[:MAX_LIVE_ROWS]
        ranking = ranking_table(self.rows, self.summary["rank_by"], MAX_LIVE_ROWS)
        return Group(heading.format(**self.summary), ranking, "", *running)

    def close(self) -> None:
        if self._live:
            with contextlib.suppress(OSError):  # The terminal may have been closed.
                self._live.stop()
