from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwarden.common import screening
from fedwarden.common.screening import hardened, selection
from fedwarden.common.screening.strata import Strata
from fedwarden.common.secure_sum.chunks import CHUNK_VALUES
from support.commands import ROOT

CASES = np.load(ROOT / "tests/data/screening_cases.npz")
ORDINARY = [name for name in CASES["names"] if not name.startswith("edge_")]
PUBLISHED = [screening.alignins, screening.scope, screening.median_clip, screening.multi_krum]
HARDENED = [hardened.alignins, hardened.scope]


def cohort(clients=10, size=2000, seed=0):
    rng = np.random.default_rng(seed)
    updates = 0.01 * (rng.normal(size=size) + rng.normal(size=(clients, size)))
    return updates, rng.normal(size=size), np.full(clients, 100)


@pytest.mark.parametrize("name", ORDINARY)
def test_the_published_rules_give_the_authors_outputs(name):
    updates, model, sizes = (CASES[f"{name}/{key}"] for key in ("updates", "global", "sizes"))
    aligned, scoped = (
        screening.alignins(updates, model, sizes),
        screening.scope(updates, model, sizes),
    )
    assert aligned.kept.tolist() == CASES[f"{name}/alignins_kept"].tolist()
    assert aligned.update == pytest.approx(CASES[f"{name}/alignins_update"], abs=1e-6)
    assert scoped.kept.tolist() == CASES[f"{name}/scope_kept"].tolist()
    assert model + scoped.update == pytest.approx(CASES[f"{name}/scope_model"], abs=1e-6)


@pytest.mark.parametrize("rule", PUBLISHED + HARDENED)
def test_degenerate_cohorts_neither_stall_nor_steer_a_rule(rule):
    updates, model, weights = cohort()
    for count in (1, 2, 6):
        same = rule(np.tile(updates[0], (count, 1)), model, weights[:count])
        assert same.update == pytest.approx(updates[0])
    assert len(rule(updates[:2], model, weights[:2]).kept) == 2
    updates[:, 5] = model[5] = 0
    expected = rule(updates[3:], model, weights[3:])
    updates[0], updates[1, 7], updates[2, 7] = 0, np.nan, np.inf
    result = rule(updates, model, weights)
    assert result.kept.tolist() == (expected.kept + 3).tolist() != []
    assert result.update == pytest.approx(expected.update)
    nothing = rule(updates[:3], model, weights[:3])
    assert (len(nothing.kept), nothing.update.any()) == (0, False)


@pytest.mark.parametrize("weights", [[1, 1], [1, 1, 0], [1, 1, np.nan]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weight"):
        screening.alignins(np.ones((3, 4)), np.ones(4), weights)


def test_the_baselines():
    updates, model, weights = cohort()
    updates[0] *= 100
    norms = np.linalg.norm(updates, axis=1)
    clipped = updates * np.minimum(1, np.median(norms) / norms)[:, None]
    assert screening.median_clip(updates, model, weights).update == pytest.approx(clipped.mean(0))
    assert screening.multi_krum(updates, model, weights, attackers=1).kept.tolist() == [
        *range(1, 10)
    ]


@pytest.mark.parametrize("rule", HARDENED)
@pytest.mark.parametrize("seed", range(5))
def test_hardened_rules_keep_the_honest_and_drop_what_the_published_ones_admit(rule, seed):
    updates, model, weights = cohort(20, seed=seed)
    assert len(rule(updates, model, weights).kept) >= 17
    scaled, colluding, peaked = updates.copy(), updates.copy(), updates.copy()
    scaled[:4] *= 1.5
    colluding[1:4] = colluding[0]
    peaked[0, :10] += 0.15
    for attacked, attackers in ((scaled, 4), (colluding, 4), (peaked, 1)):
        kept = rule(attacked, model, weights).kept
        assert kept.min() >= attackers
        assert len(kept) >= 14


def test_a_claim_to_much_data_excuses_no_enormous_update():
    updates, model, weights = cohort()
    updates[0], weights[0] = 30 * updates[0], 10**6
    assert 0 not in hardened.alignins(updates, model, weights).kept


def test_the_kept_set_is_topped_up_by_score_and_never_with_an_oversized_update():
    updates, model, weights = cohort(6)
    updates[0] *= 10
    result = SimpleNamespace(kept=[0, 5], scores=np.array([0, 9, 2, 8, 3, 1]))
    assert selection.select(lambda *_: result, updates, model, weights, 3).tolist() == [2, 4, 5]


@given(st.integers(1, 400_000), st.floats(0.01, 0.5), st.integers(0, 99))
def test_chunks_share_out_the_model_fairly_and_within_the_budget(values, budget, seed):
    strata, vector = Strata(values, budget, (seed,)), np.arange(1, values + 1, dtype=np.int32)
    laid = strata.spread(vector, out=np.full(strata.length, -1, np.int32))
    assert laid.min() >= 0
    assert (strata.gather(laid) == vector).all()
    chunk = laid.reshape(-1, CHUNK_VALUES)[seed % strata.chunks]
    at = strata.coordinates(seed % strata.chunks)
    assert (chunk[chunk > 0] == vector[at]).all()
    assert len(at) <= max(1, budget * values)
    assert (np.diff(at) < 2 * strata.chunks).all()


def test_a_chunk_is_fair_to_a_tensor_whose_rows_are_as_long_as_the_stride():
    strata = Strata(20 * 5000, 0.05, (0,))
    assert np.bincount(strata.coordinates(3) % strata.chunks).min() > 200


@pytest.mark.parametrize("seed", range(20))
def test_a_packed_payload_is_noticed_and_heavy_tails_are_not(seed):
    rng, strata = np.random.default_rng(seed), Strata(100_000, 0.05, (seed,))
    step = (100 * rng.standard_t(3, 100_000)).astype(np.int32)
    step[::20] *= 5  # One column of a weight, whose rows are as long as there are chunks.
    assert strata.heavy_chunk(strata.spread(step)) is None
    step[strata.coordinates(7)] += rng.normal(0, 1000, 5000).astype(np.int32)
    assert strata.heavy_chunk(strata.spread(step)) == 7


@pytest.mark.parametrize("seed", range(5))
def test_a_faint_payload_over_several_chunks_shows_beside_one_loud_layer(seed):
    rng, strata = np.random.default_rng(seed), Strata(100_000, 0.05, (seed,))
    step = (100 * rng.standard_t(3, 100_000)).astype(np.int32)
    step[:2000] *= 100
    assert strata.heavy_chunk(strata.spread(step)) is None
    for chunk in range(5):
        step[strata.coordinates(chunk)] += rng.normal(0, 100, 5000).astype(np.int32)
    assert strata.heavy_chunk(strata.spread(step)) in range(5)


@pytest.mark.parametrize("seed", range(5))
def test_attackers_who_move_the_same_weights_in_different_ways_are_dropped(seed):
    updates, model, weights = cohort(20, seed=seed)
    updates[:4, :300] += np.random.default_rng(seed + 9).choice([-0.03, 0.03], (4, 300))
    updates /= np.linalg.norm(updates, axis=1, keepdims=True)
    assert hardened.scope(updates, model, weights, guards=[]).kept.min() < 4
    kept = hardened.scope(updates, model, weights, guards=["collusion"]).kept
    assert kept.min() >= 4
    assert len(kept) >= 14
