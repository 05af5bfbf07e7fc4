"""Incidents through the real machines, with scripted findings."""

import numpy as np
import pytest

from fedwarden.client.defence.findings import Finding
from fedwarden.client.model.quality import Quality
from fedwarden.common.config import documents
from fedwarden.common.ledger import metrics, tallies, wording
from fedwarden.common.ledger.steps import Step
from fedwarden.common.membership.governing import Admin
from fedwarden.lab.local.federation import Federation
from fedwarden.proto.v1 import ledger_pb2 as pb
from support.scripted import (
    LABEL,
    Scripted,
    amended,
    at_step,
    backdoored,
    federate,
    final_model,
    outcomes,
)


def finished(federation):
    federation.run()
    assert federation.history.step is Step.FINISHED, wording.halt_reason(federation.history)
    assert all(client.complete for client in federation.clients.values())
    return federation.history


def test_a_splice_keeps_the_most_layers_that_a_majority_accepts(kits):
    federation = federate(kits(), e={"attacks": {3}})
    history = finished(federation)
    assert outcomes(history) == [(3, (LABEL,), "repaired")]
    assert (history.incidents[0].splice.base, history.incidents[0].splice.cut) == (2, 2)
    steps = [np.mean([Scripted(name).update(n) for name in "abcde"], axis=0) for n in (1, 2, 3)]
    steps[2][80:] = 0  # The last layer comes from round 2.
    expected = Scripted("a").starting_model(reseed=False).values + sum(steps)
    assert final_model(federation).values == pytest.approx(expected, abs=1e-5)


def test_a_false_alarm_keeps_the_round_and_suspects_nobody(kits):
    history = finished(federate(kits(run={"rounds": 1}), {"scan_says": "alarm"}))
    assert outcomes(history) == [(1, (), "cleared")]
    assert (history.model.round, history.suspects.ranked) == (1, [])


def test_two_failed_splices_end_in_a_whole_rollback(kits):
    class Stubborn(Scripted):  # Sees a backdoor in anything that kept part of the attack's round.
        def audit(self, model, references, accused):
            self.audit_says = "backdoor" if references[0].round == 2 else None
            return super().audit(model, references, accused)

    made = kits()
    federation = federate(made, e={"attacks": {3}})
    federation.learners.update({name: Stubborn(name) for name in "abcd"})
    for name in "abcd":
        federation.start(name)
    history = finished(federation)
    assert [splice.cut for splice in history.incidents[0].failed_splices] == [2, 1]
    assert (history.incidents[0].outcome, history.model.round) == ("rolled_back", 2)


def test_the_final_audit_catches_what_no_scan_did(kits):
    federation = federate(kits(run={"rounds": 4}), {"scan_says": "clean"}, e={"attacks": {3}})
    history = finished(federation)
    assert outcomes(history) == [(4, (LABEL,), "repaired")]
    assert (history.incidents[0].cause, history.incidents[0].splice.base) == ("audit", 2)
    assert not backdoored(final_model(federation))


@pytest.mark.parametrize("attack_round", [1, 3])
def test_an_old_backdoor_is_unlearned_rather_than_lose_the_training(kits, attack_round):
    made = kits(run={"rounds": 12})
    federation = federate(made, {"scan_says": "clean"}, e={"attacks": {attack_round}})
    history = finished(federation)
    assert outcomes(history) == [(10, (LABEL,), "repaired")]
    assert history.incidents[0].unlearnings == 1
    assert not backdoored(final_model(federation))


def test_a_ruined_round_is_rolled_back_and_nobody_is_suspected_for_being_there(kits):
    federation = federate(kits(run={"cohort": 3}), {"ruins": {2}})
    history = finished(federation)
    assert outcomes(history) == [(2, (), "rolled_back")]
    assert history.suspects.ranked == []
    assert list(history.lineage.cohorts) == [1, 3]


def test_references_are_few_and_exponentially_spaced(kits):
    federation = federate(kits("abc", run={"rounds": 100}))
    history = finished(federation)
    ages = [100 - model.round for model in history.references if model.round]
    assert ages[:3] == [1, 2, 3]
    assert max(ages) >= 32
    assert any(model.audited and 0 < model.round <= 70 for model in history.references)
    assert len(federation.stores["a"].blobs) <= 14


def test_metrics_are_pooled_and_no_share_shows_a_sites_own(kits):
    federation = federate(kits(), a={"samples": 51})
    federation.run_to_round(2)
    certificate = federation.coordinator.chain.certificates[-1]
    entry = pb.Entry.FromString(pb.Certificate.FromString(certificate).entry)
    assert metrics.pooled(entry).values == pytest.approx({"accuracy": 225 / 451, "loss": 1.5})
    shares = [w for says in tallies.statements(entry) for s in says.scan.shares for w in s.masked]
    assert len(shares) == 5 * 2 * 7
    assert min(shares) > 2**30


def test_an_old_backdoor_is_spliced_out_where_that_costs_little_accuracy(kits):
    made = kits(run={"rounds": 10})
    history = finished(federate(made, {"scan_says": "clean", "gain": 0.001}, e={"attacks": {4}}))
    assert outcomes(history) == [(10, (LABEL,), "repaired")]
    assert history.incidents[0].unlearnings == 0


@pytest.mark.parametrize(("rounds", "outcome"), [(2, "rolled_back"), (3, "cleared")])
def test_an_alarming_round_that_raises_the_loss_is_dropped_only_if_it_is_the_last(
    kits, rounds, outcome
):
    class Worse(Scripted):
        def scan(self, before, after):
            return Finding(verdict="alarm" if len(after.change_norms) == 2 else "clean")

        def quality(self, model):
            return Quality(1, 1, loss=1 + (len(model.change_norms) == 2))

    made = kits(run={"rounds": rounds})
    history = finished(Federation(made, {name: Worse(name) for name in made}))
    assert outcomes(history) == [(2, (), outcome)]


def test_repairs_that_succeed_do_not_count_as_failures(kits):
    made = kits(run={"rounds": 6, "max_failures": 2})
    history = finished(federate(made, e={"attacks": set(range(2, 7))}))
    assert [incident.outcome for incident in history.incidents] == ["repaired"] * 5
    assert history.suspects.ranked == ["e"]


@pytest.mark.parametrize(
    ("setting", "outcome"), [("profile=paper", "repaired"), ("audit=false", "rolled_back")]
)
def test_a_charter_that_changes_the_defence_in_an_incident_has_it_judged_afresh(
    kits, setting, outcome
):
    class Strict(Scripted):  # One detector cannot search for splices with another's finding.
        def follow(self, charter, height):
            self.profile = charter.defence.profile

        def audit(self, *arguments):
            return super().audit(*arguments).model_copy(update={"reason": self.profile})

        def splices(self, model, references, finding):
            assert finding.reason == self.profile
            return super().splices(model, references, finding)

    made = kits()
    federation = Federation(made, {n: Strict(n, attacks={2} if n == "e" else set()) for n in made})
    admin = Admin(made["a"].path.parent)
    documents.assign(admin.draft, f"defence.{setting}")
    admin.sign()
    history = finished(amended(at_step(federation, Step.AUDIT), admin))
    assert outcomes(history) == [(2, (LABEL,), outcome)]
    assert not backdoored(final_model(federation))


@pytest.mark.parametrize("settings", [{"audit": False}, {"audit": True}])
def test_an_alarm_that_everyones_longer_updates_explain_costs_no_round_without_an_audit(
    kits, settings
):
    federation = federate(kits(defence=settings), {"audit_says": "inconclusive"})
    federation.run_to_round(2)
    for learner in federation.learners.values():
        learner.boost, learner.scan_says = 30, "alarm"
    assert list(finished(federation).lineage.cohorts) == [1, 2, 3]
