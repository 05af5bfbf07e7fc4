"""Who is connected, and who is still worth waiting for."""

from collections.abc import Iterable

from fedwarden.common.charter import Charter


class Presence:
    """A member that is away is awaited for a grace period, then no longer."""

    def __init__(self, charter: Charter, now: float, *, resumed: bool) -> None:
        self._charter = charter
        self.connected: set[str] = set()
        # On a fresh start the clock for latecomers runs only once a majority has come.
        grace = now + charter.deadlines.reconnect if resumed else float("inf")
        self._awaited_until = dict.fromkeys(charter.roster, grace)

    def arrive(self, name: str, now: float) -> None:
        self.connected.add(name)
        self._awaited_until.pop(name, None)
        if len(self.connected) >= self._charter.quorum:
            limit = now + self._charter.deadlines.join
            self._awaited_until = {
                other: limit if until == float("inf") else until
                for other, until in self._awaited_until.items()
            }

    def drop(self, name: str, now: float) -> None:
        if name in self.connected:
            self.connected.remove(name)
            self._awaited_until[name] = now + self._charter.deadlines.reconnect

    def dismiss(self, name: str) -> None:
        """Stop waiting for a member that said it is leaving."""
        self.connected.discard(name)
        self._awaited_until.pop(name, None)

    def expected(self, names: Iterable[str], now: float) -> set[str]:
        """Those of `names` that may yet answer."""
        return {n for n in names if n in self.connected or now < self._awaited_until.get(n, now)}

    @property
    def timers(self) -> Iterable[float]:
        return self._awaited_until.values()
