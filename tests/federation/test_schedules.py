"""The fault simulation and the fuzzer in brief, and proof that the simulation can fail."""

import subprocess
import sys

import pytest

from fedwarden.client.model.fixed_point import FixedPoint
from fedwarden.client.protocol.inbox import StepInbox
from fedwarden.common.ledger import declarations
from fedwarden.common.ledger.history import History
from fedwarden.common.ledger.members import Members
from fedwarden.common.ledger.sums import Sums
from fedwarden.common.ledger.votes import Count
from fedwarden.common.protocol.effects import SendDown, Write
from fedwarden.common.secure_sum import masks, quantisation
from fedwarden.server.protocol import steps
from fedwarden.server.protocol.machine import Coordinator
from stress import adversary, schedules
from support.commands import ROOT


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(60, 300, 60))]
)
def test_schedules_keep_every_promise(tmp_path, first):
    totals = schedules.run(range(first, first + 60), tmp_path)
    assert totals["finished"] > 48
    assert all(totals[fault] for fault in ("crash", "drop", "repeat", "reorder", "lie", "incident"))


def without(function, unwanted):
    """`function`, less the effects that are `unwanted`."""

    def planted(*arguments):
        effects = function(*arguments)
        while True:
            try:
                effect = next(effects)
            except StopIteration as stop:
                return stop.value
            if not unwanted(effect):
                yield effect

    return planted


BUGS = {
    "a minority is a majority": (Members, "majority", property(lambda m: len(m.active) // 2 - 1)),
    "a client forgets what it signed": (StepInbox, "has_signed", lambda *_: False),
    "one vote decides": (Count, "majority", lambda _, votes: next(iter(votes), None)),
    "the proposal is not stored": (
        steps,
        "certify",
        without(steps.certify, lambda effect: isinstance(effect, Write)),
    ),
    "the open step is not replayed": (
        Coordinator,
        "_greet",
        without(
            Coordinator._greet,
            lambda e: isinstance(e, SendDown) and isinstance(e.message, str),
        ),
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(tmp_path, monkeypatch, bug):
    monkeypatch.setattr(*BUGS[bug])
    with pytest.raises(schedules.ViolationError):
        schedules.run(range(300), tmp_path)


def test_the_adversary_breaks_no_promise(tmp_path):
    totals = adversary.run(range(200), tmp_path)
    assert all(totals[move] for move in (*adversary.ALLY_LIES, *adversary.COORDINATOR_LIES))
    assert all(totals[ending] > 10 for ending in ("finished", "stalled", "usurped", "convicted"))


def shared_secret_alone(member, key, peer, peer_key):
    return masks.Pair(masks.sign(member, peer), masks.agree(key, peer_key))


def units_from_the_smallest_peak(self, cohort, layout, honest=FixedPoint.__init__):
    honest(self, cohort, layout)
    if not cohort.signed and min(min(d.peaks) for d in cohort.declarations.values()) < 2:
        self.units = self.units * 2.0**-20


def saturating(*arguments, honest=quantisation.quantise):
    return honest(*arguments).clip(-(2**19), 2**19)


def believing(self, claims):
    self._claims = dict(claims) | self._claims


def benching(self, void, purpose, honest=History._void):
    honest(self, void, purpose)
    self._invitations.sit_out(void.absent, self.round)


# The faults of release 0.2.0, and the promise that catches each.
FAULTS = {
    "mask keys come from the shared secret alone": (
        "determines",
        [(masks.Pair, "of", shared_secret_alone)],
    ),
    "any three members are a cohort": (
        "determines",
        [(declarations, "complete", lambda names, _: len(set(names)) > 2)],
    ),
    "a liar can shrink the range": (
        "the sum is right|determines",
        [
            (FixedPoint, "__init__", units_from_the_smallest_peak),
            (quantisation, "quantise", saturating),
        ],
    ),
    "every claim is believed": ("takes the average", [(Members, "claim", believing)]),
    "a member who is said to be absent sits out": ("determines", [(History, "_void", benching)]),
    "any majority of the reports is evidence": (
        "choice of evidence",
        [(Count, "await_if_close", lambda *_: None)],
    ),
    "a majority certifies": (
        "one history",
        [(Members, "quorum", lambda self, _=(): self.majority)],
    ),
    "a spoiled sum is only tried again": ("spoils a sum", [(Sums, "spoiled", lambda *_: None)]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_adversary_finds_a_planted_fault(tmp_path, monkeypatch, fault):
    promise, changes = FAULTS[fault]
    for change in changes:
        monkeypatch.setattr(*change)
    with pytest.raises(schedules.ViolationError, match=promise):
        adversary.run(range(1500), tmp_path)


def test_fuzzed_inputs_crash_nothing():
    command = [sys.executable, "-m", "stress.fuzz", "3000"]
    output = subprocess.check_output(command, cwd=ROOT / "tests", text=True)
    assert all(
        f"{kind}: " in output for kind in ("chunk", "report", "ledger", "charter", "message")
    )
    assert "no crash" in output
