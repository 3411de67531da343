"""The progress of training: counters, recent episodes, reports, and when to stop."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from statistics import fmean
from time import process_time
from typing import Any

from rl_cluster.clock import awake_time
from rl_cluster.job import Job
from rl_cluster.rollout import Episode
from rl_cluster.training.messages import Snapshot, TrainingStats, WorkerStats

EPISODE_WINDOW = 100
REWARD_WINDOW = 10_000
REPORT_SECONDS = 5.0
COUNTERS = ("steps", "episodes", "updates", "gradients_pushed", "gradients_applied", "gradients_dropped")
LEARNER_COUNTS = ("gradient_steps", "replay_steps")  # A line has their latest values, and not their means.


def info_means(episodes: Sequence[Episode]) -> dict[str, float]:
    """Means of the `info` numbers that every episode has. One that is set only on success would average 1."""
    keys = set.intersection(*(set(episode.info) for episode in episodes)) if episodes else set()
    return {key: fmean([episode.info[key] for episode in episodes]) for key in sorted(keys)}


class Progress:
    def __init__(self, job: Job, start: Snapshot) -> None:
        self.job, record = job, start.record
        self.counts = {name: int(record.get(name, 0)) for name in COUNTERS}
        self.recent = deque((Episode(*episode) for episode in record.get("recent_episodes", [])), EPISODE_WINDOW)
        self._info_keys = {key for episode in self.recent for key in episode.info}
        self.rewards = start.statistics.get("rewards")
        self.training_stats = TrainingStats()
        # Release 0.1.0 confirmed nothing, and its runs that met a target in training stay finished.
        self._confirmed = record["confirmed"] if "confirmed" in record else self._met_in_training()
        self._stopped = record.get("steering", {}).get("stopped", False)
        self._earlier_seconds = record.get("seconds", 0.0)
        self._started: float | None = None
        self._ended: float | None = None
        self._begin_report()

    def start_clock(self) -> None:
        """Seconds count training alone: from the first worker's first step, not from launch."""
        if self._started is None:
            self._started = awake_time()
            self._begin_report()

    def stop_clock(self) -> None:
        self._ended = self._ended or awake_time()

    def discount(self, seconds: float) -> None:
        """Takes a pause off the clock."""
        if self._started and not self._ended:
            self._started = min(self._started + seconds, awake_time())

    @property
    def steps(self) -> int:
        return self.counts["steps"]

    @property
    def seconds(self) -> float:
        return self._earlier_seconds + ((self._ended or awake_time()) - self._started if self._started else 0)

    @property
    def fraction(self) -> float:
        """How much of the budget of steps or seconds is spent."""
        return min(1.0, max(self.fraction_of_steps, self.seconds / (self.job.stop.seconds or math.inf)))

    @property
    def fraction_of_steps(self) -> float:
        return min(1.0, self.steps / (self.job.stop.steps or math.inf))

    def add(self, stats: WorkerStats, staleness: int | None) -> None:
        self.counts["steps"] += stats.steps
        self.counts["episodes"] += len(stats.episodes)
        self.recent.extend(stats.episodes)
        self.training_stats.add(stats)
        if self.job.stop.info.keys() - self._info_keys:
            self._info_keys.update(*(episode.info for episode in stats.episodes))
        if staleness is not None:
            self._staleness.append(staleness)
        self._spent.update(stats.seconds)

    def take_training_stats(self) -> TrainingStats:
        training_stats, self.training_stats = self.training_stats, TrainingStats()
        return training_stats

    def add_losses(self, losses: dict[str, float]) -> None:
        for name, value in losses.items():
            self._losses[name].append(value)

    @property
    def return_mean(self) -> float | None:
        return fmean([episode.total for episode in self.recent]) if self.recent else None

    @property
    def reward_per_step(self) -> float | None:
        return float(self.rewards.mean) if self.rewards and self.rewards.size else None

    def targets_met(self) -> list[str]:
        """The keys of `stop` that the recent training episodes or rewards meet."""
        stop, met = self.job.stop, []
        if len(self.recent) == EPISODE_WINDOW:
            if stop.mean_return is not None and (self.return_mean or 0) >= stop.mean_return:
                met.append("return")
            for key, target in stop.info.items():
                values = [episode.info[key] for episode in self.recent if key in episode.info]
                if len(values) == EPISODE_WINDOW and fmean(values) >= target:
                    met.append(f"info.{key}")
        enough_rewards = self.rewards and self.rewards.size >= REWARD_WINDOW
        if enough_rewards and stop.reward_per_step is not None and (self.reward_per_step or 0) >= stop.reward_per_step:
            met.append("reward_per_step")
        return met

    def _met_in_training(self) -> dict[str, Any] | None:
        return next(({"key": key, "target": self.job.stop.targets[key]} for key in self.targets_met()), None)

    @property
    def confirmed(self) -> dict[str, Any] | None:
        """The target that ended this run before, unless a resume has raised or removed it."""
        earlier = self._confirmed
        return earlier if earlier and self.job.stop.targets.get(earlier["key"], math.inf) <= earlier["target"] else None

    def stop_reason(self) -> str | None:
        stop = self.job.stop
        if target := self.confirmed or (None if self.job.evaluates else self._met_in_training()):
            return target["key"]
        if self._stopped:
            return "callback"
        if self.steps >= min(stop.steps or math.inf, stop.pause_steps or math.inf):
            return "steps"
        return "seconds" if stop.seconds and self.seconds >= stop.seconds else None

    def unseen_stop_key(self) -> str | None:
        """An error message if no episode has reported a key of `stop.info`, so that the run could never meet it."""
        missing = sorted(self.job.stop.info.keys() - self._info_keys)
        if not missing or len(self.recent) < EPISODE_WINDOW:
            return None
        seen = ", ".join(sorted(self._info_keys)) or "none"
        return f"stop.info.{missing[0]}: no episode has ended with that number in its info (seen: {seen})"

    def _begin_report(self) -> None:
        self._reported = (self.steps, self.seconds, process_time())
        self._staleness: list[int] = []
        self._losses: dict[str, list[float]] = defaultdict(list)
        self._spent: Counter[str] = Counter()

    def report_due(self, forced: bool) -> bool:
        """Reports follow steps, 2% apart, so that a run of one second has a curve; a slow run's follow the clock."""
        steps, seconds, _ = self._reported
        interval = max(2000, steps // 50)
        return self.steps > steps and (
            forced or self.steps - steps >= interval or self.seconds - seconds >= REPORT_SECONDS
        )

    def scores(self) -> dict[str, Any]:
        rate, gamma = self.reward_per_step, self.job.method.gamma
        scores = {"return_mean": self.return_mean, "reward_per_step": rate}
        if self.job.continuing:
            scores["average_value"] = rate / (1 - gamma) if rate is not None and gamma < 1 else None
        return scores

    def report(self, workers: int, settings: dict[str, float]) -> dict[str, Any]:
        """One line of metrics.jsonl; docs/metrics.md explains the keys."""
        steps, seconds, cpu = self._reported
        elapsed, spent = max(self.seconds - seconds, 1e-9), self._spent.total() or 1
        fractions = {name: self._spent[name] / spent for name in ("environment", "gradient", "waiting")}
        server_load = min(1.0, (process_time() - cpu) / elapsed) if self.job.workers else None
        bottleneck = max(fractions, key=lambda name: fractions[name])
        if bottleneck == "waiting":
            others = "network" if self.job.method.asynchronous else "slowest worker"
            bottleneck = "server" if (server_load or 0) > 0.4 else others
        row = {
            "steps": self.steps,
            "seconds": self.seconds,
            **self.scores(),
            "workers": workers,
            **self.counts,
            "length_mean": fmean([episode.length for episode in self.recent]) if self.recent else None,
            "staleness_mean": fmean(self._staleness or [0]),
            "staleness_max": max(self._staleness, default=0),
            "steps_per_second": (self.steps - steps) / elapsed,
            "pushes_per_second": len(self._staleness) / elapsed,
            **{f"{name}_share": fraction for name, fraction in fractions.items()},
            "server_load": server_load,
            "bottleneck": bottleneck,
        }
        row |= settings
        for name, values in self._losses.items():
            # A method's own metric must not replace a built-in one, except for staleness, which it may know better.
            key = f"method/{name}" if name in row and name != "staleness_mean" else name
            value = values[-1] if name in LEARNER_COUNTS else sum(values) / len(values)
            row[key] = value if math.isfinite(value) else None
        row |= {f"info/{key}": mean for key, mean in info_means(self.recent).items()}
        self._begin_report()
        return row

    def record(self) -> dict[str, Any]:
        rest = {"seconds": self.seconds, "recent_episodes": list(self.recent), "confirmed": self.confirmed}
        return self.counts | self.scores() | rest
