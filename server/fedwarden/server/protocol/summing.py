"""The coordinator's handlers for the step in which a cohort's updates are summed."""

from collections import Counter

from fedwarden.common.ledger.cohort import nonce_hash
from fedwarden.common.protocol import phases
from fedwarden.common.protocol.phases import Phase
from fedwarden.common.secure_sum.adder import Adder
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from fedwarden.server.protocol.waiting import Handler, Script, Waiter


def _packed_upload(waiter: Waiter, phase: Phase) -> Script[None]:
    state, history = waiter.state, waiter.state.history
    members = history.sums.open.members
    state.intakes[wire.UPDATE] = adder = Adder(members, history.started.values)
    yield from waiter.await_all(
        phase, members, lambda: set(members) - adder.missing, lambda: state.declined
    )
    del state.intakes[wire.UPDATE]
    for index in range(adder.pieces):
        yield from state.publish(state.step_item("sum", index))


def _signed_upload(waiter: Waiter, phase: Phase) -> Script[None]:
    state, history = waiter.state, waiter.state.history
    members, said = history.sums.open.members, state.statements["uploaded"]

    def delivered() -> set[str]:
        return {n for n, s in said.items() if state.delivered(wire.SIGNED, n, s.says.uploaded)}

    if not state.has_bundled("uploaded"):
        state.open_intake(wire.SIGNED, members)
        yield from waiter.await_all(phase, members, delivered, lambda: state.declined)
        del state.intakes[wire.SIGNED]
        yield from state.bundle("uploaded", said.values())
    yield from state.publish_bundle("uploaded")
    yield from state.publish_uploads(wire.SIGNED, members, history.head)


def _draw(waiter: Waiter, phase: Phase) -> Script[None]:
    state, cohort = waiter.state, waiter.state.history.sums.open

    def revealed() -> set[str]:
        reveals = {name: s.says.reveal for name, s in state.statements["reveal"].items()}
        held = Counter(reveal.sum for reveal in reveals.values()).most_common(1)
        return {
            name
            for name, reveal in reveals.items()
            if nonce_hash(reveal.nonce) == cohort.declarations[name].nonce_hash
            if reveal.sum == held[0][0]
        }

    def without_the_sum() -> set[str]:
        unread = (n for n, s in state.reports.items() if s.says.scan.verdict == pb.UNREADABLE)
        return set() if cohort.signed else set(unread)

    yield from waiter.bundle_all(phase, cohort.members, revealed, without_the_sum)


def _commit(waiter: Waiter, phase: Phase) -> Script[None]:
    state, members = waiter.state, waiter.state.history.sums.open.members
    state.open_intake(wire.OPENING, members)
    yield from waiter.bundle_all(phase, members, lambda: set(state.statements["committed"]))


def _open(waiter: Waiter, phase: Phase) -> Script[None]:
    state, history = waiter.state, waiter.state.history
    members = history.sums.open.members
    digests = {s.signer: s.says.committed for s in state.bundled("committed")}
    yield from waiter.await_all(
        phase, members, lambda: {n for n in members if state.delivered(wire.OPENING, n, digests[n])}
    )
    yield from state.publish_uploads(wire.OPENING, members, history.head)


HANDLERS: dict[Phase, Handler] = {
    phases.PACKED_UPLOAD: _packed_upload,
    phases.SIGNED_UPLOAD: _signed_upload,
    phases.DRAW: _draw,
    phases.COMMIT: _commit,
    phases.OPEN: _open,
}
