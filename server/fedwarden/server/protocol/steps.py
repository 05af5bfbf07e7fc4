"""The coordinator's part in one step, up to its certificate."""

import hashlib
from collections.abc import Mapping
from functools import partial

from fedwarden.common.ledger import decisions
from fedwarden.common.protocol import phases
from fedwarden.common.protocol.effects import Write
from fedwarden.common.protocol.phases import Phase
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from fedwarden.server.protocol.round import Round
from fedwarden.server.protocol.waiting import Handler, Script, VoidError, Waiter


def gather(waiter: Waiter, blobs: Mapping[str, bytes]) -> Script[pb.Entry]:
    """Run the phases of the next step, and return the entry that its reports justify."""
    state = waiter.state
    handlers: dict[Phase, Handler] = {phases.DEAL: partial(_deal, waiter)}
    handlers |= Round(waiter, blobs).handlers
    *earlier, last = phases.plan(state.history)
    yield from state.publish(wire.Down(open=wire.Open()))
    try:
        for phase in earlier:
            yield from handlers[phase](phase)
    except VoidError as void:
        evidence = [*state.evidence, *state.reports.values()]
        return decisions.void(state.history, evidence, void.absent)
    return (yield from waiter.poll(last))


def _deal(waiter: Waiter, phase: Phase) -> Script[None]:
    state, history = waiter.state, waiter.state.history
    dealer, deals = history.dealer, state.statements["deal"]
    yield from waiter.wait(
        phase,
        lambda: {dealer} - deals.keys(),
        lambda: dealer in deals or len(waiter.presence.connected) >= history.charter.quorum,
    )
    if dealer not in deals:
        raise VoidError([dealer])
    yield from state.publish(wire.Down(deal=deals[dealer].signed))


def certify(waiter: Waiter, proposal: bytes) -> Script[pb.Certificate]:
    """Propose an entry, and collect a majority's endorsements."""
    state, charter = waiter.state, waiter.state.history.charter
    digest, answers = hashlib.sha256(proposal).digest(), state.statements["endorsement"]

    def endorsements() -> list[pb.Signed]:
        ordered = (answers[name] for name in sorted(answers))
        return [answer.signed for answer in ordered if answer.says.endorsement.entry == digest]

    def enough() -> bool:
        return len(endorsements()) >= charter.quorum

    # Clients endorse one proposal in a step, so a restart must come back with this one.
    yield Write(state.step_item("proposal"), proposal)
    yield from state.publish(wire.Down(proposal=proposal))
    yield from waiter.wait(
        phases.CERTIFY,
        lambda: set() if enough() else charter.roster.keys() - answers.keys(),
        enough,
    )
    return pb.Certificate(entry=proposal, endorsements=endorsements())
