"""What the coordinator gathers during one step: statements, uploads, and what it has published."""

import logging
from collections import defaultdict
from collections.abc import Collection

from fedwarden.common.errors import PeerError
from fedwarden.common.ledger import statements
from fedwarden.common.ledger.cohort import check_mask_key, check_ready
from fedwarden.common.ledger.history import History
from fedwarden.common.ledger.statements import Verified
from fedwarden.common.limits import MAX_REASON_LENGTH
from fedwarden.common.protocol import phases
from fedwarden.common.protocol.effects import Effects, Log, SendDown, Write
from fedwarden.common.secure_sum.adder import Adder, Intake
from fedwarden.common.storage.blobs import step_item
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb


class StepState:
    """One step's inputs, counted by member so that repeats are harmless, and its broadcasts.

    Attributes:
        statements: By kind, and then by signer.
        evidence: Statements of earlier phases that the step's entry must cite.
        intakes: The uploads that are open, by vector.
        published: Everything broadcast in this step. A member who connects late gets it all.
        refused: Members who declined to train or sent a malformed upload.
    """

    def __init__(self, history: History, connected: Collection[str]) -> None:
        self.history, self._connected = history, connected
        self.statements: dict[str, dict[str, Verified]] = defaultdict(dict)
        self.evidence: list[Verified] = []
        self.refused: set[str] = set()
        self.intakes: dict[int, Intake] = {}
        self.published: list[wire.Down | str] = []
        self._abandoned: set[str] = set()

    @property
    def reports(self) -> dict[str, Verified]:
        """The statements that decide this step, by signer."""
        return self.statements[phases.report_kind(self.history)]

    def step_item(self, *parts: object) -> str:
        return step_item(self.history.height, *parts)

    def upload_name(self, member: str, index: int) -> str:
        return self.step_item("upload", list(self.history.charter.roster).index(member), index)

    def publish(self, message: wire.Down | str) -> Effects:
        if isinstance(message, wire.Down):
            message.parent = self.history.head
        self.published.append(message)
        yield SendDown(tuple(sorted(self._connected)), message)

    def hold_piece(self, vector: "wire.Sum.ValueType", index: int, data: bytes) -> Effects:
        """Put a piece of a sum aside on disk, for `publish_pieces`."""
        piece = wire.Piece(sum=vector, index=index, data=data)
        message = wire.Down(parent=self.history.head, sum=piece).SerializeToString()
        yield Write(self.step_item("sum", vector, index), message, durable=False)

    def publish_pieces(self, vector: "wire.Sum.ValueType", count: int) -> Effects:
        for index in range(count):
            yield from self.publish(self.step_item("sum", vector, index))

    def take_statement(self, member: str, signed: pb.Signed) -> None:
        history = self.history
        statement = statements.verify(signed, history)
        kind = statement.kind
        if statement.signer != member:
            raise PeerError(f"a statement in the name of {statement.signer}")
        phases.check_from_member(history, member, kind)
        if kind == "ready":
            check_ready(statement, history)
            check_mask_key(statement)
        if self.statements[kind].setdefault(member, statement).signed != signed:
            raise PeerError(f"two different {kind} statements for one step; the first stands")

    def take_upload(self, member: str, piece: wire.Piece) -> Effects:
        phases.check_from_member(self.history, member, phases.piece_kind(piece.sum))
        # After a restart, a member may be ahead of the coordinator; it will upload again.
        intake, data = self.intakes.get(piece.sum), piece.data
        try:
            if isinstance(intake, Adder):
                if total := intake.add(member, piece.index, data):
                    yield from self.hold_piece(piece.sum, piece.index, total)
            elif intake and intake.admit(member, piece.index, data):
                yield Write(self.upload_name(member, piece.index), data)
        except PeerError:
            self.refused.add(member)
            raise

    def take_decline(self, member: str) -> Effects:
        phases.check_from_member(self.history, member, "decline")
        if member not in self.refused:
            self.refused.add(member)
            yield Log(f"{member} has no update for this round; its log says why", logging.WARNING)

    def take_abandon(self, member: str, reason: str) -> Effects:
        """Log a member's first reason. It is still awaited, since it may reconnect and go on."""
        if member not in self._abandoned:
            self._abandoned.add(member)
            step, quoted = self.history.step.value, repr(reason[:MAX_REASON_LENGTH])
            yield Log(f"{member} abandoned the {step} step, and says {quoted}", logging.WARNING)
