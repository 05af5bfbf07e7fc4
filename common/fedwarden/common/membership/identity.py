"""A member's private keys, and sealing bytes so that only one member can open them."""

from dataclasses import dataclass

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fedwarden.common.config.charter import Member
from fedwarden.common.errors import PeerError
from fedwarden.common.secure_sum.keystream import derive

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


@dataclass(frozen=True)
class Identity:
    """Who this client is."""

    name: str
    signing_key: Ed25519PrivateKey
    sealing_key: X25519PrivateKey

    def secret(self, occasion: str) -> bytes:
        """Bytes that nobody else can predict, and that are the same after a restart."""
        return derive(self.sealing_key.private_bytes_raw(), 32, b"nonce", occasion.encode())

    def unseal(self, sealed: bytes, purpose: bytes) -> bytes:
        try:
            return _SUITE.decrypt(sealed, self.sealing_key, info=purpose)
        except InvalidTag, ValueError:
            raise PeerError("a message sealed for this client does not open") from None


def seal(content: bytes, recipient: Member, purpose: bytes) -> bytes:
    """Encrypt to a roster member with HPKE (RFC 9180). It opens only for the same `purpose`."""
    key = X25519PublicKey.from_public_bytes(bytes.fromhex(recipient.sealing_key))
    return _SUITE.encrypt(content, key, info=purpose)
