"""Quorums, weights and bounds, as numbers."""

import pytest

from fedwarden.common.config.charter import Charter, Member
from fedwarden.common.config.settings import Run
from fedwarden.common.ledger import bounds
from fedwarden.common.ledger.members import Members


def members(count, **run):
    roster = [Member.model_construct(name=str(n)) for n in range(count)]
    return Members(Charter.model_construct(members=roster, run=Run(**run)))


def test_the_quorums_are_those_of_the_specification():
    assert [members(n).quorum() for n in (3, 4, 5, 10)] == [3, 3, 4, 8]
    assert [members(10, dishonest=1).quorum(), members(10, absences="skip").quorum()] == [6, 6]


@pytest.mark.parametrize("count", [*range(3, 14), 127])
def test_any_two_certificates_share_an_honest_member_and_honest_members_are_a_majority(count):
    group = members(count)
    for convicted in range(group.dishonest + 1):
        active, dishonest = len(group.active), group.dishonest
        assert 2 * group.quorum() - active > dishonest
        assert active - dishonest >= group.majority > dishonest
        assert group.smallest_cohort >= dishonest + 2
        for convicting in range(1, dishonest + 1):
            # Against an ordinary certificate, whose signers may include those being convicted.
            shared = group.quorum(group.active[:convicting]) + group.quorum() - active
            assert shared > dishonest - convicting
        group.convict([str(convicted)], 1, "")


@pytest.mark.parametrize(
    ("claims", "outsized"),
    [
        ([100, 100, 400], []),
        ([100, 100, 401], ["2"]),
        ([9, 9, 9, 10**6, 10**6], ["3", "4"]),
        ([1, 1, 900, 900, 900], []),
    ],
)
def test_a_claim_is_outsized_at_four_times_the_largest_that_is_surely_honest(claims, outsized):
    group = members(len(claims))
    group.claim({str(n): claim for n, claim in enumerate(claims)})
    assert list(group.outsized) == outsized


def test_the_bound_rises_at_once_falls_slowly_and_is_fixed_for_each_model():
    book = bounds.Bounds()

    def bound(model, declared):
        fixed = book.fix(model, (declared, 0), {"a": 1}, follows_last_round=True, defended=True)
        return fixed["a"][bounds.PARAMETERS] / bounds.FACTORS[bounds.PARAMETERS]

    assert [bound(1, 1), bound(2, 10), bound(3, 1), bound(3, 50), bound(2, 1)] == [1, 10, 9, 9, 10]
