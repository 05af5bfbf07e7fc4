"""Screened rounds through the real machines and the real encryption."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest

from fedwarden.common.ledger import statements
from fedwarden.common.ledger.steps import Step
from fedwarden.common.protocol.effects import Log, SendUp
from fedwarden.common.screening.strata import Strata
from fedwarden.common.secure_sum.adder import add_all, split
from fedwarden.common.secure_sum.bfv import FRESH_BYTES
from fedwarden.lab.local.federation import COORDINATOR, Federation
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from support import live
from support.scripted import Scripted, federate, final_model, in_round_1, learners, outcomes

SCREENING = {"rule": "alignins", "budget": 0.25}
SIZE = {"size": 2000}


def rounds(chain):
    return [record.entry.round for record in chain.records() if record.entry.HasField("round")]


def test_over_grpc_a_scaled_update_is_left_out_and_the_rest_are_averaged_by_weight(kits):
    made = kits(run={"rounds": 2}, screening=SCREENING)
    scripted = learners(made, SIZE, a={"samples": 130}, e={"boost": 20})
    assert not live.run(made, scripted)
    chain, expected = made["b"].chain(), scripted["a"].starting_model(reseed=False).values
    for number, outcome in enumerate(rounds(chain), 1):
        kept = [scripted[name] for name in outcome.cohort if name not in outcome.left_out]
        assert "e" in outcome.left_out
        expected += np.average([s.update(number) for s in kept], 0, [s.samples for s in kept])
    assert live.final_model(made["c"]).values == pytest.approx(expected, abs=1e-5)
    assert (chain.history.round, chain.history.tracing.suspects) == (2, [])
    assert [path.name for path in made["a"].path.glob("../coordinator/state/vault/*")] == ["closed"]


def test_a_users_own_rule_gets_the_true_sample_and_no_more_than_the_budget(kits):
    seen = []

    def rule(updates, model, weights):
        seen.append((updates, model))
        return SimpleNamespace(kept=[0, 2, 4])

    made = kits(run={"rounds": 1}, screening={"rule": "custom"})
    federation = federate(made, {**SIZE, "rule": rule})
    federation.run()
    assert federation.history.lineage.cohorts == {1: ("a", "c", "e")}
    (updates, model), start = seen[0], federation.learners["a"].starting_model(reseed=False).values
    strata = Strata(6000, 0.05, (0, 0, 0))
    (at,) = (at for at in map(strata.coordinates, range(20)) if (start[at] == model).all())
    assert len(at) == 300
    true = np.array([learner.update(1)[at] for learner in federation.learners.values()])
    assert updates == pytest.approx(true, abs=1e-6)


@pytest.mark.parametrize("restart", [False, True])
def test_a_client_cannot_show_one_update_and_have_another_summed(kits, restart):
    made = kits(run={"rounds": 1}, screening={"rule": "custom", "budget": 0.25})
    everyone = {**SIZE, "rule": lambda *_: SimpleNamespace(kept=range(5))}
    honest = federate(made, everyone)
    honest.run()
    federation = federate(made, everyone)
    federation.run(lambda: in_round_1("fixed") in federation.stores[COORDINATOR].blobs)
    blobs = federation.stores["e"].blobs
    key, update = (
        blobs[in_round_1("update")][:32],
        np.frombuffer(blobs[in_round_1("update")][32:], np.float32),
    )
    blobs[in_round_1("update")] = key + (-update).tobytes()

    uploads = []
    federation.send_down = lambda name, message: (
        None
        if name == "e" and message.HasField("fixed") and not uploads
        else Federation.send_down(federation, name, message)
    )

    def send_up(name, message):
        Federation.send_up(federation, name, message)
        if name == "e" and message.upload.sum == wire.UPDATE:
            uploads.append(message)
            federation.down["e"].append(wire.Down(parent=message.parent, fixed=wire.Open()))

    federation.send_up = send_up
    federation.start("e")
    if restart:
        federation.restart_coordinator()
    federation.run()
    assert uploads
    assert "e" in honest.history.lineage.cohorts[1]
    assert final_model(federation).digest == final_model(honest).digest


def meddled(kits, meddle, **settings):
    """Let the coordinator's messages to `a` be replaced. Returns a's errors, and what it signed."""
    made = kits(run={"rounds": 1}, **settings)
    federation = federate(made, SIZE)
    federation.run(lambda: in_round_1("cohort") in federation.stores["a"].blobs)
    client, effects = federation.clients["a"], []

    def perform(party, produced):
        Federation.perform(federation, party, (effects.append((party, e)) or e for e in produced))

    def send_down(name, message):
        if name == "a" and not (message.HasField("proposal") or message.HasField("certificate")):
            message = meddle(copy.deepcopy(message), federation) or message
        Federation.send_down(federation, name, message)

    federation.perform, federation.send_down = perform, send_down
    federation.run(lambda: client.history.height > 2)
    own = [effect for party, effect in effects if party == "a"]
    said = [pb.Statement.FromString(e.message.statement.body) for e in own if isinstance(e, SendUp)]
    signed = {s.WhichOneof("kind") for s in said if s.scan.verdict != pb.UNREADABLE}
    return " ".join(e.text for e in own if isinstance(e, Log)), signed


def stored_chunks(federation, place):
    return split(federation.stores[COORDINATOR].blobs[in_round_1("upload", place, 0)])


def test_an_untouched_round_is_screened_and_scanned(kits):
    log, signed = meddled(kits, lambda *_: None, screening=SCREENING)
    assert "refused" not in log
    assert {"reveal", "scan"} <= signed


def test_a_sample_beyond_the_budget_is_refused(kits):
    def two_chunks(message, federation):
        if message.sum.sum == wire.SAMPLE:
            message.sum.data = add_all([stored_chunks(federation, message.sum.index)[:2]])
            return message

    log, signed = meddled(kits, two_chunks, screening=SCREENING)
    assert "beyond the charter's budget" in log
    assert not {"kept", "scan"} & signed


@pytest.mark.parametrize("swap", ["chunk", "member"])
def test_a_sample_from_another_chunk_or_member_is_refused(kits, swap):
    def another(message, federation):
        if message.sum.sum == wire.SAMPLE and message.sum.index == 4:
            own = [add_all([[chunk]]) for chunk in stored_chunks(federation, 4)]
            drawn = own.index(message.sum.data)
            other = add_all([[stored_chunks(federation, 3)[drawn]]])
            message.sum.data = own[drawn - 1] if swap == "chunk" else other
            return message

    log, signed = meddled(kits, another, screening=SCREENING)
    assert "fails its checksum" in log
    assert not {"kept", "scan"} & signed


@pytest.mark.parametrize("trick", ["omit", "replace"])
def test_a_draw_that_the_committed_nonces_do_not_give_is_refused(kits, trick):
    def rigged(message, federation):
        if message.HasField("draw"):
            del message.draw.statements[-1]
            if trick == "replace":  # Signed by a member who colludes, but not what it committed to.
                identity, history = federation.clients["e"].identity, federation.history
                reveal = pb.Reveal(nonce=bytes(32))
                message.draw.statements.append(statements.sign(identity, history, reveal=reveal))
            return message

    log, signed = meddled(kits, rigged, screening=SCREENING)
    assert "lacks the committed nonce of e" in log
    assert not {"kept", "scan"} & signed


def test_a_kept_set_that_only_a_minority_signed_is_refused(kits):
    def minority(message, _):
        if message.HasField("kept"):
            del message.kept.statements[2:]
            return message

    log, signed = meddled(kits, minority, screening=SCREENING)
    assert "no majority signed" in log
    assert "scan" not in signed


@pytest.mark.parametrize("screening", [{}, {"rule": "scope", "when": "after_backdoor"}])
@pytest.mark.parametrize(
    "request_",
    [{"fixed": wire.Open()}, {"sum": wire.Piece(sum=wire.SAMPLE, data=bytes(FRESH_BYTES))}],
)
def test_screening_is_refused_while_the_charter_and_the_ledger_say_sealed(
    kits, screening, request_
):
    def screen(message, _):
        return (
            wire.Down(parent=message.parent, **request_) if message.sum.sum == wire.UPDATE else None
        )

    log, signed = meddled(kits, screen, screening=screening)
    assert "the charter does not allow" in log
    assert "reveal" not in signed


def test_screening_starts_once_an_audit_has_confirmed_a_backdoor(kits):
    made = kits("abcdefg", run={"rounds": 8}, screening={**SCREENING, "when": "after_backdoor"})
    federation = federate(made, SIZE, g={"attacks": {3}})
    federation.run_to_round(4)
    federation.learners["g"].boost = 20
    federation.run()
    summed = rounds(federation.coordinator.chain)
    assert outcomes(federation.history) == [(3, (4,), "repaired")]
    assert not any(outcome.left_out for outcome in summed[:3])
    invited = [
        outcome for outcome in summed[3:] if "g" in outcome.cohort and len(outcome.cohort) > 3
    ]
    assert invited
    assert all("g" in outcome.left_out for outcome in invited)


def test_a_payload_that_escapes_the_draw_is_rolled_back_though_no_audit_objects(kits):
    class Packing(Scripted):
        def train(self, model, round_number, attempt, triggers):
            update = self.update(round_number)
            if round_number > 1:
                update[Strata(6000, 0.05, (0, round_number - 1, attempt)).coordinates(0)] -= 0.2
            return update

    made = kits(run={"rounds": 6}, screening={"rule": "alignins"})
    federation = Federation(made, learners(made, SIZE) | {"e": Packing("e", **SIZE)})
    federation.run()
    summed = rounds(federation.coordinator.chain)[1:]
    assert federation.history.step is Step.FINISHED
    assert [o.verdict == pb.RUINED for o in summed] == [
        "e" in set(o.cohort) - set(o.left_out) for o in summed
    ]
    assert {incident.outcome for incident in federation.history.incidents} == {"rolled_back"}
    assert "e" in federation.history.tracing.suspects
