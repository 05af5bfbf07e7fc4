"""One step as a client sees it: what the coordinator has sent, and the one way to sign."""

from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass, field
from typing import Any

from fedwarden.client.protocol.interfaces import Learner
from fedwarden.client.protocol.store import ClientStore, model_name
from fedwarden.common.errors import PeerError
from fedwarden.common.ledger import statements
from fedwarden.common.ledger.history import History
from fedwarden.common.ledger.statements import Verified
from fedwarden.common.membership.identity import Identity
from fedwarden.common.protocol import phases
from fedwarden.common.protocol.effects import Effect, Effects, SendUp, Write
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb

# A script yields effects, and None whenever it must wait for more input.
type Script[Result] = Generator[Effect | None, None, Result]
Handler = Callable[[], Script[None]]  # A client's part in one phase.


class AbandonedError(Exception):
    """This client can do no more in this step. The message is also sent to the coordinator."""


@dataclass
class StepInbox:
    """The inputs of one step on one connection.

    Attributes:
        opened: The coordinator has begun this step.
        decided: The entry has been proposed, so no report can count any more.
        retries: How often the coordinator has asked this client to train again.
        may_retry: It has done so since the last failure.
    """

    identity: Identity
    history: History
    store: ClientStore
    learner: Learner
    opened: bool = False
    decided: bool = False
    retries: int = 0
    may_retry: bool = False
    _bundles: dict[str, wire.Bundle] = field(default_factory=dict)
    _pieces: dict[tuple[int, int, str], bytes] = field(default_factory=dict)

    def put(self, message: wire.Down) -> None:
        """Hold a message for the phase that needs it. Of each kind of bundle, the first stands."""
        piece, bundle = message.piece, message.bundle
        if message.HasField("piece"):
            phases.check_download(self.history, piece)
            self._pieces[piece.vector, piece.index, piece.member] = piece.data
        elif message.HasField("bundle"):
            phases.check_from_coordinator(self.history, kind := f"{bundle.kind[:20]} bundle")
            self._bundles.setdefault(kind, bundle)
        else:
            phases.check_from_coordinator(self.history, message.WhichOneof("kind") or "")
            self.retries, self.may_retry = self.retries + 1, True

    def has(self, kind: str) -> bool:
        return kind in self._bundles

    def has_piece(self, vector: int, index: int, member: str = "") -> bool:
        return (vector, index, member) in self._pieces

    def until(self, condition: Callable[[], object]) -> Script[None]:
        while not condition():
            yield None

    def until_held(self, *digests: bytes) -> Script[None]:
        """Wait for these models, which catching up will bring."""
        return self.until(lambda: all(model_name(d) in self.store.blobs for d in digests))

    def bundle(self, kind: str, members: Collection[str] | None = None) -> Script[list[Verified]]:
        """Wait for the statements of this kind, which must be from exactly these `members`."""
        yield from self.until(lambda: self.has(f"{kind} bundle"))
        said = statements.verify_all(self._bundles[f"{kind} bundle"].statements, self.history)
        signers = {statement.signer for statement in said if statement.kind == kind}
        if len(signers) < len(said) or signers != set(signers if members is None else members):
            raise PeerError(f"the {kind} bundle does not hold one such statement of each member")
        return said

    def piece(self, vector: int, index: int, member: str = "") -> Script[bytes]:
        """Wait for a piece, and take it out of the inbox."""
        yield from self.until(lambda: self.has_piece(vector, index, member))
        return self._pieces.pop((vector, index, member))

    def send(self, **kind: Any) -> Effects:
        yield SendUp(wire.Up(parent=self.history.head, **kind))

    def has_signed(self, kind: str) -> bool:
        return self.store.step_item(kind) in self.store.blobs

    def send_again(self, kind: str) -> Effects:
        stored = self.store.blobs[self.store.step_item(kind)]
        yield from self.send(statement=pb.Signed.FromString(stored))

    def sign_and_send(self, kind: str, content: object, samples: int = 0) -> Effects:
        """Sign and store a statement, then send it. A step only ever gets one of each kind."""
        if not self.has_signed(kind):
            signed = statements.sign(
                self.identity, self.history, samples=samples, **{kind: content}
            )
            yield Write(self.store.step_item(kind), signed.SerializeToString())
        yield from self.send_again(kind)

    def commit(self, what: str, value: bytes) -> Effects:
        """Accept one value of `what` in this step, even across a crash."""
        name = self.store.step_item(what)
        if name not in self.store.blobs:
            yield Write(name, value)
        elif self.store.blobs[name] != value:
            raise PeerError(f"a second, different {what} for one step")
