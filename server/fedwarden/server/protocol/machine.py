"""The coordinator's state machine: events in, effects out, with no I/O and no clock.

Durable state is the ledger plus, within a step, the bundles, the proposal and any signed uploads.
Everything else comes back from the clients, who resend what they signed whenever they connect.
"""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedwarden.common.config.charter import Charter
from fedwarden.common.errors import PeerError, UnreachableError
from fedwarden.common.ledger import decisions, metrics, wording
from fedwarden.common.ledger.chain import Chain
from fedwarden.common.ledger.steps import Step
from fedwarden.common.limits import max_parcels
from fedwarden.common.protocol.effects import Append, Delete, Effects, HangUp, Log, SendDown, Write
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from fedwarden.server.protocol import steps
from fedwarden.server.protocol.presence import Presence
from fedwarden.server.protocol.relay import Relay
from fedwarden.server.protocol.step_state import StepState, uploads_prefix
from fedwarden.server.protocol.waiting import Script, Wait, Waiter

FIRST_NOTICE = 10.0  # Seconds before a wait is announced. Later notices are twice as far apart.
CLOSED = "closed"  # The blob which records that the members were told of the end.
# From one session in one step, other than well-formed uploads and parcels. A client needs 10.
MAX_MESSAGES = 200
REFUSAL_COST = 10  # A refused message counts as this many more, since each writes a line of log.


@dataclass(frozen=True)
class Received:
    """A message from the member that the transport authenticated. A hello opens its session."""

    member: str
    message: wire.Up


@dataclass(frozen=True)
class Disconnected:
    member: str


@dataclass(frozen=True)
class Amended:
    """Every version of the charter that the admin has signed, oldest first, already verified."""

    signed: Sequence[pb.SignedCharter]
    newest: Charter


@dataclass(frozen=True)
class Tick:
    """Time has passed."""


Event = Received | Disconnected | Amended | Tick


class Coordinator:
    """Schedules steps, adds ciphertexts, relays and counts signatures.

    Attributes:
        waiting: Whom the run is waiting for.
        done: The run is over, and the clients have been told.
    """

    def __init__(self, chain: Chain, blobs: Mapping[str, bytes], now: float) -> None:
        self.chain, self._blobs, self._now = chain, blobs, now
        self.history = chain.history
        self.waiting: Wait | None = None
        self.done = False
        self._presence = Presence(self.history, now)
        self._relay = Relay(self.history.charter.deadlines.reconnect)
        self._state = StepState(self.history, self._presence.connected, blobs)
        self._charters: Sequence[pb.SignedCharter] = ()
        self._messages: Counter[str] = Counter()
        self._satisfied: set[str] = set()  # Members who have all that the ended run leaves them.
        self._paused_at = self._notice_at = math.inf
        self._script = self._run()

    @property
    def wake_at(self) -> float:
        """When a `Tick` is next due."""
        timers = [
            *self._presence.timers,
            *self._relay.timers,
            self._notice_at,
            self._state.next_retry,
        ]
        timers += [self._paused_at + self.history.charter.deadlines.pause]
        timers += [self.waiting.until] if self.waiting else []
        return min((timer for timer in timers if timer > self._now), default=math.inf)

    def notice(self, now: float) -> wire.Waiting:
        """The present wait, for display."""
        if not (wait := self.waiting):
            return wire.Waiting()
        left = math.ceil(min(max(0, wait.until - now), 2**31))
        members = sorted(wait.members)
        stuck = wait.members & self._presence.connected if wait.paused else set()
        return wire.Waiting(
            phase=wait.phase,
            members=members,
            seconds_left=left,
            paused=wait.paused,
            hung=sorted(self._presence.lapsed | stuck),
        )

    def handle(self, event: Event, now: float) -> Effects:
        """Advance by one event. A member's bad message is logged and changes nothing.

        Raises:
            UnreachableError: The run has been paused for the charter's limit.
        """
        self._now = now
        match event:
            case Disconnected(member):
                if member in self._presence.connected and not self.history.ended:
                    yield Log(f"{member} disconnected", logging.WARNING)
                self._presence.drop(member, now)
                self._relay.forget(member)
            case Amended(signed, newest):
                self._charters = signed
                for name, keys in self.history.charter.roster.items():
                    if self._amendment and newest.roster.get(name) != keys:
                        yield from self._expel(name, "the admin has removed it")
            case Received(member, message):
                yield from self._admit(member, message)
        for member in self._state.due_retries(now):
            self._messages[member] = 0
            yield SendDown((member,), wire.Down(parent=self.history.head, retry=wire.Open()))
        yield from self._relay.advance(self._presence.connected, now)
        for effect in self._script:
            if isinstance(effect, Wait):
                yield from self._announce(effect)
                return
            yield effect
        self.done = True

    @property
    def _amendment(self) -> pb.SignedCharter | None:
        """The admin's next charter, if the ledger lacks it."""
        return next(iter(self._pending), None)

    @property
    def _pending(self) -> Sequence[pb.SignedCharter]:
        return self._charters[self.history.charter.version :]

    def _admit(self, member: str, message: wire.Up) -> Effects:
        if message.HasField("hello") and member in self.history.charter.roster:
            yield from self._greet(member, message)
        elif member in self._presence.connected:
            self._presence.lapsed.discard(member)
            self._messages[member] += message.WhichOneof("kind") not in ("piece", "parcel")
            try:
                yield from self._receive(member, message)
            except PeerError as error:
                self._messages[member] += REFUSAL_COST
                yield Log(f"refused a message from {member}: {error}", logging.WARNING)
            if self._messages[member] > MAX_MESSAGES:
                yield from self._expel(member, "it sent too many messages in one step")

    def _expel(self, member: str, reason: str) -> Effects:
        if member in self._presence.connected:
            yield Log(f"cut {member} off: {reason}", logging.WARNING)
            yield HangUp(member)
        self._presence.dismiss(member)
        self._relay.forget(member)

    def _receive(self, member: str, message: wire.Up) -> Effects:
        history, current = self.history, message.parent == self.history.head
        match message.WhichOneof("kind"):
            case "want":
                self._relay.want(member, message.want.item)
                if current and history.ended and not message.want.item:
                    self._satisfied.add(member)
            case "parcel":
                limit = max_parcels(history.start.values if history.start else 0)
                yield from self._relay.deliver(member, message.parcel, limit, self._now)
            case "leave":
                self._presence.dismiss(member)
                self._relay.forget(member)
                yield Log(f"{member} has left; its own log says why", logging.WARNING)
            case "statement" if current:
                self._state.take_statement(member, message.statement)
            case "piece" if current:
                yield from self._state.take_piece(member, message.piece)
            case "decline" if current:
                yield from self._state.take_decline(member, self._now)
            case "abandon" if current:
                yield from self._state.take_abandon(member, message.abandon.reason)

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
        self._presence.lapsed.discard(member)
        self._relay.forget(member)
        self._messages[member] = 0
        # A member on another branch gets the whole ledger, and so finds the conflict itself.
        start = height if heads[height : height + 1] == [message.parent] else 0
        for serialised in self.chain.certificates[start:]:
            yield SendDown((member,), wire.Down(certificate=pb.Certificate.FromString(serialised)))
        for published in self._state.published:
            yield SendDown((member,), published)

    def _run(self) -> Script[None]:
        history, presence = self.history, self._presence
        while True:
            step = history.purpose
            self._state = StepState(history, presence.connected, self._blobs)
            waiter = Waiter(self._state, presence, self._relay, lambda: self._now)
            proposal = self._blobs.get(self._state.step_item("proposal"))
            if history.ended and not (proposal or self._amendment):
                break
            proposal = proposal or (yield from self._decide(waiter)).SerializeToString()
            certificate = yield from steps.certify(waiter, proposal, lambda: self._pending)
            entry = self.chain.append(certificate)
            yield Append(entry.height, self.chain.certificates[-1])
            yield SendDown(tuple(sorted(presence.connected)), wire.Down(certificate=certificate))
            pooled = metrics.pooled(entry, certificate.endorsements)
            yield from (Log(*line) for line in wording.log_lines(entry, step, history, pooled))
            presence.follow(self._now)
            for name in sorted(presence.connected - history.charter.roster.keys()):
                yield from self._expel(name, "the admin has removed it")
            yield from self._prune()
            self._messages.clear()
            self._satisfied.clear()
        if CLOSED not in self._blobs:
            yield from self._close()

    def _prune(self) -> Effects:
        sums = self.history.sums
        inspected = (uploads_prefix(sums.open.digest),) if sums.inspection else ()
        for name in list(self._blobs):
            if not self._relay.holds(name) and not name.startswith(inspected):
                yield Delete(name)

    def _decide(self, waiter: Waiter) -> Script[pb.Entry]:
        """A new charter waits for the step to end, unless the step is stuck without it.

        It also waits for a sum or an enquiry that is under way, since it would cancel that.
        """
        sums = self.history.sums
        gathering, paused = steps.gather(waiter), not (sums.cohort or sums.repeat or sums.enquiry)
        while not (paused and (amendment := self._amendment)):
            try:
                effect = next(gathering)
            except StopIteration as stop:
                entry: pb.Entry = stop.value
                return entry
            paused = isinstance(effect, Wait) and effect.paused
            if not (paused and self._amendment):
                yield effect
        return decisions.amend(self.history, amendment)

    def _close(self) -> Script[None]:
        """Keep everyone connected until all hold the final model, which only they can pass on."""
        since, presence = self._now, self._presence
        until, members = (
            since + self.history.charter.deadlines.exchange,
            set(self.history.members.active),
        )
        while self._now < until and (
            awaited := presence.expected(members - self._satisfied - presence.lapsed, self._now)
        ):
            yield Wait("finish", frozenset(awaited), since, until)
        yield from map(Delete, list(self._blobs))
        yield Write(CLOSED, b"")
        yield from self._state.publish(wire.Down(leave=wire.Leave()))

    def _announce(self, wait: Wait) -> Effects:
        """Say whom the run is waiting for, so that it never hangs in silence."""
        before, self.waiting, now = self.waiting, wait, self._now
        names, limit = ", ".join(sorted(wait.members)), self.history.charter.deadlines.pause
        if not before or (before.phase, before.since) != (wait.phase, wait.since):
            self._notice_at, self._paused_at = now + FIRST_NOTICE, math.inf
        if not wait.paused:
            self._paused_at = math.inf
        elif self._paused_at > now:
            self._paused_at = self._notice_at = now
        if now >= self._paused_at + limit:
            vouch = self.history.step is Step.VOUCH
            remedy = "Vouch for the weight that `fedwarden status` shows" if vouch else "Start them"
            raise UnreachableError(
                f"the {wait.phase} phase has been paused for {limit:g} s, waiting for {names}. "
                f"{remedy}, then run this command again to resume."
            )
        if now >= self._notice_at:
            self._notice_at = now + max(FIRST_NOTICE, now - wait.since)
            notice = self.notice(now)
            notice.notable = True
            yield Log(wording.awaited(notice, self.history))
            yield SendDown(tuple(sorted(self._presence.connected)), wire.Down(waiting=notice))
