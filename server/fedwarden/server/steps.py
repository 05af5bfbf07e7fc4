"""The coordinator's part in one step, written as a script.

A script yields effects, and yields a `Wait` whenever it needs more from the clients. The machine
resumes it after every event. Nothing here does I/O or reads a clock.
"""

import hashlib
import logging
from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import dataclass

from fedwarden.common.effects import Effect, Keep, Log
from fedwarden.common.ledger import decisions, statements
from fedwarden.common.ledger.cohort import Cohort
from fedwarden.common.ledger.history import Step
from fedwarden.common.ledger.statements import Verified
from fedwarden.common.secure_sum.adder import Adder
from fedwarden.common.secure_sum.chunks import BINS, piece_count
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from fedwarden.server.board import Board
from fedwarden.server.presence import Presence
from fedwarden.server.relay import Relay


@dataclass(frozen=True)
class Wait:
    """Whom a phase lacks, since when, and when it will move on without them.

    A wait that is `paused` is past its deadline and cannot move on.
    """

    phase: str
    members: frozenset[str]
    since: float
    until: float
    paused: bool = False


Script = Generator[Effect | Wait, None, None]


class Conductor:
    """Runs the step that the board's history is at, up to its certificate.

    Args:
        vault: What was kept before a restart. Clients accept one cohort and one proposal in a
            step, so the coordinator must come back with the same ones.
        now: The time of the event being handled.
    """

    def __init__(
        self,
        board: Board,
        presence: Presence,
        relay: Relay,
        vault: Mapping[str, bytes],
        now: Callable[[], float],
    ) -> None:
        self._board, self._presence, self._relay = board, presence, relay
        self._vault, self._now = vault, now
        self._history = board.history
        self._charter = board.history.charter
        self._deadlines = self._charter.deadlines

    def run(self) -> Generator[Effect | Wait, None, pb.Certificate]:
        kept = f"step-{self._history.height}-proposal"
        if kept not in self._vault:
            yield from self._board.publish(wire.Down(open=wire.Open()))
            entry = yield from self._gather()
            yield Keep(kept, entry.SerializeToString())
        return (yield from self._certify(self._vault[kept]))

    def _gather(self) -> Generator[Effect | Wait, None, pb.Entry]:
        step, deadlines = self._history.step, self._deadlines
        if step is Step.KEY:
            return (yield from self._deal())
        if step in (Step.ROUND, Step.UNLEARN):
            return (yield from self._round())
        return (yield from self._poll(step.value, deadlines.audit))

    def _deal(self) -> Generator[Effect | Wait, None, pb.Entry]:
        dealer, deals = self._history.dealer, self._board.said["deal"]
        yield from self._wait(
            "deal",
            self._deadlines.exchange,
            lambda: {dealer} - deals.keys(),
            lambda: dealer in deals or len(self._presence.connected) >= self._charter.quorum,
        )
        if dealer not in deals:
            return decisions.void(self._history, [], [dealer])
        yield from self._board.publish(wire.Down(deal=deals[dealer].signed))
        return (yield from self._poll("key", self._deadlines.exchange))

    def _round(self) -> Generator[Effect | Wait, None, pb.Entry]:
        history, kept = self._history, f"step-{self._history.height}-cohort"
        if kept not in self._vault:
            ready = yield from self._train()
            if len(ready) < self._charter.run.min_cohort:
                return decisions.void(history, self._reports(), set(history.invited) - ready.keys())
            chosen = wire.Cohort(ready=[ready[name].signed for name in sorted(ready)])
            yield Keep(kept, chosen.SerializeToString())
        published = wire.Cohort.FromString(self._vault[kept])
        cohort = Cohort(statements.verify_all(published.ready, history), history)
        assert history.start
        for kind, values, announcement in (
            (wire.SCALE, history.start.tensors * BINS, wire.Down(cohort=published)),
            (wire.UPDATE, history.start.values, None),
        ):
            adder = self._board.adders[kind] = Adder(cohort.members, values)
            if announcement:
                yield from self._board.publish(announcement)
            yield from self._upload(adder)
            if adder.missing:
                return decisions.void(history, cohort.ready + self._reports(), adder.missing)
            # No piece leaves before all are in: part of a void attempt's sum, set against the
            # next attempt's, would show the update of the member who vanished.
            del self._board.adders[kind]
            for index in range(piece_count(values)):
                piece = wire.Piece(sum=kind, index=index, data=adder.take(index))
                yield from self._board.publish(wire.Down(sum=piece))
        return (yield from self._poll("scan", self._deadlines.exchange, cohort.ready))

    def _train(self) -> Generator[Effect | Wait, None, dict[str, Verified]]:
        board, invited = self._board, set(self._history.invited)
        ready, minimum = board.said["ready"], self._charter.run.min_cohort

        def present() -> dict[str, Verified]:
            return {name: ready[name] for name in self._presence.expected(ready, self._now())}

        def enough() -> bool:
            # A cohort that is too small can be given up only if another attempt would differ.
            hopeless = len(invited - board.refused) < minimum
            others = self._presence.connected - invited
            return len(present()) >= minimum or hopeless or len(present()) + len(others) >= minimum

        yield from self._wait(
            "train", self._deadlines.train, lambda: invited - ready.keys() - board.refused, enough
        )
        return present()

    def _upload(self, adder: Adder) -> Script:
        board = self._board
        yield from self._wait(
            "upload",
            self._deadlines.exchange,
            lambda: adder.missing - board.refused - board.said["scan"].keys(),
        )

    def _reports(self) -> list[Verified]:
        return list(self._board.said[decisions.REPORTS[self._history.step]].values())

    def _poll(
        self, phase: str, seconds: float, ready: Collection[Verified] = ()
    ) -> Generator[Effect | Wait, None, pb.Entry]:
        """Collect reports until they justify an entry and the rest have had their time."""
        reports = self._board.said[decisions.REPORTS[self._history.step]]
        decided: dict[int, decisions.Decision | None] = {}

        def decision() -> decisions.Decision | None:
            if len(reports) not in decided:
                decided[len(reports)] = decisions.justify(
                    self._history, [*ready, *reports.values()]
                )
            return decided[len(reports)]

        yield from self._wait(
            phase,
            seconds,
            lambda: self._charter.roster.keys() - reports.keys(),
            lambda: decision() is not None,
            # A member that is catching up needs this step to stay open, or it falls behind again.
            settled=lambda: bool((d := decision()) and d.settled and not self._relay.wanting),
        )
        final = decision()
        assert final
        return final.entry

    def _certify(self, proposal: bytes) -> Generator[Effect | Wait, None, pb.Certificate]:
        digest, said = hashlib.sha256(proposal).digest(), self._board.said["endorsement"]

        def endorsements() -> list[pb.Signed]:
            return [
                said[n].signed for n in sorted(said) if said[n].says.endorsement.entry == digest
            ]

        def enough() -> bool:
            return len(endorsements()) >= self._charter.quorum

        yield from self._board.publish(wire.Down(proposal=proposal))
        yield from self._wait(
            "certify",
            self._deadlines.exchange,
            lambda: set() if enough() else self._charter.roster.keys() - said.keys(),
            enough,
        )
        return pb.Certificate(entry=proposal, endorsements=endorsements())

    def _wait(
        self,
        phase: str,
        seconds: float,
        missing: Callable[[], set[str]],
        enough: Callable[[], bool] = lambda: True,
        settled: Callable[[], bool] = lambda: False,
    ) -> Script:
        """Wait for the `missing` members until the deadline, and beyond it until there is `enough`.

        Once the outcome is `settled`, the rest get as long again as the phase has taken.
        """
        since = self._now()
        until = since + seconds
        while True:
            now, lacking = self._now(), missing()
            if settled():
                until = min(until, now + max(self._deadlines.linger, now - since))
            awaited = self._presence.expected(lacking, now) if now < until else set()
            if not awaited and enough():
                break
            yield Wait(phase, frozenset(awaited or lacking), since, until, paused=not awaited)
        if lacking:
            yield Log(f"{phase}: going on without {', '.join(sorted(lacking))}", logging.WARNING)
