"""First samples against opened ones, on sites that differ as skewed ones do."""

import numpy as np
import pytest

from fedwarden.common.screening import shifts

FIRST, OPENED = 2000, 1000


def updates(rng, sites):
    """Heavy tails, dead coordinates, unequal sizes, and two sites that are much alike."""
    scales = rng.lognormal(0, 1.5, FIRST + OPENED) * (rng.random(FIRST + OPENED) > 0.2)
    rows = rng.standard_t(3, (sites, FIRST + OPENED))
    rows[-1] += 2 * rows[-2]
    return rows * scales * np.arange(1, sites + 1)[:, None], scales


def flags(sites, rounds, payload):
    rng, evidence = np.random.default_rng(sites), np.zeros((sites, sites))
    for _ in range(rounds):
        rows, scales = updates(rng, sites)
        rows[:2, FIRST:] += payload * np.outer([1, 2], rng.normal(size=OPENED) * scales[FIRST:])
        evidence, flagged = shifts.accumulate(evidence, *np.hsplit(rows, [FIRST]))
        yield set(flagged)


@pytest.mark.parametrize("sites", [4, 10, 30])
def test_honest_sites_are_not_flagged_however_they_differ(sites):
    assert not any(flags(sites, 100, payload=0))


@pytest.mark.parametrize("sites", [10, 30])
def test_a_payload_that_passes_one_round_is_flagged_over_several(sites):
    found = list(flags(sites, 12, payload=0.5))
    assert not found[0]
    assert next(filter(None, found)) <= {0, 1} <= set().union(*found)


@pytest.mark.parametrize("factor", [0, 0.7, 3])
def test_liars_who_move_the_cohort_are_flagged_and_the_rest_are_not(factor):
    rows, _ = updates(np.random.default_rng(0), 10)
    rows[:3, FIRST:] *= factor
    assert set(shifts.accumulate(np.zeros((10, 10)), *np.hsplit(rows, [FIRST]))[1]) == {0, 1, 2}


def test_the_shift_of_two_sites_that_are_alike_is_in_standard_errors():
    rng = np.random.default_rng(0)
    found = [shifts.measure(*np.hsplit(updates(rng, 10)[0], [FIRST]))[8, 9] for _ in range(300)]
    assert np.std(found) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("opened", [np.zeros((5, 200)), np.ones((5, 200)), np.ones((5, 3))])
def test_updates_that_are_zero_alike_or_tiny_show_no_shift(opened):
    assert not shifts.measure(opened, opened).any()
