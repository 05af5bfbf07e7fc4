"""Who probably planted a backdoor. Attackers have a hand in the measure, so it convicts nobody."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from statistics import median

# A suspect's cosine with the backdoor's direction is this far above the cohort's median, and at
# least this share as far as the highest.
STANDS_OUT, SHARE_OF_HIGHEST = 0.03, 0.5


class Suspects:
    """Suspicion by member, added up over the incidents."""

    def __init__(self, roster: Collection[str]) -> None:
        self.scores = dict.fromkeys(roster, 0.0)

    def follow(self, roster: Collection[str]) -> None:
        """Take up a new roster. Those who stay keep their record."""
        self.scores = {name: self.scores.get(name, 0.0) for name in roster}

    @property
    def ranked(self) -> list[str]:
        """Everyone under suspicion, likeliest first."""
        return sorted((n for n in self.scores if self.scores[n]), key=lambda n: -self.scores[n])

    def attribute(self, cosines: Mapping[str, float]) -> None:
        """Suspect those whose updates point further along a backdoor than the others' do."""
        usual = median(cosines.values())
        least = max(STANDS_OUT, SHARE_OF_HIGHEST * (max(cosines.values()) - usual))
        for name, cosine in cosines.items():
            if cosine - usual >= least:
                self.scores[name] += cosine - usual

    def were_present(self, cohorts: Sequence[Sequence[str]]) -> None:
        """Suspect the members of these cohorts, each by the share of them that it was in."""
        presence = Counter(name for cohort in cohorts for name in cohort if name in self.scores)
        for name, count in presence.items():
            self.scores[name] += count / max(presence.values())
