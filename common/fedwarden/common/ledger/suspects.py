"""Who probably planted a backdoor. Attackers have a hand in the measure, so it convicts nobody."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from statistics import median

from fedwarden.common.ledger.bounds import PARAMETERS
from fedwarden.common.ledger.cohort import Cohort

# A suspect's cosine with the backdoor's direction is this far above the cohort's median, and at
# least this share as far as the highest.
STANDS_OUT, SHARE_OF_HIGHEST = 0.03, 0.5
# Times the typical norm. A longer update's cosine counts for as much more, or an attacker could
# lower it by padding its update with noise.
HONEST_STRIDE = 2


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

    def attribute(self, cohort: Cohort, cosines: Sequence[float]) -> None:
        """Suspect those whose updates point further along a backdoor than the others' do."""
        measures = {}
        for name, cosine in zip(cohort.members, cosines, strict=True):
            usual_norm = HONEST_STRIDE * cohort.typical[name] or math.inf
            measures[name] = cosine * max(1, cohort.norms(name)[PARAMETERS] / usual_norm)
        usual = median(measures.values())
        least = max(STANDS_OUT, SHARE_OF_HIGHEST * (max(measures.values()) - usual))
        for name, measure in measures.items():
            if measure - usual >= least:
                self.scores[name] += measure - usual

    def were_present(self, cohorts: Sequence[Sequence[str]]) -> None:
        """Suspect the members of these cohorts, each by the share of them that it was in."""
        presence = Counter(name for cohort in cohorts for name in cohort if name in self.scores)
        for name, count in presence.items():
            self.scores[name] += count / max(presence.values())
