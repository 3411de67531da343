import itertools
import os

import pytest
from hypothesis import settings

import rl_cluster

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")


@pytest.fixture(scope="module")
def ray_here():
    """One embedded Ray for a module. Our own start-up keeps it on loopback and off cloud metadata addresses."""
    from rl_cluster.cluster.startup import embedded_ray

    with embedded_ray(warm_workers=3, cpus=4):
        yield


@pytest.fixture
def train(tmp_path, request):
    """rl_cluster.train into a new folder, silently, and in this process unless `workers` says otherwise.

    Tests of learning judge the last weights, so their runs do not evaluate unless they give `evaluation`. They use
    `a3c`, which costs the least for each step, unless they give `algorithm`.
    """
    numbers = itertools.count()

    def train(job=None, **settings):
        defaults = {"workers": 0, "progress": False, "out": tmp_path / f"run{next(numbers)}"}
        if request.path.parent.name in ("networks", "methods", "training"):
            defaults |= {"evaluation": {"seconds": 0}} | ({} if job else {"algorithm": "a3c"})
        return rl_cluster.train(job, **defaults | settings)

    return train
