"""Signing statements, and admitting only those that a roster member made for this very step."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from google.protobuf.message import DecodeError, Message

from fedwarden.common.errors import PeerError
from fedwarden.common.ledger.history import History
from fedwarden.common.limits import max_statement_bytes
from fedwarden.common.membership.identity import Identity
from fedwarden.proto.v1 import ledger_pb2 as pb

_DOMAIN = b"fedwarden statement\0"


@dataclass(frozen=True)
class Verified:
    """A statement whose signature and step have been checked."""

    signed: pb.Signed
    says: pb.Statement

    @property
    def signer(self) -> str:
        return self.says.signer

    @property
    def kind(self) -> str:
        return self.says.WhichOneof("kind") or ""


def parse[Parsed: Message](kind: type[Parsed], data: bytes) -> Parsed:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise PeerError(f"a malformed {kind.__name__.lower()}") from None


def sign(identity: Identity, history: History, **kind: Any) -> pb.Signed:
    """Sign one statement, such as `scan=pb.Scan(...)`, for the step that `history` is at."""
    says = pb.Statement(signer=identity.name, **_place(history), **kind)
    body = says.SerializeToString()
    return pb.Signed(body=body, signature=identity.signing_key.sign(_DOMAIN + body))


def verify(signed: pb.Signed, history: History) -> Verified:
    """Check a statement against the roster and the step that `history` is at."""
    if signed.ByteSize() > (limit := max_statement_bytes(len(history.charter.members))):
        raise PeerError(f"a statement is over the limit of {limit} bytes")
    says = parse(pb.Statement, signed.body)
    member = history.charter.roster.get(says.signer)
    if member is None:
        raise PeerError(f"a statement is signed by {says.signer[:40]!r}, who is not on the roster")
    if member.name not in history.members.active:
        raise PeerError(f"a statement is signed by {member.name}, who is excused or convicted")
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(member.signing_key))
        key.verify(signed.signature, _DOMAIN + signed.body)
    except InvalidSignature:
        raise PeerError(f"a statement in the name of {member.name} has a bad signature") from None
    # Without this, a vote could be replayed in another round, attempt or federation.
    for field, value in _place(history).items():
        if getattr(says, field) != value:
            raise PeerError(f"a statement by {member.name} was made for another step or run")
    return Verified(signed, says)


def verify_all(statements: Iterable[pb.Signed], history: History) -> list[Verified]:
    """Check a bundle, in which nobody may speak twice."""
    verified: dict[tuple[str, str], Verified] = {}
    for signed in statements:
        statement = verify(signed, history)
        if verified.setdefault((statement.signer, statement.kind), statement) is not statement:
            raise PeerError(f"{statement.signer} is counted twice")
    return list(verified.values())


def _place(history: History) -> dict[str, Any]:
    """The fields that tie a statement to one step of one run."""
    return {
        "federation": history.charter.federation,
        "charter_version": history.charter.version,
        "parent": history.head,
        "round": history.round,
        "attempt": history.attempt,
    }
