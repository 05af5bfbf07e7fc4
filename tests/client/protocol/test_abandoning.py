"""A client that can do no more in a step says why, in its own log and in the coordinator's."""

from fedwarden.common.ledger.steps import Step
from fedwarden.lab.local.federation import Federation
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from support.scripted import federate


def test_a_client_that_is_shown_too_small_a_cohort_names_the_phase_and_the_cause(kits, caplog):
    class Shrinking(Federation):
        def send_down(self, name, message):
            if name == "a" and message.HasField("cohort") and self.history.height == 2:
                cohort = wire.Cohort(ready=message.cohort.ready[:2])
                message = wire.Down(parent=message.parent, cohort=cohort)
            super().send_down(name, message)

    federation = federate(kits(), kind=Shrinking)
    federation.run()
    reason = (
        "in the train phase: refused the coordinator's message: a cohort of 2 is below the "
        "minimum, 3"
    )
    assert f"abandoned the round step {reason}" in caplog.messages
    assert f"a abandoned the round step, and says {reason!r}" in caplog.messages
    assert federation.history.step is Step.FINISHED


def test_a_client_refuses_a_cohort_whose_mask_keys_the_coordinator_swapped(kits, caplog):
    class Swapping(Federation):
        def send_down(self, name, message):
            if name == "a" and message.HasField("cohort") and self.history.height == 2:
                message = wire.Down(parent=message.parent, cohort=message.cohort)
                for signed in message.cohort.ready[1:]:
                    says = pb.Statement.FromString(signed.body)
                    says.ready.mask_key = b"k" * 32
                    signed.body = says.SerializeToString()
            super().send_down(name, message)

    federate(kits(run={"rounds": 1}), kind=Swapping).run()
    assert "a statement in the name of b has a bad signature" in caplog.text


def test_the_coordinator_is_not_told_where_a_checksum_failed(kits):
    reasons = []

    class Spoiling(Federation):
        def send_down(self, name, message):
            if message.sum.sum == wire.UPDATE and self.history.height == 2:
                message.sum.data = bytes(len(message.sum.data))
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
