"""Absent, failing and dishonest parties under a charter that skips absences, in simulated time."""

import copy

import pytest

from fedwarden.client.protocol import steps
from fedwarden.client.protocol.store import model_name, secret_name, update_name
from fedwarden.common.errors import HaltedError, UnreachableError
from fedwarden.common.ledger import wording
from fedwarden.common.ledger.incidents import Failure
from fedwarden.common.ledger.steps import Step
from fedwarden.lab.local.federation import Federation
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from support.scripted import at_step, federate, final_model, learners

SKIP = {"absences": "skip"}


def test_a_member_who_vanishes_mid_upload_voids_the_attempt_and_no_piece_leaves(kits):
    class Vanishing(Federation):
        early_pieces = 0

        def send_up(self, name, message):
            if name == "e" and message.piece.index == 1:
                self.stop("e")
            elif name in self.clients:
                super().send_up(name, message)

        def send_down(self, name, message):
            self.early_pieces += message.piece.vector == wire.UPDATE and not self.history.attempt
            super().send_down(name, message)

        def step(self):
            try:
                super().step()
            except KeyError:  # The stopped client's own turn.
                assert "e" not in self.clients

    federation = federate(kits(run={**SKIP, "rounds": 1}), {"size": 50_000}, kind=Vanishing)
    federation.run(lambda: federation.history.attempt)
    assert federation.history.failures == [Failure("absent", 1, ("e",))]
    assert federation.early_pieces == 0
    federation.run()
    assert federation.history.lineage.cohorts == {1: tuple("abcd")}


def test_a_late_client_catches_up_and_joins_in(kits):
    federation = federate(kits(run={**SKIP, "rounds": 8}))
    federation.stop("a")  # Also the first dealer.
    federation.run_to_round(6)
    federation.start("a")
    federation.run()
    assert federation.learners["a"].trained == [6, 7, 8]
    assert federation.stores["a"].ledger == federation.stores["b"].ledger
    assert final_model(federation, "a").digest == federation.history.model.digest


def test_a_helper_who_sends_the_wrong_model_is_passed_over(kits):
    federation = federate(kits(run=SKIP))
    federation.stop("e")
    federation.run_to_round(3)
    blobs, models = federation.stores["a"].blobs, federation.history.lineage.models
    blobs[model_name(models[1].digest)] = blobs[model_name(models[0].digest)]
    federation.start("e")
    federation.run(lambda: model_name(models[1].digest) in federation.stores["e"].blobs)
    name = model_name(models[1].digest)
    assert federation.stores["e"].blobs[name] == federation.stores["b"].blobs[name]


def test_a_damaged_checkpoint_is_fetched_again(kits):
    federation = federate(kits(run=SKIP))
    federation.run_to_round(3)
    federation.run(lambda: federation.clients["c"].history.round == 2)
    blobs, name = federation.stores["c"].blobs, model_name(federation.history.model.digest)
    blobs[name] = blobs[name][:-9]
    federation.start("c")
    federation.run()
    assert "c" in federation.history.lineage.cohorts[3]


def test_the_coordinator_cannot_ask_for_a_clients_own_update(kits):
    federation = federate(kits(run=SKIP))
    blobs = federation.stores["a"].blobs
    at_step(federation, Step.SUM)
    name = update_name(federation.history.work)
    assert name in blobs
    request = wire.Down(want=wire.Want(item=name, member="b"))
    (answer,) = federation.clients["a"].receive(request)
    assert (answer.message.parcel.count, answer.message.parcel.sealed) == (0, b"")


def test_a_member_dealt_a_bad_copy_gets_the_secret_from_another(kits, monkeypatch, caplog):
    seal = steps.seal
    monkeypatch.setattr(
        steps,
        "seal",
        lambda secret, member, purpose: seal(
            bytes(32) if member.name == "e" else secret, member, purpose
        ),
    )
    federation = federate(kits(run=SKIP))
    federation.run()
    assert caplog.text.count("a dealt a bad copy of the group secret") == 1
    name = secret_name(federation.history.key)
    assert federation.stores["e"].blobs[name] == federation.stores["a"].blobs[name]
    assert federation.history.lineage.cohorts[1] == tuple("abcde")


def test_without_a_majority_the_run_pauses_names_the_absent_and_gives_up(kits, caplog):
    caplog.set_level("INFO", "fedwarden")
    federation = federate(kits(run=SKIP))
    federation.run_to_round(2)
    for name in "cde":
        federation.stop(name)
    with pytest.raises(UnreachableError, match="waiting for c, d, e"):
        federation.run()
    assert "waiting for c, d, e (paused)" in caplog.text
    federation.restart_coordinator()
    federation.start("c")
    federation.run()
    assert federation.history.step is Step.FINISHED


def test_a_fixed_cohort_pauses_rather_than_shrinks(kits):
    federation = federate(kits(run={**SKIP, "min_cohort": 5}))
    federation.stop("e")
    with pytest.raises(UnreachableError, match=r"train phase .* waiting for e"):
        federation.run()
    assert federation.history.round == 0


def test_other_members_are_invited_when_a_sampled_cohort_is_away(kits):
    federation = federate(kits("abcdefg", run={**SKIP, "cohort": 3}))
    federation.run_to_round(1)
    for name in federation.history.invited:
        federation.stop(name)
    federation.run()
    assert federation.history.step is Step.FINISHED


@pytest.mark.parametrize("silent_on", ["statement", "piece"])
def test_a_connected_but_silent_member_costs_only_deadlines(kits, silent_on):
    class Silent(Federation):
        def send_up(self, name, message):
            if not (name == "c" and message.HasField(silent_on)):
                super().send_up(name, message)

    federation = federate(kits(run=SKIP), kind=Silent)
    federation.run()
    assert federation.history.step is Step.FINISHED
    assert all("c" not in cohort for cohort in federation.history.lineage.cohorts.values())


def test_rounds_that_keep_failing_halt_the_run_and_keep_the_model(kits):
    federation = federate(kits(run={"rounds": 9, "max_failures": 3}), {"ruins": {2, 3, 4}})
    federation.run()
    assert "3 rounds failed in a row: round 2 of a, b, c, d, e" in wording.halt_reason(
        federation.history
    )
    assert federation.history.model.round == 1
    assert all(client.complete for client in federation.clients.values())


def test_conflicting_certificates_halt_the_run_and_name_who_signed_both(kits):
    made = kits(run=SKIP)
    first = federate(made)
    first.run_to_round(1)
    second = Federation(made, learners(made), copy.deepcopy(first.stores))
    for federation, away in ((first, "de"), (second, "ab")):  # c plays along with both.
        for name in away:
            federation.stop(name)
        federation.run_to_round(3)
    rival = pb.Certificate.FromString(second.stores["d"].ledger[2])
    with pytest.raises(HaltedError, match=r"Both were signed by c\."):
        list(first.clients["a"].receive(wire.Down(certificate=rival)))
