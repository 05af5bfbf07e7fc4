"""A client that can do no more in a step says why, in its own log and in the coordinator's."""

from fedwarden.common.ledger.steps import Step
from fedwarden.lab.local.federation import Federation
from fedwarden.proto.v1 import federation_pb2 as wire
from support.scripted import federate


def test_a_client_that_is_shown_a_false_deal_names_the_phase_and_the_cause(kits, caplog):
    class Emptying(Federation):
        def send_down(self, name, message):
            if name == "b" and message.HasField("bundle"):
                message = wire.Down(parent=message.parent, bundle=wire.Bundle(kind="deal"))
            super().send_down(name, message)

    federation = federate(kits(), kind=Emptying)
    federation.run()
    reason = (
        "in the key phase: refused the coordinator's message: the deal bundle does not hold one "
        "such statement of each member"
    )
    assert f"abandoned the key step {reason}" in caplog.messages
    assert f"b abandoned the key step, and says {reason!r}" in caplog.messages
    assert federation.history.step is Step.FINISHED


def test_the_coordinator_is_not_told_where_a_checksum_failed(kits):
    reasons = []

    class Spoiling(Federation):
        def send_down(self, name, message):
            if message.piece.vector == wire.UPDATE and self.history.height == 3:
                message.piece.data = bytes(len(message.piece.data))
            super().send_down(name, message)

        def send_up(self, name, message):
            reasons.extend(filter(None, [message.abandon.reason]))
            super().send_up(name, message)

    federate(kits("abc"), kind=Spoiling).run()
    assert reasons == ["in the upload phase: the sum was unreadable"] * 3


def test_a_member_gains_nothing_by_lying_that_it_has_abandoned_a_step(kits, caplog):
    federation = federate(kits("abc"))
    federation.run_to_round(1)
    lie = wire.Abandon(reason="\nround 1/3: forged" + "x" * 10_000)
    for _ in range(5):
        federation.send_up("c", wire.Up(parent=federation.history.head, abandon=lie))
    federation.run()
    (line,) = caplog.messages
    assert "\n" not in line
    assert len(line) < 400
    assert federation.history.lineage.cohorts[1] == tuple("abc")
