"""Whether members' first samples came from the updates that were summed. See docs/screening.md.

An honest member's two samples are random coordinates of one update. However odd its data, any mean
over coordinates is the same in both, but for sampling noise of a known size. So the differences can
be added up over the rounds, until they show a payload that is too faint for any one round.
"""

import math

import numpy as np

from fedwarden.common.screening.hardened import standardised
from fedwarden.common.screening.result import Floats

LEAST_VALUES = 100  # In a smaller sample, the noise is too far from normal.
DRIFT = 1.5  # Standard errors that each round takes off the evidence, as in Page's CUSUM.
CLEAN_ROUNDS = 5000  # With normal noise, chance would flag an honest cohort once in so many.
_OVERSHOOT = 1.166  # In Siegmund's formula for the time to a CUSUM's false alarm.


def accumulate(evidence: Floats, first: Floats, opened: Floats) -> tuple[Floats, list[int]]:
    """Add a round to the evidence on each member and pair. Also return whom that flags.

    Members are measured against the cohort, so a liar shifts everyone a little. The clearest are
    therefore set apart first, and the rest are measured again without them. Evidence stays at the
    limit once it has passed it, so a member who returns is soon caught again.
    """
    count, after, flagged = len(evidence), evidence.copy(), list[int]()
    tests = count * (count + 3) / 2  # Each pair, and each member in two directions.
    limit = math.log(2 * DRIFT**2 * tests * CLEAN_ROUNDS) / (2 * DRIFT) - _OVERSHOOT
    while 2 * len(flagged) < count:
        rest = np.setdiff1d(np.arange(count), flagged)
        among = np.ix_(rest, rest)
        added = np.maximum(evidence[among] + measure(first[rest], opened[rest]) - DRIFT, 0)
        after[among] = np.minimum(added, limit)
        if not (clearest := _clearest(added, limit)):
            break
        flagged += rest[clearest].tolist()
    return after, flagged


def measure(first: Floats, opened: Floats) -> Floats:
    """How far the opened samples differ from the first, in standard errors.

    The diagonal says how much nearer to the cohort, or further from it, each member is. The rest
    says how much more alike each pair's departures from it are, in direction and in place.
    """
    both, counts = np.hstack([first, opened]), (first.shape[1], opened.shape[1])
    if min(counts) < LEAST_VALUES or len(both) < 3 or not both.any():
        return np.zeros((len(both), len(both)))
    departures = standardised(_ratio(both, np.abs(both).mean(1, keepdims=True)))
    # Both grow as a logarithm, so that no few coordinates decide a mean.
    directions, places = np.arcsinh(departures / 2), np.log1p(np.abs(departures))
    places -= places.mean(0)
    places -= places.mean(1, keepdims=True)
    contrast = np.repeat([-1 / counts[0], 1 / counts[1]], counts)
    contrast /= np.linalg.norm(contrast)
    total, spreads = np.zeros((len(both), len(both))), []
    for values in (directions, places):
        spreads.append(np.sqrt(np.maximum(_covariance(values, values), 0)))
        total += _ratio(values * contrast @ values.T, spreads[-1])
    # For sites that are alike, the two measures rise and fall together.
    correlation = _ratio(_covariance(directions, places), spreads[0] * spreads[1]).clip(0, 1)
    shifts: Floats = total / np.sqrt(2 + 2 * correlation)
    np.fill_diagonal(shifts, np.abs(_ratio(places @ contrast, places.std(1))))
    return shifts


def _clearest(evidence: Floats, limit: float) -> list[int]:
    """The member past the limit, or else the pair, with any who have half as much against both."""
    own = evidence.diagonal()
    if own.max() > limit:
        return [int(own.argmax())]
    if evidence.max() <= limit:
        return []
    pair = list(divmod(int(evidence.argmax()), len(evidence)))
    partners = np.flatnonzero((evidence[pair] > limit / 2).all(0))
    return list(dict.fromkeys([*pair, *partners.tolist()]))


def _covariance(one: Floats, other: Floats) -> Floats:
    """For each pair of rows: between their products in `one`, and their products in `other`."""
    count, mixed = one.shape[1], one * other
    return np.asarray(mixed @ mixed.T / count - (one @ one.T) * (other @ other.T) / count**2)


def _ratio(values: Floats, scale: Floats) -> Floats:
    """Zero where the scale is only rounding error."""
    return np.asarray(values / np.where(scale > 1e-6 * scale.max(), scale, np.inf))
