"""Slow, hung and flooding members, with simulated time."""

import pytest

from fedwarden.common.ledger import statements, tallies
from fedwarden.common.ledger.steps import Step
from fedwarden.lab.local.federation import Federation
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from fedwarden.server.protocol.machine import Received
from support.scripted import federate


class Timed(Federation):
    """`delay(name, message)` seconds pass before each message reaches the coordinator."""

    def __init__(self, *arguments):
        self.delay, self.under_way = lambda *_: 0, []
        super().__init__(*arguments)

    def send_up(self, name, message):
        if seconds := self.delay(name, message):
            self.under_way.append((self.now + seconds, Received(name, message)))
            self.under_way.sort(key=lambda item: item[0])
        else:
            super().send_up(name, message)

    def pass_time(self, until):
        if self.under_way and self.under_way[0][0] <= until:
            self.now, event = self.under_way.pop(0)
            self.up.append(event)
        else:
            super().pass_time(until)


def is_ready(message):
    return pb.Statement.FromString(message.statement.body).HasField("declaration")


def test_a_site_that_always_takes_an_hour_is_waited_for_beside_ones_that_take_a_second(kits):
    federation = federate(kits(run={"rounds": 4, "absences": "skip"}), kind=Timed)
    federation.delay = lambda name, message: is_ready(message) * (3600 if name == "e" else 1)
    federation.run()
    assert set(federation.history.lineage.cohorts.values()) == {tuple("abcde")}


def test_a_quick_site_that_hangs_costs_minutes_once_and_is_taken_back(kits, caplog):
    federation = federate(kits(run={"rounds": 12, "absences": "skip"}), kind=Timed)
    hung = range(2, 10)
    federation.delay = lambda name, message: (
        1e9 if name == "e" and federation.history.round in hung else is_ready(message)
    )
    federation.run()
    assert federation.now < 200
    assert "train: going on without e" in caplog.text
    assert "e" in federation.history.lineage.cohorts[12]


def test_a_slow_dripped_upload_voids_one_attempt_and_its_sender_sits_out(kits, caplog):
    caplog.set_level("INFO", "fedwarden")
    federation = federate(
        kits(run={"rounds": 1, "absences": "skip"}), {"size": 100_000}, kind=Timed
    )
    federation.delay = lambda name, message: (name == "b") * 1000 * message.piece.index
    federation.run()
    assert "upload: waiting for b" in caplog.text
    assert "round 1 got no update from b" in caplog.text
    assert federation.history.lineage.cohorts == {1: tuple("acde")}


@pytest.mark.parametrize("flood", ["want", "statement"])
def test_a_flooding_member_is_cut_off_and_the_log_is_spared(kits, caplog, flood):
    federation = federate(kits(run={"absences": "skip"}))
    federation.run_to_round(2)
    for _ in range(5000):
        federation.send_up("c", wire.Up(parent=federation.history.head, **{flood: {}}))
    federation.run()
    assert "cut c off: it sent too many messages" in caplog.text
    assert len(caplog.records) < 50
    assert federation.history.step is Step.FINISHED


def test_a_stale_upload_does_not_reach_the_next_round(kits):
    class Replaying(Federation):
        stale = ()

        def send_up(self, name, message):
            if name == "a" and message.HasField("piece"):
                for old in self.stale:
                    super().send_up(name, old)
                self.stale = [*self.stale, message]
            super().send_up(name, message)

    made = kits()
    calm, replayed = federate(made), federate(made, kind=Replaying)
    calm.run()
    replayed.run()
    assert replayed.history.model == calm.history.model


def test_a_voter_who_signs_twice_is_named_and_counted_once(kits, caplog):
    class Twice(Federation):
        def send_up(self, name, message):
            super().send_up(name, message)
            says = pb.Statement.FromString(message.statement.body)
            if name == "a" and says.HasField("scan"):
                says.scan.verdict = pb.ALARM
                signed = statements.sign(self.clients[name].identity, self.history, scan=says.scan)
                super().send_up(name, wire.Up(parent=message.parent, statement=signed))

    federation = federate(kits("abc"), kind=Twice)
    federation.run()
    assert "from a: two different scan statements" in caplog.text
    records = federation.coordinator.chain.records()
    counted = [tallies.votes(record.entry) for record in records if record.is_round]
    assert counted == [{"clean": list("abc")}] * 3


def test_a_member_cannot_have_anothers_vote_counted_again_as_its_own(kits, caplog):
    class Echoing(Federation):
        def send_up(self, name, message):
            super().send_up(name, message)
            if name == "a" and pb.Statement.FromString(message.statement.body).HasField("scan"):
                super().send_up("c", message)

    federation = federate(kits("abc", run={"rounds": 1}), kind=Echoing)
    federation.run(lambda: federation.history.round)
    assert "from c: a statement in the name of a" in caplog.text
    assert tallies.votes(federation.coordinator.chain.records()[-1].entry) == {"clean": list("abc")}
