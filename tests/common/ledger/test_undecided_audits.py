"""No trained model is deleted because votes were missing or could not tell."""

import pytest

from fedwarden.client.defence.findings import Finding
from fedwarden.client.protocol.store import model_name
from fedwarden.common.errors import UnreachableError
from fedwarden.common.ledger import summary, wording
from fedwarden.common.ledger.steps import Step
from fedwarden.common.membership.governing import Admin
from fedwarden.lab.local.federation import Federation
from fedwarden.proto.v1 import ledger_pb2 as pb
from fedwarden.server.protocol.machine import Amended
from support.scripted import LABEL, Scripted, backdoored, federate, final_model, outcomes

CANNOT_TELL = {"audit_says": "inconclusive"}


def finished(federation):
    federation.run()
    assert federation.history.step is Step.FINISHED, wording.halt_reason(federation.history)
    return federation.history


def set_aside(federation):
    """The rounds of the models that were set aside, each of which site a must still hold."""
    models = federation.history.lineage.set_aside
    assert all(model_name(model.digest) in federation.stores["a"].blobs for model in models)
    return [model.round for model in models]


def test_a_run_that_nobody_can_audit_ends_with_the_model_of_an_unaudited_run(kits):
    made = kits(run={"rounds": 5}, defence={"audit_every": 2})
    history, calm = finished(federate(made, CANNOT_TELL)), finished(federate(made))
    assert history.model.digest == calm.model.digest
    assert outcomes(history) == [(number, (), "inconclusive") for number in (2, 4, 5)]
    state = summary.status(history)
    assert (state["audited"], state["suspects"]) == (False, [])
    assert "reached no majority" in state["caveat"]
    assert summary.status(calm)["caveat"] is None


def test_one_small_site_and_one_that_leaves_cost_no_training(kits):
    federation = federate(kits("abcd", run={"absences": "skip"}), c=CANNOT_TELL)
    federation.run_to_round(3)
    federation.stop("d")
    history = finished(federation)
    assert (history.model.round, outcomes(history)) == (3, [(3, (), "inconclusive")])


def test_a_minority_among_sites_that_cannot_tell_is_named_but_undoes_nothing(kits):
    accuser = {"audit_says": "backdoor"}
    history = finished(federate(kits(), CANNOT_TELL, d=accuser, e=accuser))
    assert history.model.round == 3
    assert "d, e voted against it" in wording.caveat(history, history.model)


def test_an_alarm_that_no_audit_clears_undoes_that_round_alone_and_keeps_its_model(kits):
    federation = federate(
        kits(run={"rounds": 4}), {**CANNOT_TELL, "size": 2000}, e={"attacks": {3}}
    )
    history = finished(federation)
    assert outcomes(history) == [(3, (), "rolled_back"), (4, (), "inconclusive")]
    assert list(history.lineage.cohorts) == [1, 2, 4]
    assert not backdoored(final_model(federation))
    assert set_aside(federation) == [3]


def test_a_model_that_half_the_roster_rejects_is_not_built_on_and_not_deleted(kits):
    made = kits("abcd", run={"rounds": 5}, defence={"audit_every": 3})
    federation = federate(made)
    federation.run_to_round(5)
    for name in "cd":
        federation.learners[name].audit_says = "backdoor"
    history = finished(federation)
    assert (outcomes(history), history.model.round) == ([(5, (), "rolled_back")], 3)
    assert set_aside(federation) == [4, 5]


def test_models_stay_when_too_few_members_vote_on_a_splice(kits):
    everyone = {"scan_says": "clean", "accepts": lambda *_: False}
    federation = federate(kits(defence={"profile": "paper"}), everyone, e={"attacks": {3}})
    federation.run()
    assert outcomes(federation.history) == [(3, (LABEL,), "rolled_back")]
    assert set_aside(federation) == [1, 2]


def test_a_repair_that_nobody_can_judge_is_not_released_and_not_deleted(kits):
    class Unsure(Scripted):
        def audit(self, model, references, accused):
            repaired = references[0].round == 2 and not backdoored(model)
            unsure = Finding(verdict="inconclusive")
            return unsure if repaired else super().audit(model, references, accused)

    made = kits()
    sites = {name: Unsure(name, attacks={3} if name == "e" else set()) for name in made}
    federation = Federation(made, sites)
    history = finished(federation)
    assert (outcomes(history), history.model.round) == ([(3, (LABEL,), "rolled_back")], 2)
    assert set_aside(federation) == [3, 3]


def test_the_coordinator_cannot_save_a_backdoor_by_losing_the_reports_against_it(kits):
    class Losing(Federation):
        def send_up(self, name, message):
            says = pb.Statement.FromString(message.statement.body)
            if not (name in "ab" and says.HasField("audit")):
                super().send_up(name, message)

    liar = {"audit_says": "clean", "attacks": {2}}
    federation = federate(kits(), {"scan_says": "clean"}, kind=Losing, e=liar)
    with pytest.raises(UnreachableError, match=r"audit phase .* waiting for a, b"):
        federation.run()


def test_a_new_charter_lets_the_final_audit_be_held_again(kits):
    made = kits("abcd")
    federation = federate(made, c=CANNOT_TELL, d=CANNOT_TELL)
    assert not finished(federation).model.audited
    admin = Admin(made["a"].path.parent)
    admin.remove("d")
    federation.stop("d")
    federation.restart_coordinator()
    federation.up.appendleft(Amended(admin.kit.bulletin.signed, admin.kit.charter))
    assert finished(federation).model.audited


def test_with_the_audit_off_a_round_that_too_few_called_clean_is_not_deleted(kits):
    federation = federate(kits(run={"absences": "skip"}, defence={"audit": False}))
    federation.run_to_round(3)
    federation.learners["c"].scan_says, federation.learners["c"].boost = "alarm", 6
    for name in "ab":
        federation.learners[name].scan_says = "clean"
    for name in "de":
        federation.stop(name)
    assert finished(federation).model.round == 2
    assert set_aside(federation) == [3]
