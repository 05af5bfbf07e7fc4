import copy
import itertools

import pytest

from fedwarden.common.errors import PeerError
from fedwarden.common.ledger import decisions, statements
from fedwarden.common.ledger.steps import Step
from fedwarden.common.protocol.effects import apply_effects
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from support.scripted import federate


class Voters:
    """A federation stopped at a step, whose members sign whatever a test asks."""

    def __init__(self, kits, step):
        self.federation = federation = federate(kits)
        federation.run(lambda: federation.clients["a"].history.step is step)
        self.history = federation.history
        self.identities = {name: kit.identity() for name, kit in kits.items()}

    def say(self, name, **kind):
        return statements.verify(
            statements.sign(self.identities[name], self.history, **kind), self.history
        )

    def endorses(self, entry):
        """Whether a real client signs `entry` when the coordinator proposes it."""
        proposal = wire.Down(parent=self.history.head, proposal=entry.SerializeToString())
        effects = self.federation.clients["a"].receive(proposal)
        return bool(list(apply_effects(effects, self.federation.stores["a"])))

    def declarations(self, names, samples=1, **fields):
        fields = {"mask_keys": [b"k" * 32], "norms": [1, 0], "peaks": bytes([1] * 3), **fields}
        return [self.say(name, samples=samples, declaration=fields) for name in names]

    def scans(self, verdicts):
        pairs = zip("abcde", verdicts, strict=False)
        return [
            self.say(name, scan=pb.Scan(model=b"m", verdict=verdict)) for name, verdict in pairs
        ]


@pytest.mark.parametrize(
    ("profile", "verdicts", "expected"),
    [
        ("default", [pb.CLEAN] * 3, pb.CLEAN),
        ("default", [pb.CLEAN] * 3 + [pb.ALARM] * 2, pb.CLEAN),
        ("default", [pb.CLEAN, pb.CLEAN, pb.ALARM], pb.ALARM),
        ("default", [pb.RUINED] * 2 + [pb.CLEAN] * 2, pb.ALARM),
        ("default", [pb.RUINED] * 3, pb.RUINED),
        ("default", [pb.VERDICT_UNSPECIFIED] * 5, pb.ALARM),
        ("paper", [pb.CLEAN, pb.ALARM, pb.ALARM], pb.CLEAN),
        ("paper", [pb.ALARM] * 3 + [pb.CLEAN] * 2, pb.ALARM),
    ],
)
def test_the_scan_threshold(kits, profile, verdicts, expected):
    voters = Voters(kits(defence={"profile": profile}, run={"absences": "skip"}), Step.SUM)
    assert decisions.justify(voters.history, voters.scans(verdicts)).entry.round.verdict == expected


def test_every_mix_of_audit_votes_matches_a_naive_count(kits):
    voters = Voters(kits(), Step.AUDIT)
    choices = [None, pb.CLEAN, pb.BACKDOOR, pb.INCONCLUSIVE]
    signed = {
        (name, verdict): voters.say(
            name, audit=pb.Audit(model=voters.history.subject, verdict=verdict)
        )
        for name in "abcde"
        for verdict in choices[1:]
    }
    for votes in itertools.product(choices, repeat=5):
        evidence = [signed[pair] for pair in zip("abcde", votes, strict=True) if pair[1]]
        decision = decisions.justify(voters.history, evidence)
        winners = [verdict for verdict in (pb.CLEAN, pb.BACKDOOR) if votes.count(verdict) >= 3]
        leading = max(map(votes.count, choices[1:]))
        undecided = len(evidence) < 3 or leading < 3 <= leading + votes.count(None)
        expected = None if undecided else [*winners, pb.INCONCLUSIVE][0]
        assert (decision and decision.entry.audit.verdict) == expected


def test_clean_votes_on_another_model_do_not_clear_this_one(kits):
    voters = Voters(kits(), Step.AUDIT)
    evidence = [voters.say(name, audit=pb.Audit(model=b"x", verdict=pb.CLEAN)) for name in "abcde"]
    assert decisions.justify(voters.history, evidence).entry.audit.verdict == pb.INCONCLUSIVE


def test_a_proposal_must_follow_from_its_own_evidence(kits, caplog):
    voters = Voters(kits(), Step.SUM)
    entry = decisions.justify(voters.history, voters.scans([pb.CLEAN] * 2 + [pb.ALARM] * 3)).entry
    forged = copy.deepcopy(entry)
    forged.round.verdict = pb.CLEAN
    assert not voters.endorses(forged)
    assert "not the one that its reports justify" in caplog.messages[-1]
    forged.evidence[-1].CopyFrom(forged.evidence[-2])
    assert not voters.endorses(forged)
    assert "counted twice" in caplog.messages[-1]
    assert voters.endorses(entry)


def test_an_audit_cannot_be_given_up_and_asked_again(kits, caplog):
    voters = Voters(kits(), Step.AUDIT)
    assert not voters.endorses(decisions.void(voters.history, [], ["a"]))
    assert "not the one that its reports justify" in caplog.messages[-1]


def test_a_vote_does_not_count_in_a_later_step_of_the_same_round(kits):
    federation = federate(kits("abc"), c={"attacks": {2}})
    history, identity = federation.history, federation.kits["a"].identity()
    federation.run(lambda: history.step is Step.AUDIT)
    vote = statements.sign(identity, history, audit=pb.Audit(verdict=pb.CLEAN))
    says = statements.verify(vote, history).says
    federation.run(lambda: history.step is Step.CONFIRM)
    assert (says.round, says.attempt) == (history.round, history.attempt)
    with pytest.raises(PeerError, match="another step"):
        statements.verify(vote, history)


def test_a_cohort_must_be_complete_invited_and_well_formed(kits):
    voters = Voters(kits(run={"cohort": 3}), Step.ROUND)
    history, invited = voters.history, voters.history.invited
    assert decisions.justify(history, voters.declarations(invited)).entry.cohort.members == list(
        invited
    )
    assert decisions.justify(history, voters.declarations(invited[:2])) is None
    for declared, message in [
        (voters.declarations("abcde"), "not invited"),
        (voters.declarations(invited, samples=0), "claims 0 samples"),
        (voters.declarations(invited, samples=10**12), "claims"),
        (voters.declarations(invited, norms=[2**20, 0]), "malformed"),
        (voters.declarations(invited, peaks=b"\xff" * 3), "malformed"),
        (voters.declarations(invited, mask_keys=[]), "malformed"),
    ]:
        with pytest.raises(PeerError, match=message):
            decisions.justify(history, declared)


def test_liars_cannot_choose_the_label_of_a_true_backdoor(kits):
    voters = Voters(kits(), Step.AUDIT)
    audit = {"model": voters.history.subject, "verdict": pb.BACKDOOR}
    reports = [voters.say(n, audit={**audit, "labels": [4 if n in "abc" else 9]}) for n in "abcde"]
    assert decisions.justify(voters.history, reports[2:]) is None
    assert decisions.justify(voters.history, reports).entry.audit.labels == [4]


def test_a_majority_that_rejects_a_model_for_two_reasons_finds_it_ruined(kits):
    voters = Voters(kits(), Step.AUDIT)
    evidence = [
        voters.say(name, audit=pb.Audit(model=voters.history.subject, verdict=verdict))
        for name, verdict in zip(
            "abcde", [pb.BACKDOOR, pb.BACKDOOR, pb.RUINED, pb.CLEAN, pb.CLEAN], strict=True
        )
    ]
    decision = decisions.justify(voters.history, evidence)
    assert (decision.entry.audit.verdict, decision.settled) == (pb.RUINED, False)
