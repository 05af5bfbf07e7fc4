"""What liars gain by steering an enquiry, or the figures and labels that members report."""

import numpy as np
import pytest

from fedwarden.client.protocol.attempt import Attempt
from fedwarden.client.protocol.store import update_name
from fedwarden.client.protocol.summing import Summing
from fedwarden.common.ledger import decisions
from fedwarden.common.ledger.steps import Step
from fedwarden.common.membership.governing import Admin
from fedwarden.proto.v1 import ledger_pb2 as pb
from support import scripted
from support.scripted import amended, at_step, federate
from support.watched import Watched


def cohorts(federation):
    history, found = federation.coordinator.chain.origin(), []
    for serialised in federation.coordinator.chain.certificates:
        if history.apply(pb.Certificate.FromString(serialised).entry).HasField("cohort"):
            found.append(history.sums.open)
    return found


def test_liars_who_choose_the_direction_of_an_enquiry_frame_nobody(kits, monkeypatch):
    def with_buffers(size, plain=scripted.layout):
        first, second, third = plain(size).slots
        slots = first, second.model_copy(update={"kind": "buffer"}), third
        return scripted.Layout(slots=slots, head=None)

    def lying(attempt, honest=Attempt.quantised):
        values, purpose = honest(attempt), attempt.cohort.purpose
        if attempt.name in "de" and purpose is Step.REPEAT:
            return 0 * values
        if attempt.name != "e" or purpose is not Step.DIRECTION:
            return values
        # With the coordinator's help it knows the others' sum. This total's square is 2**48.
        total = np.zeros_like(values)
        total[0] = total[40:55] = 1
        for name in "abcd":
            stored = federation.stores[name].blobs[update_name(attempt.cohort.work)]
            total -= attempt.fixed_point.quantise(name, np.frombuffer(stored, np.float32))
        return total

    monkeypatch.setattr(scripted, "layout", with_buffers)
    monkeypatch.setattr(Attempt, "quantised", lying)
    federation = federate(kits(), e={"attacks": {2}})
    federation.run()
    assert Step.REPEAT in [cohort.purpose for cohort in cohorts(federation)]
    assert federation.history.members.convicted == []


def test_a_weight_that_changes_before_an_enquiry_does_not_change_the_repeated_sum(kits):
    made = kits()
    federation, admin = federate(made, e={"attacks": {2}}), Admin(made["a"].path.parent)
    federation.run_to_round(2)
    at_step(federation, Step.SUM)
    admin.vouch("a", 120)
    amended(federation, admin).run()
    *_, repeat, later = (c for c in cohorts(federation) if c.purpose in (Step.REPEAT, Step.ROUND))
    assert (repeat.purpose, repeat.samples["a"], later.samples["a"]) == (Step.REPEAT, 100, 120)


def test_no_enquiry_sums_fewer_members_than_a_new_charter_allows(kits):
    made = kits(run={"cohort": 3})
    federation = at_step(federate(made, {"attacks": {2}}), Step.AUDIT)
    admin = Admin(made["a"].path.parent)
    admin.draft["run"]["cohort"] = 0
    admin.sign()
    amended(federation, admin).run()
    assert federation.history.step is Step.FINISHED
    assert Step.REPEAT not in [cohort.purpose for cohort in cohorts(federation)]


def test_a_direction_is_not_summed_when_only_one_honest_member_has_one(kits):
    federation = federate(kits("abc"), c={"attacks": {2}})
    federation.learners["a"].direction = lambda model, *_: np.zeros_like(model.values)
    federation.run()
    assert scripted.outcomes(federation.history) == [(2, (4,), "repaired")]
    assert {cohort.purpose for cohort in cohorts(federation)} == {Step.ROUND}


@pytest.mark.parametrize("forged", [False, True])
def test_showing_one_member_another_sum_does_not_give_its_loss(kits, monkeypatch, forged):
    def misled(summing, honest=Summing._scan):
        if forged and summing._attempt.name == "a":
            summing._total = summing._total // 2
        return honest(summing)

    monkeypatch.setattr(Summing, "_scan", misled)
    scans = at_step(federate(kits(), kind=Watched), Step.SUM).gather("scan", "abcde")
    ones = sum(scan.says.scan.shares[0].masked[0] for scan in scans) % 2**64
    assert (ones == 5) != forged


def test_picking_the_reports_drops_no_label_that_an_honest_majority_names(kits):
    federation = at_step(federate(kits(), kind=Watched, e={"attacks": {3}}), Step.AUDIT)
    history, named = federation.history, {"a": [4, 9], "d": [9], "e": [9], "b": [4], "c": [4]}
    reports = [
        federation.sign(name, audit=pb.Audit(model=history.subject, verdict=pb.BACKDOOR, labels=n))
        for name, n in named.items()
    ]
    assert decisions.justify(history, reports[:3]) is None
    assert decisions.justify(history, reports).entry.audit.labels == [4, 9]
