from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwarden.common import screening
from fedwarden.common.config.settings import Screening
from fedwarden.common.screening import hardened, samples, selection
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


@given(st.integers(1, 400_000), st.floats(0.01, 0.5), st.binary())
def test_a_sample_is_spread_over_the_model_and_all_of_them_fit_the_budget(values, budget, seed):
    sizes = [samples.size(values, budget, openings) for openings in range(40)]
    at = samples.coordinates(values, sizes[0], seed)
    assert sum(sizes) <= min(budget * values, samples.MAX_VALUES)
    assert len(set(at) & set(range(values))) == sizes[0]
    assert np.diff(at).max(initial=0) <= 2 * values / max(1, sizes[0]) + 1


def test_a_sample_is_fair_to_a_tensor_whose_rows_are_as_long_as_its_stretches():
    assert np.bincount(samples.coordinates(20 * 5000, 5000, b"") % 20).min() > 200


@pytest.mark.parametrize("spoil", ["context", "bytes", "nan"])
def test_a_sample_that_is_anothers_or_is_junk_counts_as_zeros(spoil):
    values = np.float32([1, np.nan if spoil == "nan" else 2])
    sealed = samples.seal(bytes(32), b"a", values)[: -1 if spoil == "bytes" else None]
    assert samples.unseal(bytes(32), b"b" if spoil == "context" else b"a", sealed, 2).tolist() == [
        0,
        0,
    ]


@pytest.mark.parametrize("seed", range(5))
def test_attackers_who_move_the_same_weights_in_different_ways_are_dropped(seed):
    updates, model, weights = cohort(20, seed=seed)
    updates[:4, :300] += np.random.default_rng(seed + 9).choice([-0.03, 0.03], (4, 300))
    updates /= np.linalg.norm(updates, axis=1, keepdims=True)
    assert hardened.scope(updates, model, weights, guards=[]).kept.min() < 4
    kept = hardened.scope(updates, model, weights, guards=["collusion"]).kept
    assert kept.min() >= 4
    assert len(kept) >= 14


@pytest.mark.parametrize(("odd_rounds", "barred"), [(1, False), (2, True)])
def test_one_spike_in_its_scores_does_not_bar_a_member(odd_rounds, barred):
    settings, record = Screening(rule="alignins"), [0] * 10
    for seed in range(odd_rounds):
        updates, *rest = cohort(seed=seed)
        updates[0, ::100] *= 12
        record = selection.records(record, updates, *rest, settings)
    kept = selection.select(hardened.alignins, *cohort(seed=9), 6, record)
    assert (0 not in kept) == barred


@pytest.mark.parametrize(("score", "barred"), [(4, False), (5, True)])
def test_the_scores_that_being_left_out_causes_do_not_keep_a_member_out(monkeypatch, score, barred):
    monkeypatch.setattr(hardened, "guard_scores", lambda *_: [np.array([score] + [2] * 9)])
    record = [9] + [0] * 9
    for _ in range(3):
        record = selection.records(record, *cohort(), Screening(rule="alignins"))
    assert (record[0] > selection.BAD_RECORD) == barred
