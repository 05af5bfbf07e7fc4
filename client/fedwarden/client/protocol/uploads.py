"""Pieces that one member signs for: storing and sending its own, and checking the others'."""

import hashlib
from collections.abc import Callable, Generator, Iterable

from fedwarden.client.protocol.inbox import Script, StepInbox
from fedwarden.common.errors import PeerError
from fedwarden.common.protocol import phases
from fedwarden.common.protocol.effects import Effect, Effects, Write
from fedwarden.common.secure_sum.adder import upload_digest
from fedwarden.proto.v1 import federation_pb2 as wire


def store(
    inbox: StepInbox, vector: wire.Vector.ValueType, pieces: Iterable[bytes]
) -> Generator[Effect, None, bytes]:
    """Store this client's pieces, and return the digest to sign.

    Encryption is random, so after a restart the same bytes could not be made again.
    """
    hashes = []
    for index, data in enumerate(pieces):
        yield Write(inbox.store.step_item("piece", vector, index), data)
        hashes.append(hashlib.sha256(data).digest())
    return upload_digest(hashes)


def send(inbox: StepInbox, vector: wire.Vector.ValueType) -> Effects:
    for index in range(len(phases.piece_sizes(inbox.history, vector))):
        data = inbox.store.blobs[inbox.store.step_item("piece", vector, index)]
        yield from inbox.send(piece=wire.Piece(vector=vector, index=index, data=data))


def receive(
    inbox: StepInbox,
    vector: wire.Vector.ValueType,
    member: str,
    digest: bytes,
    take: Callable[[int, bytes], object],
) -> Script[None]:
    """Hand each of a member's pieces to `take`. What it makes of them counts only if this returns.

    Raises:
        PeerError: They are not the pieces that the member signed for.
    """
    hashes = []
    for index in range(len(phases.piece_sizes(inbox.history, vector))):
        data = yield from inbox.piece(vector, index, member)
        hashes.append(hashlib.sha256(data).digest())
        take(index, data)
    if upload_digest(hashes) != digest:
        raise PeerError(
            f"the {phases.piece_kind(vector)}s of {member} are not those that it signed"
        )
