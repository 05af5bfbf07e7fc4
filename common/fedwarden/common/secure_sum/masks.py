"""Pairwise masks: they hide each upload from every key holder, and cancel in the cohort's sum."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from numpy.typing import NDArray

from fedwarden.common.errors import PeerError
from fedwarden.common.secure_sum.keystream import Keystream, derive

KEY_BYTES = 32
Mask = Callable[[int], NDArray[np.int64]]


def mask_key(seed: bytes, peer: str = "") -> X25519PrivateKey:
    """An attempt's key for one peer, or for all. Disclosing one tells nothing of the others."""
    return X25519PrivateKey.from_private_bytes(derive(seed, KEY_BYTES, b"mask key", peer.encode()))


def agree(key: X25519PrivateKey, other: bytes) -> bytes:
    """The secret shared with the holder of another mask key."""
    try:
        return key.exchange(X25519PublicKey.from_public_bytes(other))
    except ValueError:  # The wrong length, or a point of low order that anyone could predict.
        raise PeerError("a declaration holds an invalid mask key") from None


def sign(member: str, peer: str) -> int:
    """The member whose name sorts first adds a pair's mask, and the other subtracts it."""
    return 1 if member < peer else -1


@dataclass(frozen=True)
class Pair:
    """The secret of two members, as the first of them holds it."""

    sign: int
    secret: bytes

    @classmethod
    def of(cls, member: str, key: X25519PrivateKey, peer: str, peer_key: bytes) -> Pair:
        # Several public keys give one shared secret (RFC 7748, section 7). Without both names and
        # both keys in here, a member could announce an equivalent of someone else's key, so that
        # two of the victim's masks were equal and cancelled.
        both = sorted([(member, key.public_key().public_bytes_raw()), (peer, peer_key)])
        labels = (part for name, public in both for part in (name.encode(), public))
        return cls(sign(member, peer), derive(agree(key, peer_key), 32, b"pair", *labels))

    def stream(self, *labels: bytes) -> Keystream:
        return Keystream(self.secret, b"mask", *labels)


class Masks:
    """One member's pairs with the rest of a cohort."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        self.pairs = list(pairs)

    def stream(self, *labels: bytes) -> Mask:
        """A source of masks, uniform modulo 2**64. The same labels must never hide other values."""
        streams = [(pair.sign > 0, pair.stream(*labels)) for pair in self.pairs]

        def take(count: int) -> NDArray[np.int64]:
            total, words = np.zeros(count, np.int64), np.empty(count, "<i8")
            zeros = bytes(8 * count)
            for adds, stream in streams:
                (np.add if adds else np.subtract)(total, stream.fill(words, zeros), out=total)
            return total

        return take
