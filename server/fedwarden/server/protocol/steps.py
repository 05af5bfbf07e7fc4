"""The coordinator's part in one step, up to its certificate. Nothing here does I/O."""

import hashlib
from collections.abc import Mapping

from fedwarden.common.ledger import decisions
from fedwarden.common.ledger.history import Step
from fedwarden.common.protocol.effects import Write
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from fedwarden.server.protocol.round import Round
from fedwarden.server.protocol.waiting import Script, Waiter


def gather(waiter: Waiter, blobs: Mapping[str, bytes]) -> Script[pb.Entry]:
    """Open the step that the history is at, and return the entry that its reports justify."""
    history = waiter.state.history
    yield from waiter.state.publish(wire.Down(open=wire.Open()))
    if history.step is Step.KEY:
        return (yield from _deal(waiter))
    if history.step in (Step.ROUND, Step.UNLEARN):
        return (yield from Round(waiter, blobs).run())
    return (yield from waiter.poll(history.step.value, history.charter.deadlines.audit))


def _deal(waiter: Waiter) -> Script[pb.Entry]:
    state, history = waiter.state, waiter.state.history
    charter, dealer, deals = history.charter, history.dealer, state.statements["deal"]
    yield from waiter.wait(
        "deal",
        charter.deadlines.exchange,
        lambda: {dealer} - deals.keys(),
        lambda: dealer in deals or len(waiter.presence.connected) >= charter.quorum,
    )
    if dealer not in deals:
        return decisions.void(history, [], [dealer])
    yield from state.publish(wire.Down(deal=deals[dealer].signed))
    return (yield from waiter.poll("key", charter.deadlines.exchange))


def certify(waiter: Waiter, proposal: bytes) -> Script[pb.Certificate]:
    """Propose an entry, and collect a majority's endorsements."""
    state, charter = waiter.state, waiter.state.history.charter
    digest, said = hashlib.sha256(proposal).digest(), state.statements["endorsement"]

    def endorsements() -> list[pb.Signed]:
        return [said[n].signed for n in sorted(said) if said[n].says.endorsement.entry == digest]

    def enough() -> bool:
        return len(endorsements()) >= charter.quorum

    # Clients endorse one proposal in a step, so a restart must come back with this one.
    yield Write(state.step_item("proposal"), proposal)
    yield from state.publish(wire.Down(proposal=proposal))
    yield from waiter.wait(
        "certify",
        charter.deadlines.exchange,
        lambda: set() if enough() else charter.roster.keys() - said.keys(),
        enough,
    )
    return pb.Certificate(entry=proposal, endorsements=endorsements())
