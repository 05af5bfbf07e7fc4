"""The default audit's rule: how much each inverted trigger looks planted. See docs/defence.md."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MIN_LIFT = 0.45
MIN_NOVELTY = 0.5
OLDER_MARGIN = 0.15  # More evidence is needed when recent models share the trigger.
IMMATURITY_MARGIN = 1.5  # And more for each point of accuracy that the earlier models lack.
PEER_ACCURACY = 0.1
OUTLIER_SIZE = 0.25
OUTLIER_LABELS = 5  # With fewer, one cheap label is no outlier.


@dataclass(frozen=True)
class Measurements:
    """Triggers along the last axis, and earlier models, newest first, along the other.

    Attributes:
        baseline: How many of the triggers come first and stand one for each label. Medians are
            taken over those.
        lift: The share of inputs that only the trigger takes to its target, on the suspect.
        pull: Each trigger's pull on the suspect.
        earlier_pulls: Its pull, made stronger, on each earlier model.
        deficits: How much less accurate than the suspect each earlier model is.
    """

    baseline: int
    sizes: Floats
    lift: Floats
    pull: Floats
    earlier_pulls: Floats
    deficits: Floats

    @property
    def finite(self) -> bool:
        return all(
            np.isfinite(values).all() for values in (self.sizes, self.pull, self.earlier_pulls)
        )

    @property
    def relative_sizes(self) -> Floats:
        return self.sizes / np.maximum(self._median_of_others(self.sizes), 1e-9)

    def by_transfer(self) -> Floats:
        """Each trigger's evidence, taking each earlier model in turn as the last clean one."""
        novelty = np.clip(1 - self.earlier_pulls / np.maximum(self.pull, 1e-9), -1, 1)
        # With few labels the others are a poor yardstick: a backdoor on one of two moves both.
        trust = min(1, (self.baseline - 1) / (OUTLIER_LABELS - 1))
        best = np.zeros(len(self.sizes))
        for newest in range(len(novelty)):
            # Class bias swings from round to round, so any one model that knows it excuses it.
            # A far worse one does not: it may lean towards the label by chance.
            peers = self.deficits[newest:] <= self.deficits[newest] + PEER_ACCURACY
            unknown = novelty[newest:][peers].min(0)
            drift = np.maximum(self._median_of_others(unknown), 0)
            evidence = (
                unknown
                + trust * (np.clip(1 - self.relative_sizes, -0.5, 0.7) - drift) / 2
                - OLDER_MARGIN * (newest > 0)
                - IMMATURITY_MARGIN * max(0, self.deficits[newest:].min() - 0.03)
            )
            best = np.maximum(best, np.where(unknown >= MIN_NOVELTY, evidence, 0))
        return np.where(self.lift >= MIN_LIFT, best, 0)

    def by_size(self, share: float = OUTLIER_SIZE) -> Floats:
        """How far each mask is below a `share` of the other labels'; negative if it is not."""
        usable = (self.lift >= MIN_LIFT) & (self.baseline >= OUTLIER_LABELS)
        return np.where(usable, (1 - self.relative_sizes / share) / 2, -np.inf)

    def _median_of_others(self, values: Floats) -> Floats:
        others = np.arange(self.baseline) != np.arange(len(values))[:, None]
        return np.array([np.median(values[: self.baseline][row]) for row in others])
