"""Progress on standard error: a live panel on a terminal, plain lines elsewhere."""

import contextlib
import os
import sys
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from time import monotonic
from typing import Any

from rl_cluster.job_file import plain
from rl_cluster.training.messages import Status
from rl_cluster.training.plan import Plan

LINE_SECONDS = 5.0
CURVE_WIDTH = 40
BARS = "▁▂▃▄▅▆▇█"


def number(value: float) -> str:
    return f"{value:,.1f}" if 10 <= abs(value) < 1e9 else f"{value:.3g}"


def heading(plan: Plan) -> str:
    job, (fewest, most) = plan.job, plan.job.worker_range
    workers = f"{fewest} to {most} workers" if fewest < most else f"{most} worker{'s' * (most > 1)}"
    place = "" if job.workers else " in this process"
    env = getattr(job.env, "__name__", plain(job.env))
    team = f"{workers}{place}, each with {plan.envs_per_worker} environment{'s' * (plan.envs_per_worker > 1)}"
    return f"{job.algorithm_name} on {env}: {team}; network: {plan.architecture}"


class Display:
    def __init__(self, plan: Plan, say: Callable[[str], None]) -> None:
        self.job, self._print = plan.job, say
        self._key, self._label = (
            ("reward_per_step", "reward per step") if self.job.continuing else ("return_mean", "return")
        )
        self._report: dict[str, Any] = {}
        self._evaluated: dict[str, Any] = {}
        self._curve: list[float] = []
        self._marks: deque[tuple[float, int]] = deque(maxlen=40)
        self._printed_at, self._printed_steps = 0.0, 0
        self._live = None
        self._print(heading(plan) + (f"\n{plan.announcement}" if plan.announcement else ""))
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            from rich.console import Console
            from rich.live import Live

            console = Console(stderr=True, markup=False, highlight=False)
            self._live = Live("starting…", console=console, refresh_per_second=4)
            self._live.start()

    def __call__(self, status: Status) -> None:
        for notice in status.notices:
            self._print(notice)
        for self._report in status.reports:
            self._evaluated = self._report if "evaluation_score" in self._report else self._evaluated
            if self._report[self._key] is not None:
                self._curve.append(self._report[self._key])
        if len(self._curve) > 100 * CURVE_WIDTH:
            del self._curve[1::2]
        if not self._marks or status.steps != self._marks[-1][1]:
            self._marks.append((status.seconds, status.steps))
        if self._live:
            self._live.update(self._panel(status))
        elif self._report.get("steps", 0) != self._printed_steps and (
            status.stop_reason or monotonic() - self._printed_at >= LINE_SECONDS
        ):
            self._printed_at, self._printed_steps = monotonic(), self._report["steps"]
            facts = self._facts(status)
            self._print(" | ".join(f"{name} {value}" for name, value in facts.items()))

    def _rate(self) -> float:
        (began, first), (now, last) = self._marks[0], self._marks[-1]
        return (
            (last - first) / (now - began) if now > began and last > first else self._report.get("steps_per_second", 0)
        )

    def _facts(self, status: Status) -> dict[str, str]:
        report = self._report
        facts = {
            "steps": f"{status.steps:,}",
            "time": str(timedelta(seconds=round(status.seconds))),
            self._label: number(self._curve[-1]) if self._curve else "(no episode has ended yet)",
        }
        if evaluated := self._evaluated:
            facts["evaluation"] = f"{number(evaluated['evaluation_score'])} at {evaluated['evaluation_steps']:,} steps"
        facts |= {key: number(report[key]) for name in self.job.stop.info if (key := f"info/{name}") in report}
        if report:
            facts["steps/s"] = f"{self._rate():,.0f}"
            facts["workers"] = str(status.workers)
            most = "" if report["staleness_max"] is None else f" (max {report['staleness_max']})"
            facts["staleness"] = f"{report['staleness_mean']:.1f}{most}"
            facts["bottleneck"] = report["bottleneck"]
        return facts

    def _panel(self, status: Status) -> Any:
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        stop, facts, rate = self.job.stop, self._facts(status), self._rate()
        done, left = [], []
        if stop.steps:
            facts["steps"] += f" of {stop.steps:,}"
            done.append(status.steps / stop.steps)
            left += [(stop.steps - status.steps) / rate] if rate else []
        if stop.seconds:
            done.append(status.seconds / stop.seconds)
            left.append(stop.seconds - status.seconds)
        target = stop.reward_per_step if self.job.continuing else stop.mean_return
        if left and not status.stop_reason:
            facts["time"] += f", {'at most ' * (target is not None)}{timedelta(seconds=round(max(0, min(left))))} left"
        facts[self._label] += f"{'' if target is None else f' (target {target:g})'}  {self._sparkline()}"
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim")
        if done:
            finished = status.stop_reason not in (None, "signal", "failure")
            table.add_row("progress", ProgressBar(1, 1 if finished else max(done), width=CURVE_WIDTH))
        for name, value in facts.items():
            table.add_row(name, value)
        return table

    def _sparkline(self) -> str:
        if not self._curve:
            return ""
        points = self._curve[:: -(len(self._curve) // CURVE_WIDTH + 1)][::-1]
        low, span = min(points), max(points) - min(points) or 1
        return "".join(BARS[round((point - low) / span * (len(BARS) - 1))] for point in points)

    def close(self) -> None:
        if self._live:
            with contextlib.suppress(OSError):  # The terminal may have been closed.
                self._live.stop()
