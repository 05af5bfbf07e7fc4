"""What a coordinator gains by losing, spoiling or adding one member's report."""

import pytest

from fedwarden.client.protocol.attempt import Attempt
from fedwarden.client.protocol.store import update_name
from fedwarden.common.errors import PeerError, SetupError
from fedwarden.common.ledger import decisions, wording
from fedwarden.common.ledger.steps import Step
from fedwarden.common.membership.governing import Admin
from fedwarden.proto.v1 import ledger_pb2 as pb
from support.scripted import amended, at_step, federate, outcomes
from support.watched import Watched


def audits(federation, **verdicts):
    model = federation.history.subject
    return [federation.sign(n, audit=pb.Audit(model=model, verdict=v)) for n, v in verdicts.items()]


@pytest.mark.parametrize("scan", ["alarm", None])
def test_losing_one_objection_does_not_keep_a_model_that_every_honest_member_rejects(kits, scan):
    federation = at_step(federate(kits(), {"scan_says": scan}, kind=Watched), Step.AUDIT)
    lost, *rest = audits(
        federation, a=pb.BACKDOOR, b=pb.BACKDOOR, c=pb.RUINED, d=pb.CLEAN, e=pb.INCONCLUSIVE
    )
    assert decisions.justify(federation.history, rest) is None
    assert decisions.justify(federation.history, [lost, *rest]).entry.audit.verdict == pb.RUINED


@pytest.mark.parametrize("misled", [{"verdict": pb.UNREADABLE}, {"model": b"2", "verdict": 1}])
def test_altering_one_members_copy_of_the_sum_does_not_take_away_its_vote(kits, misled):
    federation = at_step(federate(kits("abc"), kind=Watched), Step.SUM)
    scans = [
        federation.sign("a", scan=pb.Scan(model=b"1", verdict=pb.RUINED)),
        federation.sign("b", scan=pb.Scan(**misled)),
        federation.sign("c", scan=pb.Scan(model=b"1", verdict=pb.CLEAN)),
    ]
    assert decisions.justify(federation.history, scans).entry.void.spoiled


def test_a_statement_of_another_kind_is_not_counted_as_a_vote(kits):
    federation = at_step(federate(kits(), kind=Watched), Step.AUDIT)
    reports = audits(federation, **dict.fromkeys("abcde", pb.INCONCLUSIVE))
    reports.append(federation.sign("e", scan=pb.Scan(verdict=pb.CLEAN)))
    entry = decisions.justify(federation.history, reports).entry
    with pytest.raises(PeerError, match="counts a 'scan' statement as a report"):
        decisions.check(federation.history, entry.SerializeToString())


def test_excusing_an_honest_site_does_not_let_the_allies_convict_another(kits):
    made = kits()
    federation, admin = federate(made), Admin(made["a"].path.parent)
    admin.excuse(["c"])
    amended(federation, admin).run()
    members = federation.history.members
    assert (members.dishonest, members.quorum(), members.smallest_cohort) == (2, 4, 4)
    with pytest.raises(SetupError, match=r"too few beside .* run\.dishonest=1"):
        admin.excuse(["b"])


@pytest.mark.parametrize("times", [3, 99])
def test_having_its_attempts_given_up_does_not_cancel_a_repair(kits, monkeypatch, times):
    def declining(attempt, honest=Attempt.check_update):
        unlearning = attempt.cohort.purpose is Step.UNLEARN
        if attempt.name == "e" and unlearning and federation.history.attempt < times:
            del attempt._blobs[update_name(attempt.cohort.work)]
        return honest(attempt)

    monkeypatch.setattr(Attempt, "check_update", declining)
    federation = federate(kits(), {"scan_says": "clean"}, e={"attacks": {1}})
    federation.run()
    if times < federation.history.charter.run.max_failures:
        assert outcomes(federation.history) == [(3, (4,), "repaired")]
    else:
        assert "got no update from e" in wording.halt_reason(federation.history)
        assert federation.history.incident.suspect.digest in federation.history.needed
