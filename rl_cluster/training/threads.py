"""One compute thread a core: small matrices gain nothing from more, and workers would fight over them."""

import contextlib
import sys
from collections.abc import Iterator

import numpy as np
from threadpoolctl import threadpool_limits

from rl_cluster.cores import usable_cores
from rl_cluster.job import Job


@contextlib.contextmanager
def compute_threads(job: Job, needs_torch: bool, paces_workers: bool = False) -> Iterator[None]:
    """Restores the counts afterwards: with `workers: 0` this is the user's own process."""
    count = max(1, int(job.cpus_per_worker))
    # Having freed one large block, glibc keeps smaller ones for reuse, instead of faulting in each batch's anew.
    np.empty(30_000_000, np.uint8)
    with contextlib.ExitStack() as stack:
        if needs_torch or job.gpus_per_worker or "torch" in sys.modules or (job.method.needs_torch and not job.workers):
            import torch

            stack.callback(torch.set_num_threads, torch.get_num_threads())
            # A paced learner's workers wait whenever it is behind, which leaves it their cores.
            lent = min(usable_cores(), int(job.worker_range[1] * job.cpus_per_worker)) if paces_workers else 0
            torch.set_num_threads(max(count, lent))
        stack.enter_context(threadpool_limits(count, "blas" if paces_workers else None))
        yield
