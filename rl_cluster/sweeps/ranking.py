"""Ranks configurations over all their seeds, and writes ranking.csv and best.yaml."""

import csv
import io
import math
from statistics import fmean
from typing import Any

from rl_cluster.job_file import plain
from rl_cluster.maths.statistics import bootstrap_interval, clearly_above, interquartile_mean
from rl_cluster.runs.display import number
from rl_cluster.runs.files import write_atomically
from rl_cluster.secrecy import shown
from rl_cluster.sweeps.design import Design, label, text
from rl_cluster.sweeps.sweep_folder import Configuration, Outcome, Sweep, is_from_first_release

RANKING, BEST = "ranking.csv", "best.yaml"
TIED = "cannot be told from the best"
NO_SCORE = "no episode ended, or evaluation failed"
LATEST_WEIGHTS = "scored on the latest weights with greedy actions"
FIRST_RELEASE_SCORES = (
    f"Trials of release 0.1.0 were {LATEST_WEIGHTS}. "
    "Later trials are scored on their best policy, which can favour them."
)
COLUMNS = ("score", "low", "high", "seeds", "mean_steps", "mean_seconds", "status", "environment", "configuration")
Row = dict[str, Any]


def _rank_metrics(design: Design, outcomes: list[Outcome]) -> list[float]:
    """For each seed, the number that it is ranked by. Higher is better."""
    if (key := design.tune.rank_by) == "return":
        return _numbers(outcomes, "score")
    return [
        -item[key] if item.get("stop_reason") not in (None, "steps", "seconds", "callback") else -math.inf
        for item in outcomes
    ]


def _numbers(outcomes: list[Outcome], key: str) -> list[float]:
    return [-math.inf if outcome.get(key) is None else outcome[key] for outcome in outcomes]


def outcomes_at(sweep: Sweep, configuration: Configuration, milestone: int | None) -> list[Outcome] | None:
    """One outcome for each seed, or None until every seed has reached the milestone or failed."""
    found = [outcome for item in sweep.rung_trials(configuration, milestone) if (outcome := sweep.outcome(item))]
    return found if len(found) == len(sweep.design.seeds) else None


def sort_key(design: Design, outcomes: list[Outcome]) -> tuple[float, ...]:
    """Higher is better. Many policies reach a task's maximum return, so the return in training breaks ties."""
    if any(outcome.get("score") is None for outcome in outcomes):  # The interquartile mean would hide that seed.
        return (-math.inf,)
    metrics, tie_breakers = _rank_metrics(design, outcomes), [_numbers(outcomes, "score")]
    if design.same_training_env:  # Otherwise the largest reward shaping would win every tie.
        tie_breakers.append(_numbers(outcomes, "return_mean"))
    first, *rest = (float(interquartile_mean(values)) for values in (metrics, *tie_breakers))
    return first, sum(map(math.isfinite, metrics)), *rest


def _add_note(row: Row, note: str) -> None:
    row["status"] = "; ".join(filter(None, (row["status"], note)))


def _row(sweep: Sweep, configuration: Configuration) -> tuple[tuple[float, ...], list[float], Row]:
    """The sort key, each seed's metric and the row, from the furthest milestone that every seed has reached."""
    design = sweep.design
    reached = ((item, outcomes_at(sweep, configuration, item)) for item in reversed(design.milestones))
    milestone, outcomes = next(((item, found) for item, found in reached if found), (0, []))
    trials, metrics = sweep.trials(configuration), _rank_metrics(design, outcomes)
    row = dict.fromkeys(("rank", *COLUMNS)) | {"values": shown(sweep.values(configuration)), "seeds": len(trials)}
    row |= {"configuration": configuration.number, "trials": trials, "status": "unfinished"}
    if failed := [outcome["error"] for outcome in outcomes if "error" in outcome]:
        row["status"] = f"{len(failed)} of {len(trials)} seeds failed: {failed[0].splitlines()[-1]:.200}"
    elif any(outcome["score"] is None for outcome in outcomes):
        row["status"] = NO_SCORE
    elif outcomes:
        ends = [float(interquartile_mean(metrics)), *bootstrap_interval(metrics)]
        if design.tune.rank_by != "return":
            ends = [-ends[0], max(0, -ends[2]) if math.isfinite(ends[2]) else math.inf, -ends[1]]
        row |= {key: value for key, value in zip(COLUMNS, ends, strict=False) if math.isfinite(value)}
        row |= {f"mean_{key}": fmean(outcome[key] for outcome in outcomes) for key in ("steps", "seconds")}
        missed = f"{metrics.count(-math.inf)} of {len(trials)} seeds missed the target" * (-math.inf in metrics)
        row["status"] = f"scored at {milestone:,} steps" if milestone else missed
        if earlier := sum(map(is_from_first_release, outcomes)):
            _add_note(row, f"{earlier} of {len(trials)} seeds " * (earlier < len(trials)) + LATEST_WEIGHTS)
        return (milestone or math.inf, *sort_key(design, outcomes)), metrics, row
    return (0,), metrics, row


def rank(sweep: Sweep) -> list[Row]:
    """Best first. Only configurations whose seeds have all finished get a rank, and only within their environment."""
    rows = []
    for environment, configurations in enumerate(sweep.by_environment(), 1):
        entries = sorted((_row(sweep, item) for item in configurations), key=lambda entry: entry[0], reverse=True)
        for place, (key, metrics, row) in enumerate(entries, 1):
            row["environment"] = environment
            if key[0] == math.inf:
                row["rank"], row["tied"] = place, place > 1 and not clearly_above(entries[0][1], metrics)
                _add_note(row, TIED * row["tied"])
            rows.append(row)
    return sorted(rows, key=lambda row: row["rank"] is None)


def verdicts(rows: list[Row], scheduler: str = "none") -> list[str]:
    """What can be concluded, for each environment."""
    lines, several = [], len({row["environment"] for row in rows}) > 1
    for best in (row for row in rows if row["rank"] == 1):
        others = [row for row in rows if row["environment"] == best["environment"] and (row["rank"] or 0) > 1]
        place = f" in environment {best['environment']}" * several
        line = f"Best{place}: {label(best['values']) or 'the job as it is'}."
        if best["score"] is None:
            never = best["status"].startswith(f"{best['seeds']} of ")
            line = f"No configuration{place} reached the target{'' if never else ' with enough of its seeds'}, "
            line += f"so the order falls back on {'' if never else 'how many did, then '}the return. "
            line += "Raise the budget, such as stop.steps."
        elif tied := sum(row["tied"] for row in others):
            line += f" The leaders cannot be told apart: {tied} more {'is' if tied == 1 else 'are'} within noise of it."
            if best["score"] == best["low"] == others[0]["score"]:
                line += " Every seed scores the same, so try a new sweep with tune.rank_by=steps and a stop.return."
            elif scheduler != "pbt":  # A population cannot take in new seeds.
                line += f" Raise tune.seeds (now {best['seeds']}) to separate them."
        elif others:
            line += " It is clearly ahead of the other finishers."
        lines.append(line)
    lines += [FIRST_RELEASE_SCORES] * any(LATEST_WEIGHTS in row["status"] for row in rows)
    return ["Returns from different environments are not ranked against each other."] * several + lines


def table(rows: list[Row], rank_by: str) -> list[list[str]]:
    """The ranking as cells of text, headings first."""
    keys = list(rows[0]["values"]) if rows else []
    lines = [["rank", "#", *keys, "return" if rank_by == "return" else f"{rank_by} to target", "95% interval", ""]]
    formatted = "{:,.0f}".format if rank_by == "steps" else number
    for row in rows:
        score, low, high = ("?" if row[key] is None else formatted(row[key]) for key in COLUMNS[:3])
        numbers = ["", ""] if row["score"] is None else [score, f"{low} to {high}"]
        values = [text(value, digits=3) for value in row["values"].values()]
        lines.append([str(row["rank"] or "-"), f"{row['configuration']:03d}", *values, *numbers, row["status"]])
    return lines


def _cell(value: Any) -> Any:
    """Escapes text that starts like a formula, which a spreadsheet would run."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return text(value) if isinstance(value, list | dict | bool) else value


def write_ranking(sweep: Sweep, rows: list[Row]) -> None:
    """ranking.csv, and best.yaml; with several environments, best-2.yaml and so on for the later ones."""
    content = io.StringIO()
    lines = [[row["rank"], *row["values"].values(), *(row[key] for key in COLUMNS)] for row in rows]
    csv.writer(content).writerows(map(_cell, line) for line in [["rank", *sweep.design.tune.space, *COLUMNS], *lines])
    write_atomically(sweep.path / RANKING, content.getvalue())
    best = {
        f"best-{row['environment']}.yaml" if position else BEST: row
        for position, row in enumerate(row for row in rows if row["rank"] == 1)
    }
    for name, row in best.items():
        # The row's values have their secrets masked, so the job is made from the configuration.
        winner = next(item for item in sweep.configurations if item.number == row["configuration"])
        sweep.write_job(sweep.path / name, plain(sweep.settled_job(winner)))
    for stale in [*sweep.path.glob(BEST), *sweep.path.glob("best-[0-9]*.yaml")]:
        if stale.name not in best:
            stale.unlink()
