"""The coordinator's handlers for the phases of a round, sealed or screened."""

from collections.abc import Mapping

from fedwarden.common.ledger import statements
from fedwarden.common.ledger.cohort import Cohort
from fedwarden.common.ledger.statements import Verified
from fedwarden.common.protocol import phases
from fedwarden.common.protocol.effects import Write
from fedwarden.common.protocol.phases import Phase
from fedwarden.common.screening.strata import Strata
from fedwarden.common.secure_sum.adder import Adder, Intake, add_all, split
from fedwarden.common.secure_sum.chunks import PIECE_CHUNKS, piece_count
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.server.protocol.waiting import Handler, Script, VoidError, Waiter

# A member is a straggler at this many times its own longest training, and the others' time.
OWN_PACE, OTHERS_PACE = 5, 3


class Round:
    """One attempt at a round, or at unlearning.

    Args:
        blobs: What was written before a restart. Clients accept one cohort in a step, so the
            coordinator must come back with the same one.
    """

    _cohort: Cohort  # From the end of the train phase on.

    def __init__(self, waiter: Waiter, blobs: Mapping[str, bytes]) -> None:
        self._waiter, self._state, self._blobs = waiter, waiter.state, blobs
        self._history = waiter.state.history
        self._charter = self._history.charter

    @property
    def handlers(self) -> dict[Phase, Handler]:
        return {
            phases.TRAIN: self._train,
            phases.SCALE: lambda phase: self._masked_sum(phase, wire.SCALE),
            phases.MASKED_UPLOAD: lambda phase: self._masked_sum(phase, wire.UPDATE),
            phases.STORED_UPLOAD: self._store_uploads,
            phases.DRAW: self._draw,
            phases.SCREEN: self._screen,
        }

    def _train(self, phase: Phase) -> Script[None]:
        history, stored = self._history, self._state.step_item("cohort")
        if stored not in self._blobs:
            ready = yield from self._await_ready(phase)
            if len(ready) < self._charter.run.min_cohort:
                raise VoidError(set(history.invited) - ready.keys())
            chosen = wire.Cohort(ready=[ready[name].signed for name in sorted(ready)])
            yield Write(stored, chosen.SerializeToString())
        published = wire.Cohort.FromString(self._blobs[stored])
        self._cohort = Cohort(statements.verify_all(published.ready, history), history)
        self._state.evidence += self._cohort.ready
        yield from self._state.publish(wire.Down(cohort=published))

    def _await_ready(self, phase: Phase) -> Script[dict[str, Verified]]:
        state, presence, now = self._state, self._waiter.presence, self._waiter.now
        invited, deadlines, since = set(self._history.invited), self._charter.deadlines, now()
        ready, minimum = state.statements["ready"], self._charter.run.min_cohort
        pace, timed = presence.pace[self._history.step], set[str]()

        def missing() -> set[str]:
            for name in ready.keys() - timed:
                timed.add(name)
                pace[name] = max(pace.get(name, 0), now() - since)
            return invited - ready.keys() - state.refused

        def present() -> dict[str, Verified]:
            return {name: ready[name] for name in presence.expected(ready, now())}

        def enough() -> bool:
            # A cohort that is too small can be given up only if another attempt would differ.
            hopeless = len(invited - state.refused) < minimum
            return hopeless or len(present()) + len(presence.connected - invited) >= minimum

        def patience(name: str, taken: float) -> float:
            if name in presence.lapsed:
                return 0
            usual = pace.get(name, deadlines.train)
            return max(deadlines.straggler, OWN_PACE * usual, OTHERS_PACE * taken)

        yield from self._waiter.wait(
            phase, missing, enough, lambda: len(present()) >= minimum, patience
        )
        for name in missing() & presence.connected - presence.lapsed:
            presence.lapsed.add(name)
            pace[name] = max(pace.get(name, 0), now() - since)
        return present()

    def _masked_sum(self, phase: Phase, vector: "wire.Sum.ValueType") -> Script[None]:
        length = phases.length(self._history, vector)
        yield from self._await_uploads(phase, vector, Adder(self._cohort.members, length))
        # No piece leaves before all are in: part of a void attempt's sum, set against the next
        # attempt's, would show the update of the member who vanished.
        yield from self._state.publish_pieces(vector, piece_count(length))

    def _await_uploads(self, phase: Phase, vector: int, intake: Intake) -> Script[None]:
        state = self._state
        state.intakes[vector] = intake
        # A member who has already reported could not read an earlier sum, and sends no more.
        yield from self._waiter.wait(
            phase, lambda: intake.missing - state.refused - state.reports.keys()
        )
        del state.intakes[vector]
        if intake.missing:
            raise VoidError(intake.missing)

    def _store_uploads(self, phase: Phase) -> Script[None]:
        fixed = self._state.step_item("fixed")
        if fixed not in self._blobs:
            intake = Intake(self._cohort.members, phases.length(self._history, wire.UPDATE))
            yield from self._await_uploads(phase, wire.UPDATE, intake)
            # Once a nonce is out, not even a restart may let anyone upload again.
            yield Write(fixed, b"")
        yield from self._state.publish(wire.Down(fixed=wire.Open()))

    def _draw(self, phase: Phase) -> Script[None]:
        state, cohort = self._state, self._cohort
        members, reveals = set(cohort.members), state.statements["reveal"]
        yield from self._waiter.wait(phase, lambda: members - reveals.keys() - state.reports.keys())
        if lacking := members - cohort.nonces(reveals.values()).keys():
            raise VoidError(lacking)
        bundle = wire.Bundle(statements=[reveals[name].signed for name in cohort.members])
        yield from state.publish(wire.Down(draw=bundle))
        drawn = cohort.draw(reveals.values(), Strata.of(self._history).chunks)
        piece, offset = divmod(drawn, PIECE_CHUNKS)
        for place, member in enumerate(cohort.members):
            chunk = self._stored(member, piece)[offset]
            yield from state.hold_piece(wire.SAMPLE, place, add_all([[chunk]]))
        yield from state.publish_pieces(wire.SAMPLE, len(cohort.members))

    def _screen(self, phase: Phase) -> Script[None]:
        state, charter, cohort = self._state, self._charter, self._cohort
        votes = state.statements["kept"]

        def answered() -> set[str]:
            return votes.keys() | state.reports.keys()

        yield from self._waiter.wait(
            phase,
            lambda: set() if cohort.kept(votes.values()) else charter.roster.keys() - answered(),
            lambda: len(answered()) >= charter.quorum,
        )
        if not (kept := cohort.kept(votes.values())):
            raise VoidError(())
        state.evidence += votes.values()
        bundle = wire.Bundle(statements=[votes[name].signed for name in sorted(votes)])
        yield from state.publish(wire.Down(kept=bundle))
        pieces = piece_count(phases.length(self._history, wire.UPDATE))
        for index in range(pieces):
            total = add_all(self._stored(member, index) for member in kept)
            yield from state.hold_piece(wire.UPDATE, index, total)
        yield from state.publish_pieces(wire.UPDATE, pieces)

    def _stored(self, member: str, index: int) -> list[memoryview]:
        return split(self._blobs[self._state.upload_name(member, index)])
