"""A server with its workers, as the driver sees them."""

from typing import Any, Protocol

from rl_cluster.training.messages import Snapshot, Status, Steering

POLL_SECONDS = 0.25


class ServerLost(Exception):
    """The driver answers by calling `start` again with the last checkpoint."""


class Team(Protocol):
    incidents: list[dict[str, Any]]  # Losses and restarts, each with `kind` and `message`; the driver takes them.

    def start(self, snapshot: Snapshot) -> None: ...

    def advance(self, seconds: float = POLL_SECONDS) -> Status:
        """Lets training go on for about so long at most."""

    def reject_target(self) -> None:
        """The frozen weights did not meet the target, so training goes on."""

    def steer(self, steering: Steering) -> None:
        """The callbacks have had the reports so far, and this is what they have changed."""

    def snapshot(self, rows_from: dict[str, int] | None = None) -> Snapshot:
        """`rows_from` asks for the rows of the learner's rings too, from these numbers on."""

    def interrupt(self) -> None:
        """Makes `advance` return soon. Safe in a signal handler."""

    def halt(self, reason: str) -> Status:
        """Ends training; a snapshot can still be taken."""

    def close(self) -> None: ...
