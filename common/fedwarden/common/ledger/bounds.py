"""How long each member's update may be. Every party works this out alike, bit for bit.

Parameters and buffers are bounded apart, since BatchNorm's statistics can dwarf the weights. So a
norm or a bound here is a pair.
"""

import math
from collections.abc import Hashable, Mapping

from fedwarden.common.ledger.members import robust_largest

Pair = tuple[float, ...]
PARAMETERS, BUFFERS = GROUPS = 0, 1
# Times the reference norm. Honest updates seldom pass three times the median. Buffers follow the
# scale of each site's inputs, and differ more.
FACTORS = 4, 16
# With no defence there is no bound to speak of. This one only stops a huge update from making the
# fixed-point units so coarse that the others' round to zero.
UNDEFENDED_FACTOR = 4096
# Liars can swing the reference between the smallest and the largest honest norm. If that scaled one
# member's update differently in two sums, their difference would show it.
SLOWEST_FALL = 0.9
UNVOUCHED = 4  # Times the usual weight: the default of `run.claim_ratio`.
DIRECTION = 1.0, 0.0  # The bound on a site's share in the direction of a backdoor.


def allowances(weights: Mapping[str, int], dishonest: int) -> dict[str, float]:
    """How many times longer each update may be, since a site with more data trains for longer.

    It is the root of the weight up to four times the usual, which a member can claim by itself.
    Past that, where the admin has vouched, it is the weight itself.
    """
    usual = robust_largest(weights.values(), dishonest)
    ratios = {name: max(1, weight / usual) for name, weight in weights.items()}
    return {name: r if r > UNVOUCHED else math.sqrt(r) for name, r in ratios.items()}


def reference(norms: Mapping[str, Pair], allowance: Mapping[str, float], dishonest: int) -> Pair:
    """The norm that an update of the usual weight has in this cohort."""
    # A large site seldom needs all of its allowance, and must not pull the others' bounds down.
    times = {name: min(allowance[name], math.sqrt(UNVOUCHED)) for name in norms}
    return tuple(
        robust_largest((norms[name][group] / times[name] for name in norms), dishonest)
        for group in GROUPS
    )


class Bounds:
    """The bounds of every cohort so far. The first cohort to start from a model fixes its own."""

    def __init__(self) -> None:
        self._fixed: dict[Hashable, tuple[Pair, dict[str, Pair]]] = {}
        self._last_round: Pair = (0, 0)

    def fix(
        self,
        start: Hashable,
        declared: Pair,
        allowance: Mapping[str, float],
        *,
        follows_last_round: bool,
        defended: bool,
    ) -> dict[str, Pair]:
        """Each member's bound in a cohort whose reference norm is `declared`.

        Args:
            start: The model that the updates start from, and what they are for.
        """
        if not defended:
            limit = tuple(UNDEFENDED_FACTOR * norm or math.inf for norm in declared)
            return dict.fromkeys(allowance, limit)
        if start not in self._fixed:
            if follows_last_round:
                floors = (SLOWEST_FALL * norm for norm in self._last_round)
                self._last_round = declared = tuple(map(max, declared, floors, strict=True))
            self._fixed[start] = declared, {}
        usual, bounds = self._fixed[start]
        for name, times in allowance.items():
            bounds.setdefault(name, tuple(FACTORS[g] * usual[g] * times for g in GROUPS))
        return {name: bounds[name] for name in allowance}
