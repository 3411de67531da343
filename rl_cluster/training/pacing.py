"""How a worker keeps busy when the server is far away or overloaded."""

from collections import deque
from statistics import median

PROBE_EVERY = 25
# A round trip on one machine takes less than this even when it is busy, and hiding it would gain nothing.
QUICK_SECONDS = 0.008


class Pace:
    """Behind a far or busy server, a worker keeps a push in flight while it collects.

    With a push in flight the round trip cannot be timed, so now and then one is waited for.
    """

    def __init__(self, adaptive: bool) -> None:
        self.adaptive = adaptive
        self._overlap = False
        self._pushes = 0
        self._work = 0.0
        self._round_trips: deque[float] = deque(maxlen=5)

    def worked(self, seconds: float) -> None:
        self._pushes += 1
        self._work += (seconds - self._work) / min(self._pushes, 10)

    @property
    def overlaps(self) -> bool:
        return self._overlap and self._pushes % PROBE_EVERY != 0

    def waited(self, round_trip: float) -> None:
        self._round_trips.append(round_trip)
        if self.adaptive and len(self._round_trips) == self._round_trips.maxlen:
            usual = median(self._round_trips)
            self._overlap = usual > QUICK_SECONDS and usual > self._work / 8
