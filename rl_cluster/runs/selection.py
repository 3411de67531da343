"""Which of a run's checkpoints a user gets, and how its policy acts."""

import bisect
import contextlib
from pathlib import Path
from typing import Literal, NamedTuple, Self

from rl_cluster.errors import JobError
from rl_cluster.runs.checkpoints import Checkpoint, has_checkpoint, load_checkpoint, serials
from rl_cluster.runs.run_folder import read_summary


class Wanted(NamedTuple):
    # `evaluated` is the best only if evaluation chose it. Release 0.1.0 also stored a best by training returns.
    kind: Literal["evaluated", "best", "latest", "kept"] = "evaluated"
    steps: int | None = None

    @property
    def is_best(self) -> bool:
        return self.kind in ("evaluated", "best")

    @classmethod
    def of(cls, best: bool | None, latest: bool, checkpoint: float | None) -> Self:
        if bool(best) + latest + (checkpoint is not None) > 1:
            raise JobError("best, latest and checkpoint each name a checkpoint, so give only one of them")
        if checkpoint is not None:
            if not isinstance(checkpoint, int | float) or not 0 <= checkpoint <= 1e15:
                raise JobError(f"checkpoint should be a number of steps; got {checkpoint!r}")
            return cls("kept", int(checkpoint))
        return cls("best" if best else "latest" if latest or best is not None else "evaluated")


class Selection(NamedTuple):
    checkpoint: Checkpoint
    greedy: bool  # False where sampled actions scored best.
    notices: list[str]  # Why this is not, or may not be, the policy that was wanted.


def _final_evaluation(run: Path) -> str:
    with contextlib.suppress(JobError):  # A run without a readable summary still has a usable policy.
        return read_summary(run).get("final_evaluation", "done")
    return "done"


def final_evaluation_is_due(run: Path) -> bool:
    return _final_evaluation(run) == "due"


def select_checkpoint(run: Path, wanted: Wanted) -> Selection:
    notices: list[str] = []
    best = None
    if has_checkpoint(run, "best"):
        try:
            best = load_checkpoint(run, "best")
        except JobError as error:
            if wanted.kind == "best":
                raise
            notices += [str(error)] * (wanted.kind == "evaluated")
    if wanted.steps is not None:
        chosen = _kept(run, wanted.steps)
    elif wanted.kind == "latest":
        chosen = load_checkpoint(run)
    elif wanted.kind == "evaluated" and _final_evaluation(run) == "off":
        chosen = load_checkpoint(run)
        notices.append(f"{run} was last trained without evaluation, so this is its latest policy")
    elif best and (wanted.kind == "best" or best.snapshot.record["best_by"] == "evaluation"):
        chosen = best
        if _final_evaluation(run) != "done":
            notices.append(f"this is the best policy so far: the last weights of {run} have not been evaluated")
    else:
        chosen = load_checkpoint(run)
        notices.append(f"{run} has no best policy that was earned by evaluation, so this is its latest")
    notices += [f"{problem}; using {chosen.path.name}" for problem in chosen.skipped]
    return Selection(chosen, not best or best.snapshot.record.get("actions") != "sampled", notices)


def _kept(run: Path, steps: int) -> Checkpoint:
    """Finds a kept checkpoint by the step at which it was due, or by its real step count, which is a little more."""
    kept = serials(run, "kept")
    if index := bisect.bisect_right(kept, steps):
        checkpoint = load_checkpoint(run, "kept", kept[index - 1])
        if steps in (kept[index - 1], checkpoint.snapshot.record["steps"]):
            return checkpoint
    load_checkpoint(run)  # Raises a plainer error if the folder is not a run at all.
    nearest = ", ".join(map(str, kept[max(0, index - 5) : index + 5]))
    advice = f"the nearest are at {nearest}" if kept else "a run keeps them only with keep_every_steps"
    raise JobError(f"{run} has no checkpoint that was kept at {steps} steps; {advice}")
