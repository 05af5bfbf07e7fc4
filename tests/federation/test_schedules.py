"""The fault simulation and the fuzzer in brief, and proof that the simulation can fail."""

import subprocess
import sys

import pytest

from fedwarden.client.protocol.inbox import StepInbox
from fedwarden.common.config.charter import Charter
from fedwarden.common.ledger import decisions
from fedwarden.common.protocol.effects import SendDown, Write
from fedwarden.server.protocol import steps
from fedwarden.server.protocol.machine import Coordinator
from stress import schedules
from support.commands import ROOT


@pytest.mark.parametrize("first", [0, 150])
def test_schedules_keep_every_promise(tmp_path, first):
    totals = schedules.run(range(first, first + 150), tmp_path)
    assert totals["finished"] > 120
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
    "a minority is a quorum": (Charter, "quorum", property(lambda c: len(c.members) // 2)),
    "a client forgets what it signed": (StepInbox, "has_signed", lambda *_: False),
    "one vote decides": (decisions, "_majority", lambda _, votes: next(iter(votes), None)),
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


def test_fuzzed_inputs_crash_nothing():
    command = [sys.executable, "-m", "stress.fuzz", "3000"]
    output = subprocess.check_output(command, cwd=ROOT / "tests", text=True)
    assert all(
        f"{kind}: " in output for kind in ("chunk", "report", "ledger", "charter", "message")
    )
    assert "no crash" in output
