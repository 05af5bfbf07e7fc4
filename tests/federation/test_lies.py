"""What the coordinator and its allies gain by each lie that broke release 0.2.0, or nearly did."""

import copy
import hashlib

import numpy as np
import pytest

from fedwarden.client.protocol.store import seed_name
from fedwarden.common.errors import PeerError, UnreachableError
from fedwarden.common.ledger import decisions, wording
from fedwarden.common.ledger.steps import Step
from fedwarden.common.secure_sum import chunks, declared, masks, signed
from fedwarden.common.secure_sum.adder import add_all, split
from fedwarden.common.secure_sum.channel import group_cipher
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from support.lies import equivalent_key, saying, uploading
from support.scripted import at_step, federate, final_model, outcomes
from support.watched import Watched


def cohort_entry(history, evidence):
    return pb.Entry(
        format=2,
        height=history.height,
        parent=history.head,
        evidence=[statement.signed for statement in evidence],
        cohort={"members": [statement.signer for statement in evidence]},
    )


def correlation(values, update):
    return abs(np.corrcoef(values[: len(update)], update)[0, 1])


def change(federation):
    return (
        final_model(federation).values
        - federation.learners["a"].starting_model(reseed=False).values
    )


def test_an_ally_who_announces_an_equivalent_of_a_members_key_cancels_no_mask(kits):
    federation = federate(kits("abc"), {"size": 5000}, kind=Watched)
    a, b, ally = federation.gather("declaration", "abc")
    # b subtracts its mask with a and adds its mask with c, so equal ones would cancel.
    key, anyone = a.says.declaration.mask_keys[0], masks.mask_key(bytes(32))
    assert masks.agree(anyone, key) == masks.agree(anyone, equivalent_key(key))
    ally.says.declaration.mask_keys[0] = equivalent_key(key)
    lie = federation.sign("c", samples=100, declaration=ally.says.declaration)
    federation.impose(cohort_entry(federation.history, [a, b, lie]))
    federation.run(lambda: any(name == "b" for name, _ in federation.pieces))
    upload = add_all([split(dict(federation.pieces)["b"].data)])
    read = chunks.unpack(group_cipher(federation.secret()).decrypt(upload)[: chunks.SLOTS])
    assert correlation(read, federation.learners["b"].update(1)) < 0.05


@pytest.mark.parametrize("members", ["ade", "abde"])
def test_a_coordinator_cannot_show_a_member_a_cohort_of_its_allies(kits, members):
    federation = federate(kits(), kind=Watched)
    declarations = federation.gather("declaration", "abcde")
    entry = cohort_entry(federation.history, [s for s in declarations if s.signer in members])
    assert federation.endorsements(entry, "abc") == []
    assert len(federation.endorsements(cohort_entry(federation.history, declarations), "abc")) == 3


def test_a_coordinator_cannot_swap_a_members_mask_key(kits, caplog):
    federation = federate(kits(), kind=Watched)
    entry = cohort_entry(federation.history, federation.gather("declaration", "abcde"))
    says = pb.Statement.FromString(entry.evidence[1].body)
    says.declaration.mask_keys[0] = b"k" * 32
    entry.evidence[1].body = says.SerializeToString()
    assert federation.endorsements(entry, "a") == []
    assert "a statement in the name of b has a bad signature" in caplog.text


@pytest.mark.parametrize("level", ["tiny", "huge"])
def test_liars_who_declare_tiny_or_huge_updates_neither_saturate_nor_zero_the_others(
    kits, monkeypatch, level
):
    def steer(_, says):
        peak, norm = (
            (1, 1) if level == "tiny" else (declared.MAX_PEAK_LEVEL, declared.MAX_NORM_LEVEL)
        )
        says.declaration.norms[0], says.declaration.peaks = norm, bytes([peak] * 3)

    uploading(monkeypatch, lambda attempt, values: values * (attempt.name in "abc"))
    kind = saying("de", "declaration", steer)
    federation = federate(kits(run={"rounds": 1}), {"size": 2000}, kind=kind)
    federation.run()
    exact = sum(federation.learners[name].update(1) for name in "abc") / 5
    assert np.linalg.norm(change(federation) - exact) < 1e-3 * np.linalg.norm(exact)


def test_a_site_that_claims_a_million_samples_does_not_get_the_average(kits):
    federation = federate(kits(), {"samples": 1000}, e={"samples": 10**6})
    with pytest.raises(UnreachableError, match="vouch phase"):
        federation.run()
    assert not any(learner.trained for learner in federation.learners.values())


def test_a_claim_cannot_be_raised_after_the_start(kits):
    def raise_claim(_, says):
        says.samples = 400

    federation = federate(kits(), kind=saying("e", "declaration", raise_claim))
    assert set(at_step(federation, Step.SUM).history.sums.open.weights.values()) == {0.2}


def test_giving_up_an_attempt_and_blaming_an_absence_leaves_nobody_out_of_the_next(kits):
    federation = at_step(federate(kits(run={"rounds": 1}), kind=Watched), Step.SUM)
    federation.gather("scan", "abcde")
    federation.impose(decisions.void(federation.history, [], ["a"]))
    others = federation.gather("declaration", "abcde")[1:]
    assert federation.endorsements(cohort_entry(federation.history, others), "abcde") == []
    assert federation.history.invited == tuple("abcde")


def test_liars_cannot_swing_the_bound_between_two_attempts_at_one_round(kits):
    def swing(federation, says):
        says.declaration.norms[0] = declared.MAX_NORM_LEVEL if federation.history.attempt else 0

    kind = type("Both", (saying("de", "declaration", swing), Watched), {})
    federation = at_step(federate(kits(), kind=kind, a={"boost": 10}), Step.SUM, "e")
    first = federation.history.sums.open
    federation.impose(decisions.void(federation.history, [], ["d"]))
    second = at_step(federation, Step.SUM).history.sums.open
    assert second.declarations["d"].norms != first.declarations["d"].norms
    assert second.shrink("a") == first.shrink("a") < (0.5, 1)


@pytest.mark.parametrize("truth", ["clean", "backdoor"])
def test_a_coordinator_that_picks_the_reports_cannot_make_an_audit_inconclusive(kits, truth):
    lie = {"clean": "backdoor", "backdoor": "clean"}[truth]
    liar = {"audit_says": lie, "attacks": {3} if truth == "backdoor" else set()}
    federation = at_step(federate(kits(), kind=Watched, e=liar), Step.AUDIT)
    reports = federation.gather("audit", "abcde")
    picked = [report for report in reports if report.signer in "abe"]
    assert decisions.justify(federation.history, picked) is None
    entry = decisions.justify(federation.history, reports).entry
    assert entry.audit.verdict == pb.Verdict.Value(truth.upper())
    del entry.evidence[2:4]
    entry.audit.CopyFrom(pb.Audit(model=entry.audit.model, verdict=pb.INCONCLUSIVE))
    assert federation.endorsements(entry, "abcd") == []


def test_nor_can_it_make_a_clean_scan_an_alarm_or_pick_a_worse_splice(kits):
    federation = federate(kits(), kind=Watched, d={"scan_says": "alarm"}, e={"attacks": {2}})
    assert decisions.justify(federation.history, federation.gather("scan", "abcde")[1:4]) is None
    federation.impose(decisions.void(federation.history, [], []))
    reports = federation.gather("cuts", "abcde")
    worse = federation.sign("e", cuts=pb.Cuts(accepted=[pb.Splice(base=0, cut=0)]))
    assert decisions.justify(federation.history, [*reports[:2], worse]) is None
    assert decisions.justify(federation.history, [*reports[:3], worse]).entry.remedy.splice.cut == 2


@pytest.mark.parametrize("names", ["abc", "abcde", "abcdefg"])
def test_double_signers_cannot_fork_an_odd_roster(kits, names):
    federation = at_step(federate(kits(names), kind=Watched), Step.ROUND, names[-1])
    history, allies = federation.history, len(names) // 2
    honest, certified = names[allies:], 0
    for absent, group in (("a", honest[:1]), ("b", honest[1:])):
        entry = decisions.void(history, [], [absent])
        endorsement = pb.Endorsement(entry=hashlib.sha256(entry.SerializeToString()).digest())
        signatures = federation.endorsements(entry, group)
        signatures += [federation.sign(n, endorsement=endorsement).signed for n in names[:allies]]
        certificate = pb.Certificate(entry=entry.SerializeToString(), endorsements=signatures)
        try:
            copy.copy(federation.coordinator.chain).check_next(certificate)
            certified += 1
        except PeerError:
            pass
    assert certified == (len(names) > 3)


def test_allies_cannot_lower_the_quorum_by_claiming_to_convict_honest_members(kits):
    federation = at_step(federate(kits(), kind=Watched), Step.ROUND)
    history, findings = federation.history, pb.Findings(convicted=["a", "b"])
    entry = pb.Entry(format=2, height=history.height, parent=history.head, findings=findings)
    entry.evidence.extend(federation.sign(name, findings=findings).signed for name in "de")
    endorsement = pb.Endorsement(entry=hashlib.sha256(entry.SerializeToString()).digest())
    signatures = [federation.sign(name, endorsement=endorsement).signed for name in "de"]
    assert history.members.quorum(findings.convicted) == 2
    with pytest.raises(PeerError):
        federation.coordinator.chain.append(
            pb.Certificate(entry=entry.SerializeToString(), endorsements=signatures)
        )


def test_a_junk_uploader_cannot_halt_a_roster_of_three_unnamed(kits, monkeypatch):
    uploading(monkeypatch, lambda attempt, values: values * (99 if attempt.name == "c" else 1))
    federation = federate(kits("abc"))
    federation.run()
    assert federation.history.members.convicted == ["c"]
    assert wording.halt_reason(federation.history).startswith("c cheated, and a sum of the other 2")


def test_a_coordinator_that_spoils_one_members_sum_casts_no_suspicion_on_it(kits):
    federation = at_step(federate(kits(), kind=Watched), Step.SUM, "e")
    junk = wire.Piece(vector=wire.UPDATE, data=b"x")
    federation.down["a"].append(wire.Down(parent=federation.history.head, piece=junk))
    federation.impose(decisions.void(federation.history, federation.gather("scan", "a"), ["a"]))
    federation.run()
    history = federation.history
    assert (history.suspects.ranked, history.members.convicted, outcomes(history)) == ([], [], [])
    assert set(history.lineage.cohorts.values()) == {tuple("abcde")}


def test_a_repeat_in_another_form_uses_other_masks(kits):
    federation = at_step(federate(kits("abc"), {"size": 2000}, kind=Watched), Step.SUM)
    report = federation.sign("c", scan=pb.Scan(verdict=pb.UNREADABLE))
    federation.gather("scan", "abc")
    secret, first = federation.secret(), dict(federation.pieces)["a"]
    federation.impose(decisions.void(federation.history, [report], []))
    federation.gather("scan", "abc")
    second = dict(federation.pieces)["a"]
    assert (first.vector, second.vector) == (wire.UPDATE, wire.SIGNED)
    difference = signed.decrypt(secret, first.data) - signed.decrypt(
        federation.secret(), second.data
    )
    signed.centre(difference)
    # Under the same masks, only the two packings of the update would be left: at most 2**46.
    assert (np.abs(difference[:6000]) > 2**46).mean() > 0.4
    assert federation.learners["a"].trained == [1]


def test_a_liar_who_provokes_a_disclosure_opens_its_own_pair_and_no_other(kits, monkeypatch):
    def lie_about_a(_, says):
        says.projections.masks[0] += 1

    uploading(monkeypatch, lambda attempt, values: values * (99 if attempt.name == "e" else 1))
    kind = type("Both", (saying("e", "projections", lie_about_a), Watched), {})
    federation = federate(kits(), kind=kind)
    (disclosure,) = federation.gather("disclosure", "a")
    cohort = federation.history.sums.open
    seed = federation.stores["a"].blobs[seed_name(cohort.height)]
    keys = {peer: masks.mask_key(seed, peer).private_bytes_raw() for peer in "bcde"}
    assert [peer for peer, key in keys.items() if key == disclosure.says.disclosure] == ["e"]
    assert len({cohort.mask_key("a", peer) for peer in "bcde"}) == 4


def test_silence_about_a_mask_opens_no_key(kits, monkeypatch):
    uploading(monkeypatch, lambda attempt, values: values * (99 if attempt.name == "e" else 1))
    federation = federate(kits(), kind=Watched)
    without_e = [statement.signed for statement in federation.gather("projections", "abcde")[:4]]
    bundle = wire.Bundle(kind="projections", statements=without_e)
    federation.down["a"].append(wire.Down(parent=federation.history.head, bundle=bundle))
    with pytest.raises(UnreachableError, match="project phase"):
        federation.run()
    assert not any(kind == "disclosure" for _, kind in federation.statements)
