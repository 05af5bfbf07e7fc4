"""Whose reports count, over gRPC with TLS."""

from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedwarden.client.protocol.machine import Client
from fedwarden.common.ledger import statements, tallies
from fedwarden.common.protocol.effects import SendUp
from fedwarden.common.storage.blobs import BlobStore
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from support import live
from support.scripted import LABEL, backdoored, held_model, learners, outcomes


def test_forged_replayed_duplicate_and_non_roster_reports_do_not_count(kits, caplog):
    made = kits()

    class BallotStuffer(Client):
        earlier = ()

        def advance(self):
            for effect in super().advance():
                signed = effect.message.statement if isinstance(effect, SendUp) else pb.Signed()
                says = pb.Statement.FromString(signed.body)
                if says.HasField("scan"):
                    yield from self.stuff(signed, says.scan)
                yield effect

        def stuff(self, own, scan):
            stranger = replace(self.identity, name="z", signing_key=Ed25519PrivateKey.generate())
            names = [replace(self.identity, name=name) for name in "abc"]
            forged = [statements.sign(who, self.history, scan=scan) for who in [*names, stranger]]
            for signed in [*self.earlier, *forged, own, own, own]:
                yield SendUp(wire.Up(parent=self.history.head, statement=signed))
            self.earlier = [own]

    scripted = learners(made, e={"scan_says": "alarm"})
    assert not live.run(made, scripted, machines={"e": BallotStuffer})
    chain = made["a"].chain()
    records = chain.records()
    counted = [tallies.votes(record.entry) for record in records if record.is_round]
    assert counted == [{"clean": list("abcd"), "alarm": ["e"]}] * 3
    assert not chain.history.incidents
    for refusal in ("bad signature", "not on the roster", "another step"):
        assert refusal in caplog.text


def test_a_minority_cannot_force_a_repair(kits):
    made, liar = kits(), {"scan_says": "alarm", "audit_says": "backdoor"}
    assert not live.run(made, learners(made, d=liar, e=liar))
    chain = made["a"].chain()
    records = chain.records()
    assert tallies.votes(records[-1].entry)["backdoor"] == ["d", "e"]
    assert (chain.history.incidents, chain.history.model.round) == ([], 3)


@pytest.mark.parametrize(("tactic", "absences"), [("lie", "wait"), ("withhold", "skip")])
def test_a_minority_cannot_block_a_repair(kits, tactic, absences):
    class Withholding(Client):
        def receive(self, message):
            return self.filter(super().receive(message))

        def advance(self):
            return self.filter(super().advance())

        def filter(self, effects):
            for effect in effects:
                if not (self.history.incident and isinstance(effect, SendUp)):
                    yield effect

    made = kits(run={"absences": absences}, deadlines={"linger": 0.2, "audit": 3, "train": 1})
    liar = {"scan_says": "clean", "audit_says": "clean"}
    scripted = learners(made, d=liar, e={**liar, "attacks": {2}})
    machines = dict.fromkeys("de", Withholding) if tactic == "withhold" else None
    assert not live.run(made, scripted, machines=machines)
    history = made["a"].chain().history
    assert outcomes(history) == [(2, (LABEL,), "repaired")]
    assert not backdoored(held_model(BlobStore(made["a"].state), history))
