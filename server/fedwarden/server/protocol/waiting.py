"""How a step's script waits for members: deadlines, stragglers, and polls that need a majority."""

import logging
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass

from fedwarden.common.ledger import decisions
from fedwarden.common.ledger.steps import TRAINING
from fedwarden.common.protocol.effects import Effect, Log
from fedwarden.common.protocol.phases import SCAN, Phase
from fedwarden.server.protocol.presence import Presence
from fedwarden.server.protocol.relay import Relay
from fedwarden.server.protocol.step_state import StepState


@dataclass(frozen=True)
class Wait:
    """Whom a phase lacks, since when, and when it will next stop waiting for one of them.

    A wait that is `paused` is past its deadline and cannot move on.
    """

    phase: str
    members: frozenset[str]
    since: float
    until: float
    paused: bool = False


# A script yields effects, and a `Wait` whenever it needs more. It is resumed after every event.
type Script[Result] = Generator[Effect | Wait, None, Result]
Names = Callable[[], set[str]]
Handler = Callable[["Waiter", Phase], Script[None]]  # The coordinator's part in one phase.


class VoidError(Exception):
    """The attempt cannot be completed, for want of the `absent` members if there are any."""

    def __init__(self, absent: Collection[str]) -> None:
        self.absent = absent


@dataclass(frozen=True)
class Waiter:
    """One step's view of the members and of time.

    Attributes:
        now: The time of the event being handled.
    """

    state: StepState
    presence: Presence
    relay: Relay
    now: Callable[[], float]

    def wait(
        self,
        phase: Phase,
        missing: Callable[[], set[str]],
        enough: Callable[[], bool] = lambda: True,
        settled: Callable[[], bool] = lambda: False,
        patience: Callable[[str, float], float] = lambda _name, _taken: 0,
    ) -> Script[None]:
        """Wait for the `missing` members until the deadline, and beyond it until there is `enough`.

        Args:
            settled: The step could do without the rest.
            patience: How long in all a member then gets, given how long the others took.
        """
        since, seconds, taken = self.now(), phase.seconds(self.state.history), None
        while True:
            now, lacking = self.now(), missing()
            taken = (now - since if taken is None else taken) if settled() else None
            limits = {
                name: since + (seconds if taken is None else min(seconds, patience(name, taken)))
                for name in self.presence.expected(lacking - self.state.declined, now)
            }
            awaited = {name: limit for name, limit in limits.items() if now < limit}
            if not awaited and enough():
                break
            until = min(awaited.values(), default=now)
            yield Wait(phase.name, frozenset(awaited or lacking), since, until, paused=not awaited)
        if lacking:
            names = ", ".join(sorted(lacking))
            yield Log(f"{phase.name}: going on without {names}", logging.WARNING)

    def await_all(
        self, phase: Phase, members: Collection[str], done: Names, unable: Names = set
    ) -> Script[None]:
        """Wait until all `members` are `done`: by default, for as long as that takes.

        Raises:
            VoidError: Some are `unable`, or are absent from a step that may be given up for that.
        """
        state, history = self.state, self.state.history
        training = history.purpose in TRAINING
        patient = not decisions.may_void(history) or (training and history.charter.run.waits)

        def lacking() -> set[str]:
            return set(members) - done()

        def missing() -> set[str]:
            if lacking() & unable():
                return set()
            return lacking() - (set() if patient else state.malformed)

        yield from self.wait(phase, missing, lambda: not (patient and missing()))
        if lacking():
            raise VoidError(lacking() & unable() or lacking())

    def bundle_all(
        self, phase: Phase, members: Collection[str], done: Names, unable: Names = set
    ) -> Script[None]:
        """Publish every member's statement of this phase, once all have made one."""
        state, kind = self.state, phase.statement
        if not state.has_bundled(kind):
            yield from self.await_all(phase, members, done, unable)
            yield from state.bundle(kind, (state.statements[kind][name] for name in members))
        yield from state.publish_bundle(kind)

    def poll(self, phase: Phase) -> Script[None]:
        """Collect reports until they justify an entry and the rest have had their time."""
        history, evidence, reports = self.state.history, self.state.evidence, self.state.reports
        decided: dict[int, decisions.Decision | None] = {}

        def decision() -> decisions.Decision | None:
            if len(reports) not in decided:
                decided[len(reports)] = decisions.justify(history, [*evidence, *reports.values()])
            return decided[len(reports)]

        linger = history.charter.deadlines.linger

        def patience(name: str, taken: float) -> float:
            # A member that is catching up needs this step to stay open, or it falls behind again.
            # The metrics need each member of the cohort, and so will the next round.
            measuring = phase is SCAN and history.charter.run.waits
            if name in self.relay.wanting or (measuring and name in history.sums.open.members):
                return phase.seconds(history)
            return 0 if name in self.presence.lapsed else taken + max(linger, taken)

        yield from self.wait(
            phase,
            lambda: set(history.members.active) - reports.keys(),
            lambda: decision() is not None,
            lambda: bool((latest := decision()) and latest.settled),
            patience,
        )
        evidence += reports.values()
