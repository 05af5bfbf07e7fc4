"""Both machines follow the table of phases, and refuse what it does not list."""

import pytest

from fedwarden.common.ledger import statements
from fedwarden.common.ledger.steps import Step
from fedwarden.common.protocol import phases
from fedwarden.common.protocol.effects import Log
from fedwarden.lab.local.federation import Federation
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from fedwarden.server.protocol.machine import Received
from support.scripted import federate

SCREENED = {"rule": "alignins", "budget": 0.5}
# One round as site a sees it. `>` is sent, and `<` received.
SEALED_ROUND = """
< open
> ready
< cohort
> scale piece
< scale piece
> update piece
< update piece
> scan
< proposal
> endorsement
< certificate
"""
SCREENED_ROUND = """
< open
> ready
< cohort
> scale piece
< scale piece
> update piece
< fixed
> reveal
< draw
< sample piece
> kept
< kept
< update piece
> scan
< proposal
> endorsement
< certificate
"""


class Recording(Federation):
    def __init__(self, *arguments):
        self.lines = []
        super().__init__(*arguments)

    def send_up(self, name, message):
        says = pb.Statement.FromString(message.statement.body).WhichOneof("kind")
        self.record(name, ">", says or message.WhichOneof("kind"), message.upload)
        super().send_up(name, message)

    def send_down(self, name, message):
        self.record(name, "<", message.WhichOneof("kind"), message.sum)
        super().send_down(name, message)

    def record(self, name, arrow, kind, piece):
        line = f"{arrow} {phases.piece_kind(piece.sum) if piece.sum else kind}"
        if name == "a" and [line] != self.lines[-1:]:
            self.lines.append(line)


@pytest.mark.parametrize(
    ("screening", "expected"), [({}, SEALED_ROUND), (SCREENED, SCREENED_ROUND)]
)
def test_a_round_has_these_messages_and_the_table_lists_exactly_them(kits, screening, expected):
    federation = federate(kits("abc", screening=screening), kind=Recording)
    federation.run_to_round(1)
    plan, first = [*phases.plan(federation.history), phases.CERTIFY], len(federation.lines) - 1
    federation.run_to_round(2)
    lines = federation.lines[first:-1]
    assert lines == expected.strip().splitlines()
    listed = {f"> {kind}" for phase in plan for kind in phase.members_send}
    listed |= {f"< {kind}" for phase in plan for kind in phase.coordinator_sends}
    assert listed - {"> decline"} == set(lines[1:-1])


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
        (Step.ROUND, "reveal", "draw phase, which the charter does not allow"),
        (Step.AUDIT, "ready", "out of place in the audit step"),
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
        (Step.KEY, {"sum": {"sum": wire.UPDATE}}, "out of place in the key step"),
        (Step.ROUND, {"deal": {}}, "out of place in the round step"),
        (Step.ROUND, {"sum": {"sum": wire.UPDATE, "index": 1}}, "beyond the end of the sum"),
        (Step.AUDIT, {"cohort": {}}, "out of place in the audit step"),
    ],
)
def test_a_client_refuses_a_message_that_the_step_lacks(kits, step, kind, message):
    client = at(kits, step).clients["a"]
    assert message in logged(client.receive(wire.Down(parent=client.history.head, **kind)))
