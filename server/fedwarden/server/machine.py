"""The coordinator's state machine: events in, effects out, with no I/O and no clock.

Durable state is the ledger plus, within a step, the cohort and the proposal. Everything else comes
back from the clients, who resend what they signed whenever they connect.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from fedwarden.common.effects import Append, Effects, Forget, Keep, Log, SendDown
from fedwarden.common.errors import PeerError, UnreachableError
from fedwarden.common.ledger import summary
from fedwarden.common.ledger.chain import Chain
from fedwarden.common.ledger.history import Step
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from fedwarden.server.board import Board
from fedwarden.server.presence import Presence
from fedwarden.server.relay import Relay
from fedwarden.server.steps import Conductor, Script, Wait

FIRST_NOTICE = 10.0  # Seconds before a wait is announced. Later notices are twice as far apart.
CLOSED = "closed"


@dataclass(frozen=True)
class Received:
    """A message from the member that the transport authenticated. A hello opens its session."""

    member: str
    message: wire.Up


@dataclass(frozen=True)
class Disconnected:
    member: str


@dataclass(frozen=True)
class Tick:
    """Time has passed."""


Event = Received | Disconnected | Tick


class Coordinator:
    """Schedules steps, adds ciphertexts, relays and counts signatures.

    Attributes:
        waiting: Whom the run is waiting for.
        done: The run is over, and the clients have been told.
    """

    def __init__(self, chain: Chain, vault: Mapping[str, bytes], now: float) -> None:
        self.chain, self._vault, self._now = chain, vault, now
        self.history = chain.history
        self.waiting: Wait | None = None
        self.done = False
        self._deadlines = self.history.charter.deadlines
        self._presence = Presence(self.history.charter, now, resumed=bool(self.history.height))
        self._relay = Relay(self._deadlines.reconnect)
        self._board = Board(self.history, self._presence.connected)
        self._satisfied: set[str] = set()  # Members who have all that the ended run leaves them.
        self._paused_at = self._notice_at = float("inf")
        self._script = self._run()

    @property
    def wake_at(self) -> float:
        """When a `Tick` is next due."""
        timers = [*self._presence.timers, *self._relay.timers, self._notice_at]
        timers += [self._paused_at + self._deadlines.pause]
        timers += [self.waiting.until] if self.waiting else []
        return min((timer for timer in timers if timer > self._now), default=float("inf"))

    def handle(self, event: Event, now: float) -> Effects:
        """Advance by one event. A member's bad message is logged and changes nothing.

        Raises:
            UnreachableError: The run has been paused for the charter's limit.
        """
        self._now = now
        match event:
            case Disconnected(member):
                if member in self._presence.connected and not self._ended:
                    yield Log(f"{member} disconnected", logging.WARNING)
                self._presence.drop(member, now)
                self._relay.forget(member)
            case Received(member, message):
                try:
                    yield from self._receive(member, message)
                except PeerError as error:
                    yield Log(f"refused a message from {member}: {error}", logging.WARNING)
        yield from self._relay.advance(self._presence.connected, now)
        for effect in self._script:
            if isinstance(effect, Wait):
                yield from self._announce(effect)
                return
            yield effect
        self.done = True

    @property
    def _ended(self) -> bool:
        return self.history.step in (Step.FINISHED, Step.HALTED)

    def _receive(self, member: str, message: wire.Up) -> Effects:
        current = message.parent == self.history.head
        match message.WhichOneof("kind"):
            case "hello":
                yield from self._greet(member, message)
            case _ if member not in self._presence.connected:
                pass
            case "want":
                self._relay.want(member, message.want.item)
                if current and self._ended and not message.want.item:
                    self._satisfied.add(member)
            case "parcel":
                yield from self._relay.deliver(member, message.parcel, self._now)
            case "leave":
                self._presence.dismiss(member)
                self._relay.forget(member)
                yield Log(f"{member} has left; its own log says why", logging.WARNING)
            case "statement" if current:
                self._board.take_statement(member, message.statement)
            case "upload" if current:
                self._board.take_upload(member, message.upload)
            case "decline" if current and member not in self._board.refused:
                self._board.refused.add(member)
                yield Log(
                    f"{member} has no update for this round; its log says why", logging.WARNING
                )

    def _greet(self, member: str, message: wire.Up) -> Effects:
        """Bring a member's ledger up to date, and replay the open step."""
        height, heads = message.hello.height, self.chain.heads
        if height > self.history.height:
            yield Log(
                f"{member}'s ledger is longer than the coordinator's. If the coordinator's kit was "
                "restored from a backup, replace its state/ledger.db with a client's.",
                logging.ERROR,
            )
        if member not in self._presence.connected:
            yield Log(f"{member} connected")
        self._presence.arrive(member, self._now)
        self._relay.forget(member)
        # A member on another branch gets the whole ledger, and so finds the conflict itself.
        start = height if heads[height : height + 1] == [message.parent] else 0
        for serialised in self.chain.certificates[start:]:
            yield SendDown((member,), wire.Down(certificate=pb.Certificate.FromString(serialised)))
        for published in self._board.published:
            yield SendDown((member,), published)

    def _run(self) -> Script:
        history, presence = self.history, self._presence
        while not self._ended:
            step, self._board = history.step, Board(history, presence.connected)
            conductor = Conductor(
                self._board, presence, self._relay, self._vault, lambda: self._now
            )
            certificate = yield from conductor.run()
            entry = self.chain.append(certificate)
            yield Append(entry.height, self.chain.certificates[-1])
            yield SendDown(tuple(sorted(presence.connected)), wire.Down(certificate=certificate))
            yield Log(summary.describe(entry, step, history))
            yield from map(Forget, list(self._vault))
        self._board = Board(history, presence.connected)
        if CLOSED not in self._vault:
            yield from self._close()

    def _close(self) -> Script:
        """Keep everyone connected until all hold the final model, which only they can pass on."""
        since, roster = self._now, self.history.charter.roster
        until = since + self._deadlines.exchange
        while self._now < until and (
            awaited := self._presence.expected(roster.keys() - self._satisfied, self._now)
        ):
            yield Wait("finish", frozenset(awaited), since, until)
        yield Keep(CLOSED, b"")
        yield from self._board.publish(wire.Down(leave=wire.Leave()))

    def _announce(self, wait: Wait) -> Effects:
        """Say whom the run is waiting for, so that it never hangs in silence."""
        before, self.waiting, now = self.waiting, wait, self._now
        names = ", ".join(sorted(wait.members))
        if not before or (before.phase, before.since) != (wait.phase, wait.since):
            self._notice_at, self._paused_at = now + FIRST_NOTICE, float("inf")
        if not wait.paused:
            self._paused_at = float("inf")
        elif self._paused_at > now:
            self._paused_at = self._notice_at = now
        if now >= self._paused_at + self._deadlines.pause:
            raise UnreachableError(
                f"the {wait.phase} phase has been paused for {self._deadlines.pause:g} s, "
                f"waiting for {names}. Start them, then run this command again to resume."
            )
        if now >= self._notice_at:
            self._notice_at = now + max(FIRST_NOTICE, now - wait.since)
            state = "paused" if wait.paused else f"{wait.until - now:.0f} s left"
            yield Log(f"{wait.phase}: waiting for {names} ({state})")
            notice = wire.Waiting(phase=wait.phase, members=sorted(wait.members))
            yield SendDown(tuple(sorted(self._presence.connected)), wire.Down(waiting=notice))
