"""A plan on its way to another process."""

import contextlib
import dataclasses
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rl_cluster.envs.loading import working_in
from rl_cluster.errors import JobError
from rl_cluster.job import Job, Wrapper
from rl_cluster.training.plan import Plan
from rl_cluster.training.threads import compute_threads


class PackedPlan(NamedTuple):
    """The plan may name the user's classes, so it opens only after their folders are on the path."""

    workdir: str
    import_path: list[str]
    plan: bytes


def pack_with(dumps: Callable[[Any], bytes], plan: Plan) -> PackedPlan:
    def lean(job: Job) -> Job:
        """Callbacks stay with the driver. The server needs to know only that there are some."""
        return job.model_copy(update={"callbacks": [Wrapper(name="callback")] * len(job.callbacks)})

    plan = dataclasses.replace(plan, job=lean(plan.job), test=plan.test and (lean(plan.test[0]), plan.test[1]))
    try:
        return PackedPlan(plan.job.workdir, list(sys.path), dumps(plan))
    except Exception as error:
        raise JobError(
            f"the job cannot be sent to the workers ({error}); make such objects inside the environment"
        ) from None


@contextlib.contextmanager
def unpacked_in(workdir: str, packed: PackedPlan, is_server: bool = False) -> Iterator[Plan]:
    sys.path += [entry for entry in packed.import_path if entry not in sys.path]
    with working_in(workdir):
        plan = pickle.loads(packed.plan)
        plan = dataclasses.replace(plan, job=plan.job.model_copy(update={"workdir": workdir}))
        # A synchronous learner keeps its threads, on which its results depend to the bit.
        paces_workers = is_server and plan.job.method.asynchronous and plan.regime.paced
        with compute_threads(plan.job, plan.architecture.needs_torch, paces_workers):
            yield plan
