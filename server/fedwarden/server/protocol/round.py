"""The coordinator's part in one attempt at a round, sealed or screened."""

from collections.abc import Collection, Mapping

from fedwarden.common.ledger import decisions, statements
from fedwarden.common.ledger.cohort import Cohort
from fedwarden.common.ledger.statements import Verified
from fedwarden.common.protocol.effects import Write
from fedwarden.common.screening.strata import Strata
from fedwarden.common.secure_sum.adder import Adder, Intake, add_all, split
from fedwarden.common.secure_sum.chunks import BINS, PIECE_CHUNKS, piece_count
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from fedwarden.server.protocol.waiting import Script, Waiter

# A member is a straggler at this many times its own longest training, and the others' time.
OWN_PACE, OTHERS_PACE = 5, 3


class _VoidError(Exception):
    """The attempt cannot be completed."""

    def __init__(self, absent: Collection[str]) -> None:
        self.absent = absent


class Round:
    """One attempt at a round, or at unlearning.

    Args:
        blobs: What was kept before a restart. Clients accept one cohort in a step, so the
            coordinator must come back with the same one.
    """

    def __init__(self, waiter: Waiter, blobs: Mapping[str, bytes]) -> None:
        self._waiter, self._state, self._blobs = waiter, waiter.state, blobs
        self._history = waiter.state.history
        self._charter = self._history.charter
        self._exchange = self._charter.deadlines.exchange
        self._evidence: list[Verified] = []

    def run(self) -> Script[pb.Entry]:
        start = self._history.start
        assert start
        try:
            cohort = yield from self._cohort()
            yield from self._sum(cohort, wire.SCALE, start.tensors * BINS)
            if self._history.screened:
                yield from self._screened_sum(cohort)
            else:
                yield from self._sum(cohort, wire.UPDATE, start.values)
        except _VoidError as void:
            evidence = [*self._evidence, *self._state.statements["scan"].values()]
            return decisions.void(self._history, evidence, void.absent)
        return (yield from self._waiter.poll("scan", self._exchange, self._evidence))

    def _cohort(self) -> Script[Cohort]:
        history, kept = self._history, self._state.step_item("cohort")
        if kept not in self._blobs:
            ready = yield from self._train()
            if len(ready) < self._charter.run.min_cohort:
                raise _VoidError(set(history.invited) - ready.keys())
            chosen = wire.Cohort(ready=[ready[name].signed for name in sorted(ready)])
            yield Write(kept, chosen.SerializeToString())
        published = wire.Cohort.FromString(self._blobs[kept])
        cohort = Cohort(statements.verify_all(published.ready, history), history)
        self._evidence += cohort.ready
        yield from self._state.publish(wire.Down(cohort=published))
        return cohort

    def _train(self) -> Script[dict[str, Verified]]:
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
            "train", deadlines.train, missing, enough, lambda: len(present()) >= minimum, patience
        )
        for name in missing() & presence.connected - presence.lapsed:
            presence.lapsed.add(name)
            pace[name] = max(pace.get(name, 0), now() - since)
        return present()

    def _upload(self, kind: int, intake: Intake) -> Script[None]:
        state = self._state
        state.intakes[kind] = intake
        yield from self._waiter.wait(
            "upload",
            self._exchange,
            lambda: intake.missing - state.refused - state.statements["scan"].keys(),
        )
        del state.intakes[kind]
        if intake.missing:
            raise _VoidError(intake.missing)

    def _sum(self, cohort: Cohort, kind: "wire.Sum.ValueType", values: int) -> Script[None]:
        yield from self._upload(kind, Adder(cohort.members, values))
        # No piece leaves before all are in: part of a void attempt's sum, set against the next
        # attempt's, would show the update of the member who vanished.
        yield from self._state.publish_pieces(kind, piece_count(values))

    def _screened_sum(self, cohort: Cohort) -> Script[None]:
        state, strata = self._state, Strata.of(self._history)
        if state.step_item("fixed") not in self._blobs:
            yield from self._upload(wire.UPDATE, Intake(cohort.members, strata.length))
            # Once a nonce is out, not even a restart may let anyone upload again.
            yield Write(state.step_item("fixed"), b"")
        yield from state.publish(wire.Down(fixed=wire.Open()))
        piece, offset = divmod((yield from self._draw(cohort, strata)), PIECE_CHUNKS)
        for place, member in enumerate(cohort.members):
            chunk = self._stored(member, piece)[offset]
            yield from state.hold_piece(wire.SAMPLE, place, add_all([[chunk]]))
        yield from state.publish_pieces(wire.SAMPLE, len(cohort.members))
        kept = yield from self._kept(cohort)
        for index in range(piece_count(strata.length)):
            total = add_all(self._stored(member, index) for member in kept)
            yield from state.hold_piece(wire.UPDATE, index, total)
        yield from state.publish_pieces(wire.UPDATE, piece_count(strata.length))

    def _stored(self, member: str, index: int) -> list[memoryview]:
        return split(self._blobs[self._state.upload_name(member, index)])

    def _draw(self, cohort: Cohort, strata: Strata) -> Script[int]:
        state, members = self._state, set(cohort.members)
        reveals = state.statements["reveal"]
        yield from self._waiter.wait(
            "draw",
            self._exchange,
            lambda: members - reveals.keys() - state.statements["scan"].keys(),
        )
        if lacking := members - cohort.nonces(reveals.values()).keys():
            raise _VoidError(lacking)
        bundle = wire.Bundle(statements=[reveals[name].signed for name in cohort.members])
        yield from state.publish(wire.Down(draw=bundle))
        return cohort.draw(reveals.values(), strata.chunks)

    def _kept(self, cohort: Cohort) -> Script[tuple[str, ...]]:
        state, charter = self._state, self._charter
        votes = state.statements["kept"]

        def answered() -> set[str]:
            return votes.keys() | state.statements["scan"].keys()

        yield from self._waiter.wait(
            "screen",
            self._exchange,
            lambda: set() if cohort.kept(votes.values()) else charter.roster.keys() - answered(),
            lambda: len(answered()) >= charter.quorum,
        )
        if not (kept := cohort.kept(votes.values())):
            raise _VoidError(())
        self._evidence += votes.values()
        bundle = wire.Bundle(statements=[votes[name].signed for name in sorted(votes)])
        yield from state.publish(wire.Down(kept=bundle))
        return kept
