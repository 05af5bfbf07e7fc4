"""Who is invited to a round, and how an attacker is traced without a look at any update.

Members are ranked by the incidents that they were present for. After an incident the top suspects
take turns to sit out, half at a time, so that the next incident halves their number. A clean round
clears nobody, since an attacker can always behave.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from fedwarden.common.config.charter import Charter

MAX_DOUBLINGS = 20  # A sit-out of a million rounds is for good.


@dataclass(frozen=True)
class Rota:
    """During `rounds`, the `groups` sit out one after another, for `turn` rounds at a time."""

    groups: Sequence[Sequence[str]]
    rounds: range
    turn: int

    def sitting_out(self, round_number: int) -> Sequence[str]:
        if round_number not in self.rounds:
            return ()
        return self.groups[self.rounds.index(round_number) // self.turn % len(self.groups)]


class Tracing:
    """Suspicion and sit-outs, as the ledger gives them."""

    def __init__(self, charter: Charter) -> None:
        self._charter = charter
        self.scores = dict.fromkeys(charter.roster, Fraction())
        self._strikes: Counter[str] = Counter()
        self._rota: Rota | None = None
        self._singled_out: dict[str, int] = {}  # The last round of each one's sit-out.
        self._voids: Counter[str] = Counter()
        self._absent: dict[str, int] = {}  # Likewise, the most recent absentee last.

    def follow(self, charter: Charter) -> None:
        """Take up a new charter. Those who stay keep their record."""
        self._charter = charter
        self.scores = {name: self.scores.get(name, Fraction()) for name in charter.roster}
        self._absent = {name: last for name, last in self._absent.items() if name in self.scores}

    @property
    def suspects(self) -> list[str]:
        """Everyone who was present for an incident, likeliest first."""
        return sorted((n for n in self.scores if self.scores[n]), key=lambda n: -self.scores[n])

    def suspect(self, cohorts: Sequence[Sequence[str]], round_number: int) -> None:
        """Record that one of `cohorts` held an attacker, and plan the rounds that follow."""
        presence = Counter(name for cohort in cohorts for name in cohort if name in self.scores)
        if not presence:
            return
        most = max(presence.values())
        for name, count in presence.items():
            self.scores[name] += Fraction(count, most)
        self._strikes.update(presence.keys())
        best = max(self.scores[name] for name in presence)
        top = self._shuffled((n for n in presence if self.scores[n] == best), round_number)
        length = max(len(cohorts), 2 ** min(self._strikes[top[0]], MAX_DOUBLINGS))
        self._rota = None
        if len(top) == 1:
            self._singled_out[top[0]] = round_number + length
        elif size := min(-(-len(top) // 2), len(self.scores) - self._charter.run.min_cohort):
            groups = [top[start : start + size] for start in range(0, len(top), size)]
            rounds = range(round_number + 1, round_number + 1 + length * len(groups))
            # A turn lasts as long as this attack took, so that a repeat can show within one turn.
            self._rota = Rota(groups, rounds, turn=len(cohorts))

    def sit_out(self, absent: Iterable[str], round_number: int) -> None:
        """Leave out members who voided a round, for twice as long each time."""
        for name in absent:
            self._absent.pop(name, None)
            self._absent[name] = round_number + 2 ** min(self._voids[name], MAX_DOUBLINGS)
            self._voids[name] += 1

    def invited(self, round_number: int, attempt: int) -> tuple[str, ...]:
        """Who may join the cohort of an attempt."""
        run = self._charter.run
        absent = [name for name, last in self._absent.items() if round_number <= last]
        sitting_out = {name for name, last in self._singled_out.items() if round_number <= last}
        sitting_out.update(self._rota.sitting_out(round_number) if self._rota else ())
        sitting_out &= self.scores.keys()
        order = self._shuffled(self.scores, round_number, attempt)
        free = [name for name in order if name not in sitting_out and name not in absent]
        if len(sitting_out) == 1 and not run.cohort and len(free) > run.min_cohort:
            # Cohorts that differ by one member would show that member's update. The companion
            # is the least suspect, so that the next incident still tells the suspects apart.
            free.remove(min(free, key=self.scores.__getitem__))
        spare = sorted(sitting_out.difference(absent), key=lambda n: (self.scores[n], n)) + absent
        chosen = set((free + spare)[: max(run.min_cohort, min(run.cohort or len(free), len(free)))])
        return tuple(name for name in self.scores if name in chosen)

    def _shuffled(self, names: Iterable[str], *salt: int) -> list[str]:
        """An order that every party can compute and the coordinator cannot choose."""
        seed = (self._charter.run.seed, *salt)
        return sorted(names, key=lambda name: hashlib.sha256(f"{seed}{name}".encode()).digest())
