"""One step as a client sees it: what the coordinator has sent, and the one way to sign."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

from fedwarden.client.protocol.interfaces import Learner
from fedwarden.client.protocol.store import ClientStore, model_name
from fedwarden.common.errors import PeerError
from fedwarden.common.ledger import statements
from fedwarden.common.ledger.history import History
from fedwarden.common.membership.identity import Identity
from fedwarden.common.protocol.effects import Effect, Effects, SendUp, Write
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb

# A script yields effects, and None whenever it must wait for more input.
Script = Generator[Effect | None, None, None]


@dataclass
class StepInbox:
    """The inputs of one step on one connection.

    Attributes:
        decided: The entry has been proposed, so no report can count any more.
        fixed, draw, kept: The stages of a screened round.
    """

    identity: Identity
    history: History
    store: ClientStore
    learner: Learner
    opened: bool = False
    decided: bool = False
    deal: pb.Signed | None = None
    cohort: wire.Cohort | None = None
    fixed: bool = False
    draw: wire.Bundle | None = None
    kept: wire.Bundle | None = None
    pieces: dict[tuple[int, int], bytes] = field(default_factory=dict)

    def until(self, condition: Callable[[], object]) -> Script:
        while not condition():
            yield None

    def until_held(self, *digests: bytes) -> Script:
        """Wait for these models, which catching up will bring."""
        return self.until(lambda: all(model_name(d) in self.store.blobs for d in digests))

    def piece(self, kind: int, index: int) -> Generator[None, None, bytes]:
        while (kind, index) not in self.pieces:
            yield None
        return self.pieces.pop((kind, index))

    def send(self, **kind: Any) -> Effects:
        yield SendUp(wire.Up(parent=self.history.head, **kind))

    def has_signed(self, kind: str) -> bool:
        return self.store.step_item(kind) in self.store.blobs

    def send_again(self, kind: str) -> Effects:
        yield from self.send(
            statement=pb.Signed.FromString(self.store.blobs[self.store.step_item(kind)])
        )

    def sign_and_send(self, kind: str, content: object) -> Effects:
        """Sign and store a statement, then send it. A step only ever gets one of each kind."""
        if not self.has_signed(kind):
            signed = statements.sign(self.identity, self.history, **{kind: content})
            yield Write(self.store.step_item(kind), signed.SerializeToString())
        yield from self.send_again(kind)

    def commit(self, what: str, value: bytes) -> Effects:
        """Accept one value of `what` in this step, even across a crash."""
        name = self.store.step_item(what)
        if name not in self.store.blobs:
            yield Write(name, value)
        elif self.store.blobs[name] != value:
            raise PeerError(f"a second, different {what} for one step")
