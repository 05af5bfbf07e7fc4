"""What the coordinator gathers during one step: statements, uploads, and what it has published."""

from collections import defaultdict
from collections.abc import Collection

from fedwarden.common.effects import Effects, SendDown
from fedwarden.common.errors import PeerError
from fedwarden.common.ledger import statements
from fedwarden.common.ledger.cohort import check_mask_key, check_ready
from fedwarden.common.ledger.decisions import REPORTS
from fedwarden.common.ledger.history import History, Step
from fedwarden.common.ledger.statements import Verified
from fedwarden.common.secure_sum.adder import Adder
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb


class Board:
    """One step's inputs, counted by member so that repeats are harmless, and its broadcasts.

    Attributes:
        published: Everything broadcast in this step. A member who connects late gets it all.
        refused: Members who declined to train or sent a malformed upload.
    """

    def __init__(self, history: History, connected: Collection[str]) -> None:
        self.history, self._connected = history, connected
        self.said: dict[str, dict[str, Verified]] = defaultdict(dict)
        self.refused: set[str] = set()
        self.adders: dict[int, Adder] = {}
        self.published: list[wire.Down] = []

    def publish(self, message: wire.Down) -> Effects:
        message.parent = self.history.head
        self.published.append(message)
        yield SendDown(tuple(sorted(self._connected)), message)

    def take_statement(self, member: str, signed: pb.Signed) -> None:
        history = self.history
        statement = statements.verify(signed, history)
        kind, step = statement.kind, history.step
        if statement.signer != member:
            raise PeerError(f"a statement in the name of {statement.signer}")
        if kind == "ready" and step in (Step.ROUND, Step.UNLEARN):
            check_ready(statement, history)
            check_mask_key(statement)
        elif kind not in (REPORTS.get(step), "endorsement") and (kind, member) != (
            "deal",
            history.dealer,
        ):
            raise PeerError(
                f"a {kind or 'blank'} statement is out of place in the {step.value} step"
            )
        if self.said[kind].setdefault(member, statement).signed != signed:
            raise PeerError(f"two different {kind} statements for one step; the first stands")

    def take_upload(self, member: str, piece: wire.Piece) -> None:
        # After a restart, a member may be ahead of the coordinator; it will upload again.
        if adder := self.adders.get(piece.sum):
            try:
                adder.add(member, piece.index, piece.data)
            except PeerError:
                self.refused.add(member)
                raise
