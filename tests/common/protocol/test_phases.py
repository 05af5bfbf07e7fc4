"""Both machines follow the table of phases, and refuse what it does not list."""

from pathlib import Path

import pytest

from fedwarden.common.ledger import statements
from fedwarden.common.ledger.steps import Step
from fedwarden.common.protocol import phases
from fedwarden.common.protocol.effects import Log
from fedwarden.lab.local.federation import Federation
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.server.protocol.machine import Received
from support.lies import uploading
from support.scripted import federate, said

TRANSCRIPTS = Path(__file__).with_name("transcripts")
STORIES = {
    "an honest round": ({}, {}),
    "a screened round": ({"screening": {"rule": "alignins", "budget": 0.5}}, {}),
    "a conviction": ({}, {}),
    "a backdoor and its attribution": ({}, {"attacks": {2}}),
}


class Recording(Federation):
    """What site a sends (>) and receives (<), with one line for each step."""

    def __init__(self, *arguments):
        self.lines, self.messages = [], []
        super().__init__(*arguments)

    def send_up(self, name, message):
        self.record(
            name, ">", said(message).WhichOneof("kind") or message.WhichOneof("kind"), message
        )
        super().send_up(name, message)

    def send_down(self, name, message):
        kind = message.WhichOneof("kind")
        self.record(
            name, "<", f"{message.bundle.kind} bundle" if kind == "bundle" else kind, message
        )
        super().send_down(name, message)

    def record(self, name, arrow, kind, message):
        text = f"{arrow} {phases.piece_kind(message.piece.vector) if kind == 'piece' else kind}"
        if name == "a" and kind == "certificate":
            record = self.coordinator.chain.records()[-1]
            self.lines += [*(f"  {sent}" for sent in self.messages), record.text]
            self.messages = []
        elif name == "a" and kind not in ("hello", "open") and [text] != self.messages[-1:]:
            self.messages.append(text)


@pytest.mark.parametrize("story", STORIES)
def test_the_machines_follow_the_transcripts(kits, monkeypatch, story):
    settings, site_d = STORIES[story]
    if story == "a conviction":
        uploading(monkeypatch, lambda attempt, values: values * (12 if attempt.name == "d" else 1))
    made = kits("abcd", run={"rounds": 1 + bool(site_d)}, **settings)
    federation = federate(made, kind=Recording, d=site_d)
    federation.run()
    assert (
        federation.lines
        == (TRANSCRIPTS / f"{story.replace(' ', '-')}.txt").read_text().splitlines()
    )


def at(kits, step):
    federation = federate(kits("abc"))
    federation.run(lambda: federation.clients["a"].history.step is step)
    return federation


def logged(effects):
    return " ".join(effect.text for effect in effects if isinstance(effect, Log))


@pytest.mark.parametrize(
    ("step", "kind", "message"),
    [
        (Step.KEY, "deal", "out of place in the key step"),  # It is a's turn to deal.
        (Step.ROUND, "audit", "out of place in the round step"),
        (Step.SUM, "reveal", "draw phase that the charter and the ledger do not allow"),
        (Step.AUDIT, "declaration", "out of place in the audit step"),
    ],
)
def test_the_coordinator_refuses_a_statement_that_the_step_lacks(kits, step, kind, message):
    federation = at(kits, step)
    federation.run(lambda: not federation.up)
    history = federation.history
    signed = statements.sign(federation.kits["b"].identity(), history, **{kind: {}})
    event = Received("b", wire.Up(parent=history.head, statement=signed))
    assert message in logged(federation.coordinator.handle(event, federation.now))


@pytest.mark.parametrize(
    ("step", "kind", "message"),
    [
        (Step.KEY, {"piece": {"vector": wire.UPDATE}}, "out of place in the key step"),
        (Step.ROUND, {"bundle": {"kind": "deal"}}, "out of place in the round step"),
        (Step.SUM, {"piece": {"vector": wire.UPDATE, "index": 1}}, "beyond the end of the sum"),
        (Step.AUDIT, {"retry": {}}, "out of place in the audit step"),
    ],
)
def test_a_client_refuses_a_message_that_the_step_lacks(kits, step, kind, message):
    client = at(kits, step).clients["a"]
    assert message in logged(client.receive(wire.Down(parent=client.history.head, **kind)))
