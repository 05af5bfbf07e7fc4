"""Who is invited to a round. By default that is every active member, always."""

import hashlib
from collections import Counter
from collections.abc import Iterable

from fedwarden.common.config.settings import Run
from fedwarden.common.ledger.members import Members
from fedwarden.common.ledger.sums import MAX_DOUBLINGS


class Invitations:
    """The exceptions that a charter can ask for: sampled cohorts, and members who sit out."""

    def __init__(self) -> None:
        self._times: Counter[str] = Counter()
        self._out_until: dict[str, int] = {}  # The most recent to be left out comes last.

    def sit_out(self, names: Iterable[str], round_number: int, rounds: int = 1) -> None:
        """Leave members out of the next `rounds`, or twice as many for each earlier time."""
        for name in names:
            self._out_until.pop(name, None)
            doublings = min(self._times[name], MAX_DOUBLINGS)
            self._out_until[name] = round_number + rounds * 2**doublings
            self._times[name] += 1

    def clear(self) -> None:
        self._out_until.clear()

    def invited(
        self, run: Run, members: Members, round_number: int, attempt: int
    ) -> tuple[str, ...]:
        out = [
            n for n, last in self._out_until.items() if round_number <= last and n in members.active
        ]
        # An order that every party can compute and the coordinator cannot choose.
        seed = run.seed, round_number, attempt
        free = sorted(
            set(members.active).difference(out),
            key=lambda name: hashlib.sha256(f"{seed}{name}".encode()).digest(),
        )
        size = max(members.smallest_cohort, min(run.cohort or len(free), len(free)))
        chosen = set((free + out)[:size])
        return tuple(name for name in members.active if name in chosen)
