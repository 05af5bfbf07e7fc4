"""The coordinator's handlers for the step in which members train and declare their updates."""

from fedwarden.common.ledger import declarations
from fedwarden.common.ledger.statements import Verified
from fedwarden.common.protocol import phases
from fedwarden.common.protocol.phases import Phase
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.server.protocol.waiting import Handler, Names, Script, VoidError, Waiter

# Where absences are skipped, a member is a straggler at this many times its own longest training,
# and the others' time.
OWN_PACE, OTHERS_PACE = 5, 3


def _train(waiter: Waiter, phase: Phase) -> Script[None]:
    waiter.state.evidence += yield from _await_declarations(waiter, phase)


def _train_and_show(waiter: Waiter, phase: Phase) -> Script[None]:
    state = waiter.state
    if not state.has_bundled("declaration"):
        state.open_intake(wire.SAMPLE, state.history.invited)
        yield from state.bundle("declaration", (yield from _await_declarations(waiter, phase)))
        del state.intakes[wire.SAMPLE]
    state.evidence += (declared := state.bundled("declaration"))
    yield from state.publish_bundle("declaration")
    yield from state.publish_uploads(wire.SAMPLE, (s.signer for s in declared), state.history.head)


def _await_declarations(waiter: Waiter, phase: Phase) -> Script[list[Verified]]:
    state, history = waiter.state, waiter.state.history
    invited, said = history.invited, state.statements["declaration"]

    def ready() -> set[str]:
        if wire.SAMPLE not in state.intakes:
            return set(said)
        return {
            n for n, s in said.items() if state.delivered(wire.SAMPLE, n, s.says.declaration.sample)
        }

    if history.repeated:  # A member who has lost its update cannot make it again.
        yield from waiter.await_all(phase, invited, ready, lambda: state.declined)
    elif history.charter.run.waits:
        yield from waiter.await_all(phase, invited, ready)
    else:
        invited = yield from _await_enough(waiter, phase, ready)
    return [said[name] for name in invited]


def _await_enough(waiter: Waiter, phase: Phase, ready: Names) -> Script[tuple[str, ...]]:
    """Give absent and slow members their time, and then go on with those who are there."""
    state, presence, now, history = waiter.state, waiter.presence, waiter.now, waiter.state.history
    invited, deadlines, since = set(history.invited), history.charter.deadlines, now()
    pace, timed, minimum = presence.pace[history.step], set[str](), history.members.smallest_cohort

    def missing() -> set[str]:
        for name in ready() - timed:
            timed.add(name)
            pace[name] = max(pace.get(name, 0), now() - since)
        return invited - ready()

    def present() -> set[str]:
        return presence.expected(ready(), now())

    def enough() -> bool:
        # A cohort that is too small can be given up only if another attempt would differ.
        others = presence.connected.intersection(history.members.active) - invited
        return len(present()) + len(others) >= minimum

    def patience(name: str, taken: float) -> float:
        if name in presence.lapsed:
            return 0
        usual = pace.get(name, deadlines.train)
        return max(deadlines.straggler, OWN_PACE * usual, OTHERS_PACE * taken)

    yield from waiter.wait(phase, missing, enough, lambda: len(present()) >= minimum, patience)
    for name in (missing() - state.declined) & presence.connected - presence.lapsed:
        presence.lapsed.add(name)
        pace[name] = max(pace.get(name, 0), now() - since)
    if not declarations.complete(present(), history):
        raise VoidError(invited - present())
    return tuple(sorted(present()))


HANDLERS: dict[Phase, Handler] = {phases.TRAIN: _train, phases.TRAIN_AND_SHOW: _train_and_show}
