"""The coordinator's part in one step, up to its certificate."""

import hashlib
from collections.abc import Callable, Sequence

from fedwarden.common.ledger import decisions
from fedwarden.common.ledger.chain import shortfall
from fedwarden.common.ledger.steps import Step
from fedwarden.common.protocol import phases
from fedwarden.common.protocol.effects import Write
from fedwarden.common.protocol.phases import Phase
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from fedwarden.server.protocol import declaring, inspecting, summing
from fedwarden.server.protocol.waiting import Handler, Script, VoidError, Wait, Waiter


def gather(waiter: Waiter) -> Script[pb.Entry]:
    """Run the phases of the next step, and return the entry that its reports justify."""
    state, history = waiter.state, waiter.state.history
    yield from state.publish(wire.Down(open=wire.Open()))
    if history.step is Step.VOUCH:
        yield from _await_the_admin(waiter)
    try:
        for phase in phases.plan(history):
            yield from HANDLERS.get(phase, Waiter.poll)(waiter, phase)
    except VoidError as void:
        return decisions.void(history, list(state.statements["scan"].values()), void.absent)
    decision = decisions.justify(history, state.evidence)
    assert decision
    return decision.entry


def _await_the_admin(waiter: Waiter) -> Script[None]:
    """It never ends. The machine puts the next charter in its place."""
    since = waiter.now()
    while True:
        yield Wait("vouch", frozenset(["admin"]), since, since, paused=True)


def _deal(waiter: Waiter, phase: Phase) -> Script[None]:
    state, history = waiter.state, waiter.state.history
    dealer, deals = history.dealer, state.statements["deal"]
    yield from waiter.wait(
        phase,
        lambda: {dealer} - deals.keys(),
        lambda: dealer in deals or len(waiter.presence.connected) >= history.members.majority,
    )
    if dealer not in deals:
        raise VoidError([dealer])
    yield from state.bundle("deal", [deals[dealer]])
    yield from state.publish_bundle("deal")


# A phase with no handler here collects the reports that decide its step.
HANDLERS: dict[Phase, Handler] = {
    phases.DEAL: _deal,
    **declaring.HANDLERS,
    **summing.HANDLERS,
    **inspecting.HANDLERS,
}


def certify(
    waiter: Waiter, proposal: bytes, pending: Callable[[], Sequence[pb.SignedCharter]]
) -> Script[pb.Certificate]:
    """Propose an entry, and collect a quorum's endorsements.

    Args:
        pending: Gives the admin's charters that the ledger still lacks.
    """
    state, history, entry = waiter.state, waiter.state.history, pb.Entry.FromString(proposal)
    digest, answers = hashlib.sha256(proposal).digest(), state.statements["endorsement"]
    awaited = set(history.members.active) - set(entry.findings.convicted)

    def endorsers() -> set[str]:
        return {name for name, answer in answers.items() if answer.says.endorsement.entry == digest}

    def enough() -> bool:
        return not shortfall(history, entry, endorsers(), pending())

    # Clients endorse one proposal in a step, so a restart must come back with this one.
    yield Write(state.step_item("proposal"), proposal)
    yield from state.publish(wire.Down(proposal=proposal))
    yield from waiter.wait(
        phases.CERTIFY, lambda: set() if enough() else awaited - endorsers(), enough
    )
    return pb.Certificate(
        entry=proposal,
        endorsements=[answers[name].signed for name in sorted(endorsers())],
        charters=pending() if shortfall(history, entry, endorsers()) else (),
    )
