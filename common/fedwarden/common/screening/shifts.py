"""Whether members' first samples came from the updates that were summed. See docs/screening.md.

An honest member's two samples are random coordinates of one update. However odd its data, any mean
over coordinates is the same in both, but for sampling noise of a known size. So the differences can
be added up over the rounds, until they show a payload that is too faint for any one round.
"""

import math

import numpy as np

from fedwarden.common.screening.hardened import standardised
from fedwarden.common.screening.result import Floats, Indices

LEAST_VALUES = 100  # In a smaller sample, the noise is too far from normal.
DRIFT = 1.5  # Standard errors that each round takes off the evidence, as in Page's CUSUM.
CLEAN_ROUNDS = 2000  # The limit lets chance flag a member of an honest cohort once in so many.
_OVERSHOOT = 1.166  # In Siegmund's formula for the time to a CUSUM's false alarm.


def measure(first: Floats, opened: Floats) -> Floats:
    """How far the opened samples differ from the first, in standard errors.

    The diagonal says how much further each member departs from the cohort. The rest says how much
    more alike each pair's departures are, in direction and in place.
    """
    both, counts = np.hstack([first, opened]), (first.shape[1], opened.shape[1])
    if min(counts) < LEAST_VALUES or not both.any():
        return np.zeros((len(both), len(both)))
    departures = standardised(_ratio(both, np.abs(both).mean(1, keepdims=True)))
    # Both grow as a logarithm, so that no few coordinates decide a mean.
    directions, places = np.arcsinh(departures / 2), np.log1p(np.abs(departures))
    places -= places.mean(0)
    places -= places.mean(1, keepdims=True)
    contrast = np.repeat([-1 / counts[0], 1 / counts[1]], counts)
    contrast /= np.linalg.norm(contrast)
    shifts = (_likeness(directions, contrast) + _likeness(places, contrast)) / math.sqrt(2)
    np.fill_diagonal(shifts, _ratio(places @ contrast, places.std(1)))
    return shifts


def accumulate(evidence: Floats, shifts: Floats) -> tuple[Floats, Indices]:
    """Add a round's shifts to the evidence. Also return whom that flags, the clearest first.

    Evidence stays at the limit once it has passed it, so a member who returns is soon caught again.
    """
    tests = len(shifts) * (len(shifts) + 1) / 2
    limit = math.log(2 * DRIFT**2 * tests * CLEAN_ROUNDS) / (2 * DRIFT) - _OVERSHOOT
    evidence = np.maximum(evidence + shifts - DRIFT, 0)
    highest = evidence.max(1)
    # Those who share a payload with a flagged member need only half the evidence.
    flagged = (highest > limit) | (evidence[highest > limit] > limit / 2).any(0)
    order = np.argsort(-highest, kind="stable")
    return np.minimum(evidence, limit), order[flagged[order]]


def _likeness(values: Floats, contrast: Floats) -> Floats:
    """The contrast of each pair's products, over their standard deviation."""
    count, squares = values.shape[1], np.square(values)
    variance = squares @ squares.T / count - np.square(values @ values.T / count)
    return _ratio(values * contrast @ values.T, np.sqrt(np.maximum(variance, 0)))


def _ratio(values: Floats, scale: Floats) -> Floats:
    """Zero where the scale is only rounding error."""
    return np.asarray(values / np.where(scale > 1e-6 * scale.max(), scale, np.inf))
