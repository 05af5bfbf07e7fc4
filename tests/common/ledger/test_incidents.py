"""Incidents through the real machines, with scripted findings."""

import numpy as np
import pytest

from fedwarden.client.defence.findings import Finding
from fedwarden.client.model.quality import Quality
from fedwarden.common.ledger import tallies, wording
from fedwarden.common.ledger.steps import Step
from fedwarden.lab.local.federation import Federation
from fedwarden.proto.v1 import ledger_pb2 as pb
from support.scripted import LABEL, Scripted, backdoored, federate, final_model, outcomes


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
    assert (history.model.round, history.tracing.suspects) == (1, [])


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


def test_a_ruined_round_is_rolled_back_and_its_cohort_suspected(kits):
    federation = federate(kits(run={"cohort": 3}), {"ruins": {2}})
    federation.run_to_round(2)
    cohort = federation.history.invited
    history = finished(federation)
    assert outcomes(history) == [(2, (), "rolled_back")]
    assert history.tracing.suspects == list(cohort)
    assert final_model(federation).values[0] < 3


@pytest.mark.parametrize(("attacker", "cohort"), [("a", 0), ("f", 0), ("j", 0), ("c", 5)])
def test_an_attacker_in_every_round_is_traced(kits, attacker, cohort):
    made = kits("abcdefghij", run={"rounds": 30, "cohort": cohort})
    federation = federate(made, **{attacker: {"attacks": set(range(2, 31))}})
    history = finished(federation)
    first, second = history.tracing.suspects[:2]
    assert first == attacker
    assert history.tracing.scores[first] > history.tracing.scores[second]
    assert len(history.incidents) <= 6
    assert not backdoored(final_model(federation))


def test_sit_outs_never_make_cohorts_differ_by_one_member(kits):
    federation = federate(kits("abcdefg", run={"rounds": 40}), g={"attacks": set(range(2, 41))})
    cohorts = set()
    for number in range(1, 41):
        federation.run_to_round(number)
        cohorts.add(frozenset(federation.history.invited))
    everyone = frozenset("abcdefg")
    assert len(cohorts) > 2
    assert all(len(everyone - cohort) != 1 for cohort in cohorts)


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
    assert tallies.metrics(entry) == tallies.Metrics(accuracy=225 / 451, loss=1.5)
    shares = [value for says in tallies.statements(entry) for value in says.scan.masked_metrics]
    assert len(shares) == 15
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
