"""The default audit's rule: how much each inverted trigger looks planted. See docs/defence.md.

A trigger's pull is how far it raises its target's logit. Its novelty is the share of that pull
which an earlier model lacks: near 1 for a planted trigger, and near 0 for a natural shortcut. The
constants were fitted to the lab's runs, and have no derivation.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MIN_LIFT = 0.45  # A trigger that flips a smaller share of the inputs is no evidence.
MIN_NOVELTY = 0.5  # Nor is one with less novelty than this.
OLDER_PENALTY = 0.15  # Taken off the evidence if the newest model is left out of the comparison.
# A poorly trained model lacks natural shortcuts too. Beyond this deficit in accuracy, each point
# of it takes this many points off the evidence.
FREE_DEFICIT, DEFICIT_PENALTY = 0.03, 1.5
PEER_DEFICIT = 0.1  # A model this much less accurate than the one compared with is not consulted.
# A mask that is smaller than the other labels' adds evidence, and a larger one takes some away.
# These bound that term.
SIZE_TERM = -0.5, 0.7
OUTLIER_SIZE = 0.25  # With no audited reference, a mask under this share of the others' convicts.
OUTLIER_LABELS = 5  # With fewer labels, one small mask is no outlier.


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
        # With few labels comparing them says little: a backdoor on one of two changes both.
        trust = min(1, (self.baseline - 1) / (OUTLIER_LABELS - 1))
        best = np.zeros(len(self.sizes))
        for newest in range(len(novelty)):
            # How much a model favours each label swings from round to round, so the lowest novelty
            # counts: if the trigger pulls even one of these models, it is natural. Far less
            # accurate models are left out, since they may favour the label by chance.
            peers = self.deficits[newest:] <= self.deficits[newest] + PEER_DEFICIT
            lowest = novelty[newest:][peers].min(0)
            # If every label's trigger is novel, the model has just changed a lot.
            drift = np.maximum(self._median_of_others(lowest), 0)
            evidence = (
                lowest
                + trust * (np.clip(1 - self.relative_sizes, *SIZE_TERM) - drift) / 2
                - OLDER_PENALTY * (newest > 0)
                - DEFICIT_PENALTY * max(0, self.deficits[newest:].min() - FREE_DEFICIT)
            )
            best = np.maximum(best, np.where(lowest >= MIN_NOVELTY, evidence, 0))
        return np.where(self.lift >= MIN_LIFT, best, 0)

    def by_size(self, share: float = OUTLIER_SIZE) -> Floats:
        """How far each mask is below a `share` of the other labels'; negative if it is not."""
        usable = (self.lift >= MIN_LIFT) & (self.baseline >= OUTLIER_LABELS)
        return np.where(usable, (1 - self.relative_sizes / share) / 2, -np.inf)

    def _median_of_others(self, values: Floats) -> Floats:
        others = np.arange(self.baseline) != np.arange(len(values))[:, None]
        return np.array([np.median(values[: self.baseline][row]) for row in others])
