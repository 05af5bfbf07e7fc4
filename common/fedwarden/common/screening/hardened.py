"""AlignIns and Scope made fit to run on a sample, with no clipping. See docs/screening.md.

The published rules keep a fixed share of the cohort, however honest it is. These drop only updates
that stand out, by the rule's own scores or by three more that hold up on a small sample.
"""

from collections.abc import Callable, Collection
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike

from fedwarden.common.config.settings import Guard
from fedwarden.common.screening import published
from fedwarden.common.screening.result import (
    MAD_TO_DEVIATION,
    Floats,
    Screened,
    UpdateMatrix,
    cosines,
)

THRESHOLD = 4.0  # Robust standard deviations.
GUARDS: tuple[Guard, ...] = get_args(Guard)
MAX_WEIGHT_RATIO = 4  # A claim to more data than this times the median excuses no larger update.
MIN_DATA_GAP = 0.1  # Sites closer than this in log size say nothing of how updates grow with data.
# The remaining constants were fitted to updates recorded in the lab, and have no derivation.
# The least spread that each score is credited with. Without these, honest updates that happen to
# score almost alike would make an outlier of the slightest difference.
ALIGNMENT_SPREAD, SIZE_SPREAD, PEAKS_SPREAD, SAME_WAY_SPREAD, TIE_SPREAD = (
    0.01,
    0.03,
    0.2,
    0.02,
    0.01,
)
COORDINATE_SPREAD = 0.1  # Likewise for one coordinate, as a share of the mean over all.
PAIR_DISCOUNT = 1.5  # Two alike updates count this many times less than three.
# A larger cohort than this has more alike pairs and triples by chance. Their scores fall by these
# powers of its size.
USUAL_COHORT, PAIR_POWER, TRIPLE_POWER = 20, 0.1, 0.4


def alignins(
    updates: ArrayLike,
    model: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    guards: Collection[Guard] = GUARDS,
) -> Screened:
    """Drop outliers in AlignIns's direction and sign alignment, or in the `guards`."""

    def scores(matrix: UpdateMatrix) -> list[Floats]:
        direction, signs = published.direction_alignment(matrix), published.sign_alignment(matrix)
        return [
            np.abs(_outlying(direction, ALIGNMENT_SPREAD)),
            np.abs(_outlying(signs, ALIGNMENT_SPREAD)),
        ]

    return _screen(UpdateMatrix(updates, model, weights), scores, guards)


def scope(
    updates: ArrayLike,
    model: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    guards: Collection[Guard] = GUARDS,
) -> Screened:
    """Drop outliers in Scope's mean distance to the others, or in the `guards`."""

    def scores(matrix: UpdateMatrix) -> list[Floats]:
        return [np.abs(_outlying(published.scope_distances(matrix).mean(1), ALIGNMENT_SPREAD))]

    return _screen(UpdateMatrix(updates, model, weights), scores, guards)


def guard_scores(matrix: UpdateMatrix, guards: Collection[Guard]) -> list[Floats]:
    """What each of the `guards` makes of each update."""
    scorers = {"size": _size, "peaks": _peaks, "collusion": _collusion}
    return [scorers[guard](matrix) for guard in guards]


def _screen(
    matrix: UpdateMatrix, own: Callable[[UpdateMatrix], list[Floats]], guards: Collection[Guard]
) -> Screened:
    if len(matrix) < 3:  # Neither of two is the odd one.
        return matrix.result(range(len(matrix)), np.zeros(len(matrix)))
    scores = np.max([*own(matrix), *guard_scores(matrix, guards)], axis=0)
    # Most members are honest, so the better half stays whatever its scores.
    count = max(int((scores < THRESHOLD).sum()), len(matrix) // 2 + 1)
    return matrix.result(np.sort(np.argsort(scores, kind="stable")[:count]), scores)


def _outlying(values: Floats, least_spread: float) -> Floats:
    """Signed distances from the median in robust deviations, which attackers cannot inflate."""
    distances = values - np.median(values)
    return np.asarray(
        distances / max(MAD_TO_DEVIATION * float(np.median(np.abs(distances))), least_spread)
    )


def _allowance(matrix: UpdateMatrix) -> Floats:
    """How much larger each update may be for its amount of data, by a robust power law."""
    limit = np.log(MAX_WEIGHT_RATIO)
    data = np.clip(np.log(matrix.weights / np.median(matrix.weights)), -limit, limit)
    runs, rises = (values[:, None] - values for values in (data, np.log(matrix.norms)))
    apart = runs > MIN_DATA_GAP
    power = np.clip(np.median(rises[apart] / runs[apart]), 0, 1) if apart.any() else 0
    return np.asarray(np.exp(power * data))


def standardised(vectors: Floats) -> Floats:
    """Each value's distance from the cohort's median, in units of that coordinate's spread."""
    distances = vectors - _median(vectors)
    spread = _median(np.abs(distances))
    return np.asarray(
        distances / (spread + max(COORDINATE_SPREAD * spread.mean(), 1e-6 * np.abs(vectors).mean()))
    )


def _median(vectors: Floats) -> Floats:
    ordered = np.sort(vectors.T.copy())  # Several times faster than np.median along short columns.
    return np.asarray((ordered[:, len(vectors) // 2] + ordered[:, (len(vectors) - 1) // 2]) / 2)


def _size(matrix: UpdateMatrix) -> Floats:
    """Learning a second task takes a longer update."""
    return _outlying(np.log(matrix.norms / _allowance(matrix)), SIZE_SPREAD)


def _peaks(matrix: UpdateMatrix) -> Floats:
    """A trigger moves weights that the others leave alone."""
    squares = np.square(standardised(matrix.updates / _allowance(matrix)[:, None]))
    return _outlying(np.log(np.square(squares).mean(1) + 1e-12), PEAKS_SPREAD)


def _collusion(matrix: UpdateMatrix) -> Floats:
    departures = standardised(matrix.updates / matrix.norms[:, None])
    return np.maximum(_same_way(departures), _same_places(departures))


def _same_way(departures: Floats) -> Floats:
    """Attackers with one aim depart from the others in one direction."""
    # The mean cosine with the two closest others. The last column is each update with itself.
    return _outlying(np.sort(cosines(departures, departures))[:, -3:-1].mean(1), SAME_WAY_SPREAD)


def _same_places(departures: Floats) -> Floats:
    """Attackers with parts of one trigger depart in different ways, but at the same weights."""
    sizes = np.log1p(np.abs(departures))
    sizes -= sizes.mean(0)
    sizes -= sizes.mean(1, keepdims=True)
    pairs = ~np.eye(len(sizes), dtype=bool)
    ties = np.zeros(pairs.shape)
    ties[pairs] = np.maximum(_outlying(cosines(sizes, sizes)[pairs], TIE_SPREAD), 0)
    # Two honest sites are often alike by chance. Three that are all alike seldom are.
    squares = ties**2
    triangles = (squares @ squares * squares).sum(1) ** (1 / 6)
    chance = min(1, USUAL_COHORT / len(sizes))
    return np.asarray(
        np.maximum(
            triangles * chance**TRIPLE_POWER, ties.max(1) / PAIR_DISCOUNT * chance**PAIR_POWER
        )
    )
