"""Screened rounds through the real machines and the real encryption."""

from types import SimpleNamespace

import numpy as np
import pytest

from fedwarden.client.protocol import screening, second_look
from fedwarden.client.protocol.attempt import Attempt
from fedwarden.client.protocol.store import update_name
from fedwarden.common.errors import UnreachableError
from fedwarden.common.ledger import summary, wording
from fedwarden.common.ledger.steps import Step
from fedwarden.common.membership.governing import Admin
from fedwarden.common.screening import samples
from fedwarden.common.secure_sum import chunks
from fedwarden.common.secure_sum.adder import add_all, split
from fedwarden.common.secure_sum.channel import group_cipher
from fedwarden.lab.local.federation import Federation
from fedwarden.proto.v1 import federation_pb2 as wire
from support import live
from support.lies import saying
from support.scripted import Scripted, amended, at_step, federate, learners, outcomes, said

SCREENING = {"rule": "alignins", "budget": 0.25}
SIZE = {"size": 2000}
KEEP_ALL = {**SIZE, "rule": lambda updates, *_: SimpleNamespace(kept=range(len(updates)))}


def rounds(chain):
    return [record.entry.round for record in chain.records() if record.entry.HasField("round")]


def test_over_grpc_a_scaled_update_is_left_out_and_the_rest_are_averaged_by_weight(kits):
    made = kits(run={"rounds": 2}, screening=SCREENING)
    scripted = learners(made, SIZE, a={"samples": 130}, e={"boost": 20})
    assert not live.run(made, scripted)
    chain, expected = made["b"].chain(), scripted["a"].starting_model(reseed=False).values
    for number, outcome in enumerate(rounds(chain), 1):
        kept = [scripted[name] for name in outcome.cohort if name not in outcome.left_out]
        assert outcome.left_out == ["e"], [(r.entry.void, r.entry.round) for r in chain.records()]
        expected += np.average([s.update(number) for s in kept], 0, [s.samples for s in kept])
    assert live.final_model(made["c"]).values == pytest.approx(expected, abs=1e-5)
    assert (chain.history.round, chain.history.suspects.ranked) == (2, [])
    assert [path.name for path in made["a"].path.glob("../coordinator/state/vault/*")] == ["closed"]


def test_a_users_own_rule_gets_the_true_sample_and_the_cohort_keeps_two_honest_members(kits):
    seen = []

    def rule(updates, model, weights):
        seen.append((updates, model))
        return SimpleNamespace(kept=[0, 2, 4], scores=[0, 2, 0, 1, 0])

    federation = federate(
        kits(run={"rounds": 1}, screening={"rule": "custom"}), {**SIZE, "rule": rule}
    )
    federation.run()
    assert federation.history.lineage.cohorts == {1: tuple("acde")}
    start = federation.learners["a"].starting_model(reseed=False)
    at = samples.coordinates(6000, 150, start.digest)
    true = np.array([learner.update(1)[at] for learner in federation.learners.values()])
    assert (seen[0][0] == true).all()
    assert (seen[0][1] == start.values[at]).all()


def test_a_coordinator_with_a_clients_key_reads_no_upload_and_alone_no_sample(kits):
    pieces = {}

    class Curious(Federation):
        def send_up(self, name, message):
            pieces[name, message.piece.vector] = message.piece.data
            super().send_up(name, message)

    made = kits(run={"rounds": 1}, screening={"rule": "custom", "budget": 0.5})
    federation = federate(made, KEEP_ALL, kind=Curious)
    federation.run()
    update, (secret,) = (
        federation.learners["a"].update(1),
        [blob for name, blob in federation.stores["b"].blobs.items() if name.startswith("secret")],
    )
    opened = group_cipher(secret).decrypt(add_all([split(pieces["a", wire.UPDATE])]))
    assert abs(np.corrcoef(chunks.unpack(opened[: chunks.SLOTS])[:6000], update)[0, 1]) < 0.05
    at = samples.coordinates(6000, 1500, federation.history.lineage.models[0].digest)
    assert len(pieces["a", wire.SAMPLE]) > 4 * len(at)
    assert update[at[:2]].tobytes() not in pieces["a", wire.SAMPLE]


class Hiding(Scripted):
    """Attackers who put one payload everywhere but in the first sample."""

    payload = 0.02

    def train(self, model, round_number, *rest):
        update = super().train(model, round_number, *rest)
        payload = np.random.default_rng(0).normal(0, self.payload, len(update))
        payload[samples.coordinates(len(update), 750, model.digest)] = 0
        return update + payload.astype(np.float32)


def test_members_who_hide_a_payload_from_the_first_sample_fail_the_second_and_sit_out(kits):
    made = kits("abcdefghij", screening=SCREENING)
    federation = Federation(
        made, learners(made, SIZE) | {name: Hiding(name, **SIZE) for name in "hij"}
    )
    federation.run()
    records, history = federation.coordinator.chain.records(), federation.history
    assert set() < {name for record in records for name in record.entry.void.flagged} <= set("hij")
    assert not set("hij") & {name for cohort in history.lineage.cohorts.values() for name in cohort}
    assert (history.model.round, history.members.convicted) == (3, [])


def test_a_payload_too_faint_for_the_guards_shows_against_the_first_sample(kits, monkeypatch):
    monkeypatch.setattr(Hiding, "payload", 0.012)
    made = kits("abcdefghij", run={"rounds": 6}, screening={**SCREENING, "guards": []})
    federation = Federation(
        made, learners(made, SIZE) | {name: Hiding(name, **SIZE) for name in "hij"}
    )
    federation.run()
    assert not set("hij") & set(federation.history.invited)
    assert federation.history.model.round == 6


def test_keeping_the_first_samples_from_one_member_does_not_take_away_its_flags(kits, monkeypatch):
    class Withholding(Federation):
        def send_down(self, name, message):
            if not (name == "a" and message.piece.vector == wire.SAMPLE):
                super().send_down(name, message)

    def flagged(inbox, *arguments, honest=second_look.flagged):
        names = yield from honest(inbox, *arguments)
        return [] if inbox.identity.name in "efg" else names

    monkeypatch.setattr(second_look, "flagged", flagged)
    made = kits("abcdefg", screening={"rule": "custom", "budget": 0.25, "guards": []})
    hiding = {name: Hiding(name, **KEEP_ALL) for name in "efg"}
    federation = Withholding(made, learners(made, KEEP_ALL) | hiding)
    federation.run(lambda: federation.history.round or federation.history.failures)
    assert [failure.members for failure in federation.history.failures] == [("a",)]


def test_a_member_whose_peaks_kept_standing_out_is_left_out_until_its_record_has_faded(kits):
    class Peaked(Scripted):
        def update(self, round_number):
            update = super().update(round_number)
            update[:-2:25] *= 10 if round_number <= 4 else 1
            return update

    made = kits("abcdefghij", run={"rounds": 8}, screening={**SCREENING, "guards": ["peaks"]})
    federation = Federation(made, learners(made, SIZE) | {"j": Peaked("j", **SIZE)})
    federation.run(lambda: federation.history.round == 4)
    federation.start("a")  # The record is the ledger's, so a restart changes no vote.
    federation.run()
    summed = ["j" in cohort for cohort in federation.history.lineage.cohorts.values()]
    assert (any(summed[:5]), any(summed)) == (False, True), summed


def test_a_member_that_opens_a_false_sample_is_convicted(kits, monkeypatch):
    def store(inbox, vector, sample, honest=screening._store):
        false = inbox.identity.name == "e" and vector == wire.OPENING
        return honest(inbox, vector, sample[::-1] if false else sample)

    monkeypatch.setattr(screening, "_store", store)
    federation = federate(kits(screening={"rule": "custom"}), KEEP_ALL)
    federation.run()
    state = summary.status(federation.history)
    assert state["convictions"] == [{"member": "e", "round": 1, "cause": "opened a false sample"}]
    assert (state["state"], state["model_round"]) == ("finished", 3)


def test_no_nonce_is_revealed_before_its_member_holds_the_sum(kits):
    class Withholding(Federation):
        revealed = frozenset()

        def send_down(self, name, message):
            if not (name == "a" and message.piece.vector == wire.UPDATE):
                super().send_down(name, message)

        def send_up(self, name, message):
            self.revealed |= {name} if said(message).HasField("reveal") else set()
            super().send_up(name, message)

    federation = federate(kits(screening={"rule": "custom"}), KEEP_ALL, kind=Withholding)
    with pytest.raises(UnreachableError, match=r"draw phase .* waiting for a\."):
        federation.run()
    assert federation.revealed == set("bcde")


@pytest.mark.parametrize("field", ["nonce", "sum"])
def test_a_member_that_changes_its_nonce_or_its_sum_gets_no_second_draw(kits, caplog, field):
    def change(federation, says):
        setattr(says.reveal, field, bytes(32))

    federation = federate(
        kits(screening={"rule": "custom"}), KEEP_ALL, kind=saying("e", "reveal", change)
    )
    with pytest.raises(UnreachableError, match=r"draw phase .* waiting for e\."):
        federation.run()
    # Nor does a client accept such a draw from a coordinator that helps.
    reveals = federation.coordinator._state.statements["reveal"].values()
    bundle = wire.Bundle(kind="reveal", statements=[reveal.signed for reveal in reveals])
    client = federation.clients["a"]
    federation.perform("a", client.receive(wire.Down(parent=client.history.head, bundle=bundle)))
    federation.perform("a", client.advance())
    assert {"nonce": "lacks the nonce that e committed to", "sum": "e holds another sum"}[
        field
    ] in caplog.text


def test_retries_from_one_model_show_no_more_than_the_budget(kits, monkeypatch):
    shown = set()

    def store(inbox, vector, sample, honest=screening._store):
        if inbox.identity.name == "a":
            shown.add((vector, len(sample), vector == wire.OPENING and inbox.history.height))
        return honest(inbox, vector, sample)

    monkeypatch.setattr(screening, "_store", store)
    made = kits(run={"absences": "skip", "min_cohort": 5}, screening={"rule": "custom"})
    federation = federate(made, KEEP_ALL, kind=saying("e", "committed", lambda *_: False))
    federation.run()
    assert (federation.history.step, len(shown)) == (Step.HALTED, 6)
    assert sum(count for _, count, _ in shown) <= 0.05 * 6000


def test_a_cheat_cannot_have_attempts_given_up_until_the_sample_shows_nothing(kits, monkeypatch):
    def declining(attempt, honest=Attempt.check_update):
        if attempt.name == "e" and attempt._inbox.history.charter.version == 1:
            del attempt._blobs[update_name(attempt.cohort.work)]
        return honest(attempt)

    monkeypatch.setattr(Attempt, "check_update", declining)
    made = kits(screening={"rule": "custom"})
    federation = federate(made, KEEP_ALL)
    federation.run(lambda: federation.history.ended)
    reason = wording.halt_reason(federation.history)
    assert "used up its screening budget (round 1 got no update from e)" in reason
    admin = Admin(made["a"].path.parent)
    admin.draft["screening"]["budget"] = 0.06
    admin.sign()
    federation.restart_coordinator()
    amended(federation, admin).run()
    assert federation.history.model.round == 3


@pytest.mark.parametrize("settings", [{}, {"rule": "scope", "when": "after_backdoor"}])
@pytest.mark.parametrize(
    ("step", "message"),
    [
        (Step.ROUND, {"bundle": {"kind": "declaration"}}),
        (Step.SUM, {"bundle": {"kind": "reveal"}}),
        (Step.SUM, {"piece": {"vector": wire.OPENING}}),
    ],
)
def test_screening_is_refused_while_the_charter_and_the_ledger_say_sealed(
    kits, settings, step, message
):
    client = at_step(federate(kits(screening=settings)), step, "a").clients["a"]
    (refusal,) = client.receive(wire.Down(parent=client.history.head, **message))
    assert "the charter and the ledger do not allow" in refusal.text


def test_screening_starts_once_an_audit_has_confirmed_a_backdoor(kits):
    made = kits("abcdefg", run={"rounds": 5}, screening={**SCREENING, "when": "after_backdoor"})
    federation = federate(made, SIZE, g={"attacks": {3}})
    federation.run_to_round(4)
    federation.learners["g"].boost = 20
    federation.run()
    summed = [r.entry.round for r in federation.coordinator.chain.records() if r.is_round]
    assert outcomes(federation.history) == [(3, (4,), "repaired")]
    assert ["g" in outcome.left_out for outcome in summed] == [False] * 3 + [True] * 2
