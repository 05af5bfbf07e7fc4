"""What the coordinator gathers during one step: statements, uploads, and what it has published."""

import hashlib
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from fedwarden.common.errors import PeerError
from fedwarden.common.ledger import declarations, statements
from fedwarden.common.ledger.history import History
from fedwarden.common.ledger.statements import Verified
from fedwarden.common.limits import MAX_REASON_LENGTH
from fedwarden.common.protocol import phases
from fedwarden.common.protocol.effects import Effects, Log, SendDown, Write
from fedwarden.common.secure_sum.adder import Adder, Intake, upload_digest
from fedwarden.common.storage.blobs import step_item
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb

# Seconds after which a member whose training failed is asked again. They double each time.
FIRST_RETRY, LONGEST_RETRY = 1, 600


def uploads_prefix(parent: bytes) -> str:
    """How the names begin of the pieces that members sent in the step after this entry."""
    return f"upload-{parent.hex()[:16]}-"


class StepState:
    """One step's inputs, counted by member so that repeats are harmless, and its broadcasts.

    Attributes:
        statements: By kind, and then by signer.
        evidence: The statements that the step's entry will cite.
        intakes: The uploads that are open, by vector.
        published: Everything broadcast in this step. A member who connects late gets it all.
        declined: Members who have said that they have no update.
        malformed: Members who sent a piece that could not be taken.
    """

    def __init__(
        self, history: History, connected: Collection[str], blobs: Mapping[str, bytes]
    ) -> None:
        self.history, self._connected, self._blobs = history, connected, blobs
        self.statements: dict[str, dict[str, Verified]] = defaultdict(dict)
        self.evidence: list[Verified] = []
        self.declined: set[str] = set()
        self.malformed: set[str] = set()
        self.intakes: dict[int, Intake] = {}
        self.published: list[wire.Down | str] = []
        self._hashes: dict[tuple[int, str], dict[int, bytes]] = defaultdict(dict)
        self._abandoned: set[str] = set()
        self._failures: Counter[str] = Counter()
        self._retry_at: dict[str, float] = {}

    @property
    def reports(self) -> dict[str, Verified]:
        """The statements of the step's last phase, by signer."""
        return self.statements[phases.plan(self.history)[-1].statement]

    @property
    def next_retry(self) -> float:
        return min(self._retry_at.values(), default=math.inf)

    def step_item(self, *parts: object) -> str:
        return step_item(self.history.height, *parts)

    def publish(self, message: wire.Down | str) -> Effects:
        if isinstance(message, wire.Down):
            message.parent = self.history.head
        self.published.append(message)
        yield SendDown(tuple(sorted(self._connected)), message)

    def has_bundled(self, kind: str) -> bool:
        return self.step_item(kind) in self._blobs

    def bundle(self, kind: str, chosen: Iterable[Verified]) -> Effects:
        """Fix the statements of one kind. Members act on one bundle, also across a restart."""
        bundle = wire.Bundle(kind=kind, statements=[statement.signed for statement in chosen])
        yield Write(self.step_item(kind), bundle.SerializeToString())

    def bundled(self, kind: str) -> list[Verified]:
        bundle = wire.Bundle.FromString(self._blobs[self.step_item(kind)])
        return statements.verify_all(bundle.statements, self.history)

    def publish_bundle(self, kind: str) -> Effects:
        bundle = wire.Bundle.FromString(self._blobs[self.step_item(kind)])
        yield from self.publish(wire.Down(bundle=bundle))

    def open_intake(self, vector: int, members: Collection[str]) -> None:
        """Begin to store these members' pieces of a vector that they sign for."""
        sizes = phases.piece_sizes(self.history, vector)
        self.intakes[vector] = Intake(members, sizes, encrypted=vector == wire.SIGNED)

    def delivered(self, vector: int, member: str, digest: bytes) -> bool:
        """Whether all of a member's pieces are in, and are those that it signed for."""
        hashes = self._hashes[vector, member]
        complete = len(hashes) == self.intakes[vector].pieces
        return complete and upload_digest(hashes[index] for index in sorted(hashes)) == digest

    def publish_uploads(self, vector: int, members: Iterable[str], parent: bytes) -> Effects:
        """Pass on the pieces that these members sent in the step after `parent`."""
        pieces = len(phases.piece_sizes(self.history, vector))
        for member in members:
            for index in range(pieces):
                yield from self.publish(self._upload_name(parent, vector, member, index))

    def take_statement(self, member: str, signed: pb.Signed) -> None:
        history = self.history
        statement = statements.verify(signed, history)
        kind = statement.kind
        if statement.signer != member:
            raise PeerError(f"a statement in the name of {statement.signer}")
        phases.check_from_member(history, member, kind)
        if kind == "start":
            declarations.check_claim(statement)
        if kind == "declaration":
            declarations.check([statement], history)
            declarations.check_mask_keys(statement)
            self.declined.discard(member)
        if self.statements[kind].setdefault(member, statement).signed != signed:
            raise PeerError(f"two different {kind} statements for one step; the first stands")

    def take_piece(self, member: str, piece: wire.Piece) -> Effects:
        history, vector, index = self.history, piece.vector, piece.index
        phases.check_from_member(history, member, phases.piece_kind(vector))
        intake, data = self.intakes.get(vector), piece.data
        try:
            if isinstance(intake, Adder):
                if total := intake.add(member, index, data):
                    message = self._down(wire.Piece(vector=vector, index=index, data=total))
                    yield Write(self.step_item("sum", index), message, durable=False)
            elif intake and intake.admit(member, index, data):
                self._hashes[vector, member][index] = hashlib.sha256(data).digest()
                message = self._down(
                    wire.Piece(vector=vector, index=index, data=data, member=member)
                )
                yield Write(self._upload_name(history.head, vector, member, index), message)
        except PeerError:
            self.malformed.add(member)
            raise

    def take_decline(self, member: str, now: float) -> Effects:
        phases.check_from_member(self.history, member, "decline")
        self.declined.add(member)
        if member not in self._retry_at:
            delay = min(LONGEST_RETRY, FIRST_RETRY * 2 ** self._failures[member])
            self._retry_at[member] = now + delay
            self._failures[member] += 1
            yield Log(f"{member} has no update for this round; its log says why", logging.WARNING)

    def due_retries(self, now: float) -> list[str]:
        """Members whose training has failed, and whose turn it is to try again."""
        due = [name for name, at in self._retry_at.items() if at <= now]
        self._retry_at = {name: at for name, at in self._retry_at.items() if at > now}
        training = not self.evidence and not self.history.sums.cohort
        return [name for name in due if training and name in self.declined]

    def take_abandon(self, member: str, reason: str) -> Effects:
        """Log a member's first reason. It is still awaited, since it may reconnect and go on."""
        if member not in self._abandoned:
            self._abandoned.add(member)
            step, quoted = self.history.step.value, repr(reason[:MAX_REASON_LENGTH])
            yield Log(f"{member} abandoned the {step} step, and says {quoted}", logging.WARNING)

    def _down(self, piece: wire.Piece) -> bytes:
        return wire.Down(parent=self.history.head, piece=piece).SerializeToString()

    def _upload_name(self, parent: bytes, vector: int, member: str, index: int) -> str:
        place = list(self.history.charter.roster).index(member)
        return f"{uploads_prefix(parent)}{vector}-{place}-{index}"
