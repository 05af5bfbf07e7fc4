"""Whoever spoils a sum or breaks its bound is convicted, and the round is redone without it."""

import math

import numpy as np
import pytest

from fedwarden.client.protocol.store import secret_name
from fedwarden.common.errors import HaltedError, UnreachableError
from fedwarden.common.ledger import summary
from fedwarden.common.ledger.steps import Step
from fedwarden.common.ledger.sums import MAX_FRUITLESS_ENQUIRIES
from fedwarden.common.secure_sum import bfv, signed
from fedwarden.common.secure_sum.adder import split
from fedwarden.lab.local.federation import Federation
from fedwarden.proto.v1 import federation_pb2 as wire
from support import live
from support.commands import fedwarden, status
from support.lies import saying, uploading
from support.scripted import Scripted, at_step, federate, final_model, learners, outcomes

CHEATS = {
    "scaled up": lambda values: values * 12,
    "junk": lambda values: np.random.default_rng(0).integers(
        -(2**30), 2**30, len(values), np.int32
    ),
    "one huge value": lambda values: values + 2**30 * (np.arange(len(values)) == 70_000),
}


def cheating(monkeypatch, names, cheat=CHEATS["scaled up"]):
    uploading(
        monkeypatch, lambda attempt, values: cheat(values) if attempt.name in names else values
    )


def convictions(federation):
    return [
        (c["member"], c["round"], c["cause"])
        for c in summary.status(federation.history)["convictions"]
    ]


def assert_average_of(federation, names, rounds):
    sites = [federation.learners[name] for name in names]
    exact = sum(np.mean([site.update(n) for site in sites], axis=0) for n in rounds)
    change = final_model(federation).values - sites[0].starting_model(reseed=False).values
    assert np.linalg.norm(change - exact) < 1e-3 * np.linalg.norm(exact)
    assert all(site.trained == list(rounds) for site in sites)


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_is_convicted_in_its_round_and_nothing_of_it_stays(kits, monkeypatch, cheat):
    cheating(monkeypatch, "e", CHEATS[cheat])
    made = kits(run={"rounds": 2}, defence={"audit": False})
    federation = federate(made, {"size": 30_000})
    federation.run()
    assert convictions(federation) == [("e", 1, "broke its bound")]
    assert_average_of(federation, "abcd", (1, 2))
    assert secret_name(federation.history.key) not in federation.stores["e"].blobs


def test_over_grpc_the_convict_stops_and_every_command_names_it(kits, monkeypatch, tmp_path):
    cheating(monkeypatch, "d")
    made = kits("abcd", run={"rounds": 2})
    errors = live.run(made, learners(made))
    assert {name: type(error) for name, error in errors.items()} == {"d": HaltedError}
    kit, line = made["a"].path, "convicted in round 1: d, who broke its bound"
    assert (status(kit)["convicted"], status(kit)["state"]) == (["d"], "finished")
    assert line in fedwarden("status", kit)
    assert line in fedwarden("verify", kit)
    fedwarden("report", kit, tmp_path / "report.html")
    assert "convicted <b>d</b>, who broke its bound" in (tmp_path / "report.html").read_text()


def test_two_cheats_who_split_a_payload_are_both_convicted(kits, monkeypatch):
    def halves(attempt, values):
        own = np.arange(len(values)) % 2 == (attempt.name == "d")
        return values * 12 * own if attempt.name in "de" else values

    uploading(monkeypatch, halves)
    federation = federate(kits())
    federation.run()
    assert set(federation.history.members.convicted) == {"d", "e"}
    assert_average_of(federation, "abc", (1, 2, 3))


@pytest.mark.parametrize("peer", [0, 3], ids=["an honest member's", "its accomplice's"])
def test_a_cheat_that_lies_about_a_mask_is_convicted_and_its_peer_is_not(kits, monkeypatch, peer):
    def lie(_, says):
        says.projections.masks[peer] += 2**40

    cheating(monkeypatch, "e")
    federation = federate(kits(), kind=saying("e", "projections", lie))
    federation.run()
    assert convictions(federation) == [("e", 1, "lied about a mask")]


def test_two_cheats_who_agree_on_a_lie_about_their_mask_only_move_the_blame_between_them(
    kits, monkeypatch
):
    def lie(_, says):
        says.projections.masks[-1] += 2**45

    cheating(monkeypatch, "e")
    federation = federate(kits(), kind=saying("de", "projections", lie))
    federation.run()
    assert set(federation.history.members.convicted) == {"d", "e"}


def test_a_cheat_that_falls_silent_in_the_inspection_is_awaited_by_name(kits, monkeypatch):
    cheating(monkeypatch, "e")
    federation = federate(
        kits(run={"absences": "skip"}), kind=saying("e", "projections", lambda *_: False)
    )
    with pytest.raises(UnreachableError, match=r"project phase .* waiting for e\."):
        federation.run()


def test_false_findings_convict_nobody(kits, monkeypatch):
    def frame(_, says):
        says.findings.convicted[:] = ["a"]

    cheating(monkeypatch, "e")
    federation = federate(kits(), kind=saying("de", "findings", frame))
    federation.run()
    assert federation.history.members.convicted == ["e"]


def test_an_upload_with_noise_near_the_limit_spoils_no_signed_sum(kits, monkeypatch):
    def noisy(data):
        words = np.frombuffer(data, "<u8").copy()
        words[: bfv.DEGREE] += np.uint64(2020)  # Half a unit is 2,048, and honest noise under 21.
        return words.tobytes()

    class Noisy(Federation):
        def send_up(self, name, message):
            if name in "de" and message.piece.vector == wire.UPDATE:
                message.piece.data = noisy(message.piece.data)
            super().send_up(name, message)

    def encrypt(secret, values, mask, honest=signed.encrypt):
        return (b"".join(map(noisy, split(piece))) for piece in honest(secret, values, mask))

    monkeypatch.setattr(signed, "encrypt", encrypt)
    federation = federate(kits(run={"rounds": 1}), kind=Noisy)
    federation.run()
    assert (federation.history.sums.last_round.signed, convictions(federation)) == (True, [])
    assert_average_of(federation, "abcde", (1,))


def test_a_member_that_spoils_only_packed_sums_gets_ever_fewer_chances(kits, monkeypatch):
    uploading(
        monkeypatch, lambda a, values: values * (12 if a.name == "e" and not a.cohort.signed else 1)
    )
    federation = federate(kits(run={"rounds": 12}))
    federation.run()
    records = federation.coordinator.chain.records()
    assert [record.round + 1 for record in records if record.entry.void.spoiled] == [1, 3, 6, 11]
    assert_average_of(federation, "abcde", range(1, 13))


def test_a_coordinator_that_alters_a_signed_upload_frames_nobody(kits, caplog):
    class Altering(Federation):
        def send_down(self, name, message):
            if message.piece.data and message.piece.member in ("", "a"):
                message.piece.data = bytes(8) + message.piece.data[8:]
            super().send_down(name, message)

    federation = federate(kits(), kind=Altering)
    with pytest.raises(UnreachableError):
        federation.run()
    assert "the signed pieces of a are not those that it signed" in caplog.text
    assert convictions(federation) == []


def test_an_honest_update_above_the_bound_is_scaled_down_and_not_convicted(kits, caplog):
    federation = federate(kits(run={"rounds": 1}), e={"boost": 100})
    federation.run()
    updates = [learner.update(1) for learner in federation.learners.values()]
    change = (
        final_model(federation).values
        - federation.learners["a"].starting_model(reseed=False).values
    )
    share = 5 * change - sum(updates[:4])
    assert np.linalg.norm(share) == pytest.approx(4 * np.linalg.norm(updates[0]), rel=0.2)
    assert np.corrcoef(share, updates[4])[0, 1] > 0.9999
    assert (convictions(federation), "is scaled to" in caplog.text) == ([], True)


def test_an_alarm_that_the_declarations_do_not_explain_is_never_cleared(kits, monkeypatch):
    def overstep(attempt, values):  # Not enough to take the sum past its bound.
        return values * (
            6 if attempt.name == "e" and attempt.cohort.work.startswith("round-2") else 1
        )

    uploading(monkeypatch, overstep)
    federation = federate(kits("abcdefg"), {"size": 2000})
    federation.run_to_round(3)
    for learner in federation.learners.values():
        learner.scan_says = "alarm"
    federation.run()
    assert (outcomes(federation.history), federation.history.model.round) == (
        [(3, (), "rolled_back")],
        2,
    )
    assert convictions(federation) == [("e", 3, "broke its bound")]


@pytest.mark.parametrize(("shared", "further"), [(0.9, 1), (3, 30)], ids=["take-off", "restart"])
def test_honest_updates_that_fall_into_line_lose_no_round(kits, monkeypatch, shared, further):
    def update(site, number, own=Scripted.update):
        if number < 3:
            return own(site, number) / 30
        common = own(federation.learners["a"], 99)
        return (own(site, number) + shared * common) * (further / math.hypot(1, shared) / 30)

    monkeypatch.setattr(Scripted, "update", update)
    federation = federate(kits("abcdefg"), {"size": 2000})
    federation.run_to_round(3)
    for learner in federation.learners.values():
        learner.scan_says = "alarm"
    federation.run()
    assert outcomes(federation.history) == [(3, (), "cleared")]


@pytest.mark.parametrize(("before", "outcome"), [(1, "rolled_back"), (9, "cleared")])
def test_one_members_sudden_long_update_explains_no_alarm(kits, before, outcome):
    federation = federate(kits("abcdefg"), {"size": 2000}, e={"boost": before})
    federation.run_to_round(2)
    federation.run(lambda: federation.history.sums.cohort)
    federation.learners["e"].boost = 9
    federation.run_to_round(3)
    for learner in federation.learners.values():
        learner.scan_says = "alarm"
    federation.run()
    assert outcomes(federation.history) == [(3, (), outcome)]


def test_a_site_whose_schedule_restarts_before_the_others_loses_no_round(kits):
    federation = federate(kits("abcdefg", run={"rounds": 4}), {"size": 2000})
    for number, own, others in (1, 9, 9), (2, 3, 3), (3, 1, 1), (4, 9, 1):
        for name, learner in federation.learners.items():
            learner.boost, learner.scan_says = own if name == "e" else others, "alarm"
        federation.run(lambda n=number: federation.history.round == n)
    federation.run()
    assert {outcome for *_, outcome in outcomes(federation.history)} == {"cleared"}


def test_padding_an_update_with_noise_does_not_pass_the_suspicion_to_another(kits):
    federation = at_step(federate(kits(), {"size": 2000}, e={"boost": 4}), Step.SUM)
    suspects = federation.history.suspects
    suspects.attribute(federation.history.sums.open, [0.02, 0.03, 0.03, 0.07, 0.06])
    assert suspects.ranked[0] == "e"


def test_one_long_declaration_early_on_does_not_explain_a_later_alarm(kits):
    federation = federate(kits("abcdefg", run={"rounds": 3}), {"size": 2000})
    for number, boost in (1, 4), (2, 1), (3, 7):
        federation.learners["e"].boost = boost
        for learner in federation.learners.values():
            learner.scan_says = "alarm" if number == 3 else None
        federation.run(lambda n=number: federation.history.round == n)
    federation.run()
    assert outcomes(federation.history) == [(3, (), "rolled_back")]


def test_a_site_whose_updates_grew_in_accepted_rounds_explains_a_later_alarm(kits):
    federation = federate(kits("abcdefg", run={"rounds": 5}), {"size": 2000})
    federation.run(lambda: federation.history.round == 1)
    federation.learners["e"].boost = 4
    federation.run(lambda: federation.history.round == 4)
    for learner in federation.learners.values():
        learner.scan_says = "alarm"
    federation.run()
    assert {outcome for *_, outcome in outcomes(federation.history)} == {"cleared"}


def test_only_a_few_enquiries_may_convict_nobody(kits):
    federation = federate(kits(run={"rounds": 8}), e={"ruins": set(range(2, 8))})
    federation.run()
    records = federation.coordinator.chain.records()
    assert len(federation.history.incidents) == 6
    assert sum(record.entry.HasField("findings") for record in records) == MAX_FRUITLESS_ENQUIRIES


@pytest.mark.parametrize("names", ["abc", "abcdefghij"])
def test_after_a_backdoor_its_author_is_the_only_suspect(kits, names):
    federation = federate(kits(names), c={"attacks": {3}})
    federation.run()
    history = federation.history
    assert (history.step, history.suspects.ranked) == (Step.FINISHED, ["c"])
    assert history.members.convicted == []


def test_an_attacker_who_refuses_the_enquiry_cannot_stop_the_run(kits):
    federation = federate(
        kits(), kind=saying("c", "projections", lambda *_: False), c={"attacks": {2}}
    )
    federation.run()
    assert (federation.history.step, federation.history.model.round) == (Step.FINISHED, 3)
