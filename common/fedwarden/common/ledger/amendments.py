"""Signed versions of the charter. The first roots the ledger; each later one is an entry in it."""

import hashlib

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import ValidationError

from fedwarden.common.config.charter import Charter
from fedwarden.common.errors import PeerError
from fedwarden.proto.v1 import ledger_pb2 as pb

PERMANENT = ("federation", "admin_key", "authority")


def digest(signed: pb.SignedCharter) -> bytes:
    return hashlib.sha256(b"fedwarden charter\0" + signed.charter.encode()).digest()


def sign(charter: Charter, admin: Ed25519PrivateKey) -> pb.SignedCharter:
    """Sign every setting, defaults included, so that a later release cannot change one."""
    signed = pb.SignedCharter(charter=charter.model_dump_json())
    signed.signature = admin.sign(digest(signed))
    return signed


def verify(signed: pb.SignedCharter, admin_key: str) -> Charter:
    """The charter, which is not even parsed unless the admin signed it."""
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(admin_key))
        key.verify(signed.signature, digest(signed))
        return Charter.model_validate_json(signed.charter)
    except InvalidSignature:
        raise PeerError("a charter does not match the admin's signature") from None
    except ValidationError:
        raise PeerError("a charter needs another release of fedwarden") from None


def successor(signed: pb.SignedCharter, current: Charter) -> Charter:
    """The charter that follows `current`. Versions cannot be skipped or replayed."""
    charter = verify(signed, current.admin_key)
    same = all(getattr(charter, field) == getattr(current, field) for field in PERMANENT)
    if not same or charter.version != current.version + 1:
        raise PeerError(f"a charter does not follow version {current.version}")
    return charter
