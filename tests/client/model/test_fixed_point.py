"""Honest updates always fit a cohort's units and its bound, whatever anyone declares."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedwarden.client.model import fixed_point
from fedwarden.client.model.layout import Layout, Slot
from fedwarden.common.ledger.cohort import Cohort
from fedwarden.common.ledger.steps import Step
from fedwarden.common.secure_sum import declared, quantisation, signed
from fedwarden.proto.v1 import ledger_pb2 as pb


def layout_of(sizes):
    kinds = ["parameter", "parameter", "buffer", "parameter"]
    slots = (
        Slot(names=(f"w{n}",), shape=(size,), dtype="float32", kind=kinds[n % 4], layer=n)
        for n, size in enumerate(sizes)
    )
    return Layout(slots=slots, head=None)


def cohort_of(layout, updates, samples, bound=np.inf, *, signs=False):
    declarations = {
        str(n): pb.Declaration(
            norms=map(declared.norm_level, fixed_point.norms(update, layout)),
            peaks=declared.peak_levels(quantisation.peaks(update, layout.sizes)),
        )
        for n, update in enumerate(updates)
    }
    counts, bounds = (
        dict(zip(declarations, samples, strict=True)),
        dict.fromkeys(declarations, (bound,) * 2),
    )
    cohort = Cohort(
        Step.ROUND, 0, b"", "", b"", signs, False, (), (), declarations, counts, bounds, {}
    )
    point = fixed_point.FixedPoint(cohort, layout)
    return cohort, point, [point.quantise(n, u) for n, u in zip(declarations, updates, strict=True)]


def heavy_tailed(magnitudes, members, seed):
    rng, layout = np.random.default_rng(seed), layout_of([200] * len(magnitudes))
    size = np.repeat(10.0 ** np.array(magnitudes), 200)
    updates = (rng.standard_t(3, (members, len(size))) * size).astype(np.float32)
    return layout, updates, rng.choice([1, 10, 100, 10_000], members).tolist()


MAGNITUDES = st.lists(st.integers(-12, 9), min_size=1, max_size=4)


@given(MAGNITUDES, st.integers(3, 100), st.integers(0, 99))
def test_the_average_is_within_a_percent_for_each_tensor(magnitudes, members, seed):
    layout, updates, samples = heavy_tailed(magnitudes, members, seed)
    _, point, quantised = cohort_of(layout, updates, samples)
    found = quantisation.restore(sum(quantised), layout.sizes, point.units)
    exact = np.average(updates.astype(float), axis=0, weights=samples)
    for _, span in layout.averaged:
        assert np.linalg.norm((found - exact)[span]) < 0.01 * np.linalg.norm(exact[span])


@given(MAGNITUDES, st.integers(3, 127), st.sampled_from([np.inf, 1, 1e-9, 0]), st.booleans())
def test_even_identical_updates_stay_within_the_lanes_and_the_bound(
    magnitudes, members, bound, signs
):
    layout, updates, samples = heavy_tailed(magnitudes, members, 0)
    cohort, point, quantised = cohort_of(
        layout, updates[[0] * members], samples, bound, signs=signs
    )
    total = sum(quantised)
    assert np.abs(total).max() < 2**23
    assert point.within_bound(fixed_point.norms(total, layout, point.units))
    if signs:
        assert point.witness(total.astype(np.int64)) is None
        for name, values in zip(cohort.members, quantised, strict=True):
            limits = [point.member_limit(name, group) for group in (0, 1)]
            assert (np.array(fixed_point.norms(values, layout)) <= limits).all()


@given(st.integers(3, 10), st.integers(1, 47), st.integers(1, 600), st.integers(0, 99))
def test_a_sum_past_its_bound_has_a_witness_that_the_cheats_cannot_satisfy(
    members, bits, count, seed
):
    layout, updates, samples = heavy_tailed([0, 0, 3], members, seed)
    cohort, point, quantised = cohort_of(layout, updates, samples, signs=True)
    rng, cheats = np.random.default_rng(seed), (members - 1) // 2
    payload = np.zeros(600, np.int64)
    payload[rng.choice(600, count, replace=False)] = rng.integers(-(2**bits), 2**bits, count)
    total = sum(quantised[cheats:]) + payload
    signed.centre(total)
    if not (broken := point.witness(total)):
        assert point.within_bound(fixed_point.norms(total.astype(np.int32), layout, point.units))
        return
    group, vector = broken
    room = [
        np.linalg.norm(vector.astype(float)) * point.member_limit(n, group) for n in cohort.members
    ]
    for values, allowed in zip(quantised[cheats:], room[cheats:], strict=True):
        assert abs(signed.project(vector, values.astype(np.int64))) <= allowed
    assert abs(signed.project(vector, payload)) > sum(room[:cheats])


def test_a_tensor_that_only_one_member_trains_is_not_clipped():
    layout, updates = layout_of([2, 0, 2]), np.zeros((5, 4), np.float32)
    updates[0, :2] = 7
    _, point, quantised = cohort_of(layout, updates, [1] * 5)
    found = quantisation.restore(sum(quantised), layout.sizes, point.units)
    np.testing.assert_allclose(found, [1.4, 1.4, 0, 0], rtol=1e-5)


@given(st.floats(2.0**-60, 2.0**62), st.sampled_from([1, 7, 2 * declared.MAX_PEAKS + 5]))
def test_declared_sizes_are_never_too_small_and_only_a_little_too_large(size, tensors):
    assert size <= declared.norm_of(declared.norm_level(size)) < 1.091 * size
    levels = declared.peak_levels(np.full(tensors, size, np.float32))
    peaks = declared.peaks_of(levels, tensors)
    assert len(levels) == declared.peak_count(tensors) <= declared.MAX_PEAKS
    assert max(levels) <= declared.MAX_PEAK_LEVEL
    assert (len(peaks), (np.float32(size) < peaks).all(), (peaks <= 4.001 * size).all()) == (
        tensors,
        True,
        True,
    )
