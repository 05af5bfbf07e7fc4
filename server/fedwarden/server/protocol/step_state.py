"""What the coordinator gathers during one step: statements, uploads, and what it has published."""

from collections import defaultdict
from collections.abc import Collection

from fedwarden.common.errors import PeerError
from fedwarden.common.ledger import statements
from fedwarden.common.ledger.cohort import check_mask_key, check_ready
from fedwarden.common.ledger.decisions import REPORTS
from fedwarden.common.ledger.history import History, Step
from fedwarden.common.ledger.statements import Verified
from fedwarden.common.protocol.effects import Effects, SendDown, Write
from fedwarden.common.secure_sum.adder import Adder, Intake
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb


class StepState:
    """One step's inputs, counted by member so that repeats are harmless, and its broadcasts.

    Attributes:
        intakes: The uploads that are open, by kind of sum.
        published: Everything broadcast in this step. A member who connects late gets it all.
        refused: Members who declined to train or sent a malformed upload.
    """

    def __init__(self, history: History, connected: Collection[str]) -> None:
        self.history, self._connected = history, connected
        self.statements: dict[str, dict[str, Verified]] = defaultdict(dict)
        self.refused: set[str] = set()
        self.intakes: dict[int, Intake] = {}
        self.published: list[wire.Down | str] = []

    def step_item(self, *parts: object) -> str:
        """The name in the blob store of something that lasts for this step only."""
        return "-".join(map(str, ("step", self.history.height, *parts)))

    def upload_name(self, member: str, index: int) -> str:
        return self.step_item("upload", list(self.history.charter.roster).index(member), index)

    def publish(self, message: wire.Down | str) -> Effects:
        if isinstance(message, wire.Down):
            message.parent = self.history.head
        self.published.append(message)
        yield SendDown(tuple(sorted(self._connected)), message)

    def hold_piece(self, kind: "wire.Sum.ValueType", index: int, data: bytes) -> Effects:
        """Put a piece of a sum aside on disk, for `publish_pieces`."""
        message = wire.Down(
            parent=self.history.head, sum=wire.Piece(sum=kind, index=index, data=data)
        )
        yield Write(self.step_item("sum", kind, index), message.SerializeToString(), durable=False)

    def publish_pieces(self, kind: "wire.Sum.ValueType", count: int) -> Effects:
        for index in range(count):
            yield from self.publish(self.step_item("sum", kind, index))

    def take_statement(self, member: str, signed: pb.Signed) -> None:
        history = self.history
        statement = statements.verify(signed, history)
        kind, step = statement.kind, history.step
        if statement.signer != member:
            raise PeerError(f"a statement in the name of {statement.signer}")
        allowed = {REPORTS.get(step), "endorsement", "deal" if member == history.dealer else None}
        if step in (Step.ROUND, Step.UNLEARN):
            allowed |= {"ready", "reveal", "kept"} if history.screened else {"ready"}
        if kind not in allowed:
            raise PeerError(
                f"a {kind or 'blank'} statement is out of place in the {step.value} step"
            )
        if kind == "ready":
            check_ready(statement, history)
            check_mask_key(statement)
        if self.statements[kind].setdefault(member, statement).signed != signed:
            raise PeerError(f"two different {kind} statements for one step; the first stands")

    def take_upload(self, member: str, piece: wire.Piece) -> Effects:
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
