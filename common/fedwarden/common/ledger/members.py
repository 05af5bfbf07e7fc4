"""Who counts: the active members, how many of them each decision takes, and their weights."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from fedwarden.common.config.charter import Charter, Member


def robust_largest[Number: (int, float)](values: Iterable[Number], dishonest: int) -> Number:
    """The largest value that is left once as many are dropped as could be lies.

    Some honest member's value is at least this large, and some honest member's is no larger.
    """
    ordered = sorted(values, reverse=True)
    return ordered[min(dishonest, (len(ordered) - 1) // 2)]


@dataclass(frozen=True)
class Conviction:
    """A member whom an inspection proved to have cheated. New keys make it a new member."""

    member: Member
    round: int
    cause: str


class Members:
    """The roster, less those whom the admin has excused or an inspection has convicted.

    Attributes:
        outsized: Claimed sample counts that wait for the admin to vouch for them.
    """

    def __init__(self, charter: Charter) -> None:
        self.convictions: list[Conviction] = []
        self.outsized: dict[str, int] = {}
        self._claims: dict[str, int] = {}
        self.follow(charter)

    def follow(self, charter: Charter) -> None:
        """Take up a new charter."""
        self._charter = charter
        convicted = {conviction.member for conviction in self.convictions}
        present = [member for member in charter.members if member.name not in charter.excused]
        self.active = tuple(member.name for member in present if member not in convicted)
        # How many of the active members may still be dishonest: c, in docs/protocol.md.
        self.dishonest = max(0, charter.dishonest - len(convicted.intersection(charter.members)))
        self._claims = {n: claim for n, claim in self._claims.items() if n in charter.roster}
        pending, self.outsized = self.outsized, {}
        self.claim({name: claim for name, claim in pending.items() if name in self.active})

    @property
    def convicted(self) -> list[str]:
        return list(dict.fromkeys(conviction.member.name for conviction in self.convictions))

    def is_convicted(self, name: str) -> bool:
        """Whether the keys that the roster now has under this name are a convict's."""
        return any(c.member == self._charter.roster.get(name) for c in self.convictions)

    @property
    def majority(self) -> int:
        """How many reports make a verdict, however many members are present."""
        return max(len(self.active) // 2, self.dishonest) + 1

    def quorum(self, convicting: Collection[str] = ()) -> int:
        """How many endorsements make a certificate: so many that any two share an honest member.

        Args:
            convicting: Those whom the entry itself convicts. They count neither way.
        """
        dishonest = max(0, self.dishonest - len(convicting)) if self._charter.run.waits else 0
        return (len(self.active) - len(convicting) + dishonest) // 2 + 1

    @property
    def smallest_cohort(self) -> int:
        """By default, one that holds two honest members."""
        run = self._charter.run
        if not run.waits or run.cohort:
            return run.min_cohort
        return max(run.min_cohort, self.dishonest + 2)

    @property
    def weights(self) -> dict[str, int]:
        """The samples that count for each member that has made a claim, or been vouched for."""
        limit, counts = self._charter.run.max_weight, self._claims | self._charter.vouched
        named = (name for name in self._charter.roster if name in counts)
        return {name: min(counts[name], limit or counts[name]) for name in named}

    def claim(self, claims: Mapping[str, int]) -> None:
        """Fix the weight of each member that has none yet. Later claims change nothing."""
        run, known = self._charter.run, self.weights
        new = {name: claim for name, claim in claims.items() if name not in known}
        for name, claim in new.items():
            counted = min(claim, run.max_weight or claim)
            limit = run.claim_ratio * robust_largest((known | new).values(), self.dishonest)
            (self.outsized if 0 < limit < counted else self._claims)[name] = claim

    def convict(self, names: Iterable[str], round_number: int, cause: str) -> None:
        self.convictions += [
            Conviction(self._charter.roster[n], round_number, cause) for n in names
        ]
        self.follow(self._charter)
