"""Work that can be left behind when the signal that stops it has ended Ray too, as under Slurm or systemd.

Calls to a Ray that has gone block for a minute or for ever, whatever their timeouts, so a thread makes them.
"""

import contextlib
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import Any

import ray

from rl_cluster.background import in_thread
from rl_cluster.cluster.capacity import live_nodes
from rl_cluster.service.ray_patches import forbid_auto_init
from rl_cluster.training.messages import Snapshot
from rl_cluster.training.team import ServerLost, Team

ANSWER_SECONDS = 2.0  # For Ray to show that it is still there.
CHECK_SECONDS = 1.0


class RayEnded(ServerLost):
    pass


def _ray_has_gone(node_id: str, signalled: bool) -> bool:
    """Unless there was a signal, silence may only mean that Ray is busy."""
    asked = in_thread(live_nodes)
    if not futures.wait([asked], ANSWER_SECONDS).done or asked.exception():
        return signalled
    return all(node["NodeID"] != node_id for node in asked.result())


def while_ray_lasts(call: Callable[[], Any], signalled: Callable[[], Any]) -> Any:
    """Raises RayEnded, and leaves the call behind, if Ray ends first."""
    node_id, answer = ray.get_runtime_context().get_node_id(), in_thread(call)
    try:
        while not futures.wait([answer], CHECK_SECONDS).done:
            if _ray_has_gone(node_id, bool(signalled())):
                raise RayEnded("Ray has ended")
    except BaseException:
        forbid_auto_init()  # The thread may go on calling Ray.
        raise
    return answer.result()


class AbandonableTeam:
    """A team whose calls raise RayEnded once Ray has ended, instead of blocking."""

    def __init__(self, team: Team, after_close: Callable[[], None]) -> None:
        self._team, self.incidents, self._after_close = team, team.incidents, after_close
        self._closing: futures.Future[None] | None = None
        self._signalled = False
        self._ended: RayEnded | None = None

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if not self._ended:
            try:
                return while_ray_lasts(partial(method, *arguments), lambda: self._signalled)
            except RayEnded as ended:
                self._ended = ended
        raise self._ended

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, getattr(self._team, name))

    def start(self, snapshot: Snapshot) -> None:
        with contextlib.suppress(ServerLost):  # The next call finds that out too, where the driver expects it.
            self._call(self._team.start, snapshot)

    def interrupt(self) -> None:
        self._signalled = True
        self._team.interrupt()

    def close(self) -> None:
        if not self._closing:
            with contextlib.suppress(ServerLost):
                self._call(self._team.close)
            self._closing = in_thread(self._after_close)

    def wait_until_closed(self) -> None:
        if self._closing:
            self._closing.result()
