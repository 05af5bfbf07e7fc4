"""Who is connected, and who is still worth waiting for."""

from collections import defaultdict
from collections.abc import Iterable

from fedwarden.common.ledger.history import History
from fedwarden.common.ledger.steps import Step


class Presence:
    """A member that is away is awaited for a grace period, then no longer.

    Attributes:
        lapsed: Connected members who missed a training deadline and have sent nothing since.
        pace: For each kind of step, the longest that each member has taken to train.
    """

    def __init__(self, history: History, now: float) -> None:
        self._history, charter, resumed = history, history.charter, bool(history.height)
        self.connected: set[str] = set()
        self.lapsed: set[str] = set()
        self.pace: dict[Step, dict[str, float]] = defaultdict(dict)
        # On a fresh start the clock for latecomers runs only once a majority has come.
        grace = now + charter.deadlines.reconnect if resumed else float("inf")
        self._awaited_until = dict.fromkeys(charter.roster, grace)
        self._roster = charter.roster

    def follow(self, now: float) -> None:
        """Give members whom the ledger has just admitted the time to join."""
        charter = self._history.charter
        newcomers = charter.roster.keys() - self._roster.keys()
        self._awaited_until |= dict.fromkeys(newcomers, now + charter.deadlines.join)
        self._roster = charter.roster

    def arrive(self, name: str, now: float) -> None:
        self.connected.add(name)
        self._awaited_until.pop(name, None)
        if len(self.connected) >= self._history.members.majority:
            limit = now + self._history.charter.deadlines.join
            self._awaited_until = {
                other: limit if until == float("inf") else until
                for other, until in self._awaited_until.items()
            }

    def drop(self, name: str, now: float) -> None:
        if name in self.connected:
            self.connected.remove(name)
            self._awaited_until[name] = now + self._history.charter.deadlines.reconnect

    def dismiss(self, name: str) -> None:
        """Stop waiting for a member that said it is leaving, or was removed."""
        self.connected.discard(name)
        self._awaited_until.pop(name, None)

    def expected(self, names: Iterable[str], now: float) -> set[str]:
        """Those of `names` that may yet answer."""
        return {n for n in names if n in self.connected or now < self._awaited_until.get(n, now)}

    @property
    def timers(self) -> Iterable[float]:
        return self._awaited_until.values()
