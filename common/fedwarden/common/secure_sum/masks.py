"""Pairwise masks: they hide each upload from every key holder, and cancel in the cohort's sum."""

from collections.abc import Callable, Mapping

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from numpy.typing import NDArray

from fedwarden.common.errors import PeerError
from fedwarden.common.secure_sum.keystream import Keystream, derive

Mask = Callable[[int], NDArray[np.int64]]


def agree(key: X25519PrivateKey, other: bytes) -> bytes:
    """The secret shared with the holder of another mask key."""
    try:
        return key.exchange(X25519PublicKey.from_public_bytes(other))
    except ValueError:  # The wrong length, or a point of low order that anyone could predict.
        raise PeerError("a ready message holds an invalid mask key") from None


class Masks:
    """One member's secrets with each other member of a cohort.

    Of each pair, the member whose name sorts first adds their mask, and the other subtracts it.

    Args:
        cohort_keys: Every member's public mask key, by name.
    """

    def __init__(self, name: str, key: X25519PrivateKey, cohort_keys: Mapping[str, bytes]) -> None:
        def pair_secret(other: str) -> bytes:
            # Several public keys give one shared secret (RFC 7748, section 7). Without both names
            # and both keys in here, a member could announce an equivalent of someone else's key,
            # so that two of this member's masks were equal and cancelled.
            pair = (part for n in sorted([name, other]) for part in (n.encode(), cohort_keys[n]))
            return derive(agree(key, cohort_keys[other]), 32, b"pair", *pair)

        self._pairs = [(name < other, pair_secret(other)) for other in cohort_keys if other != name]

    def stream(self, *labels: bytes) -> Mask:
        """A source of masks, uniform modulo 2**64. The same labels must never hide other values."""
        streams = [(adds, Keystream(secret, b"mask", *labels)) for adds, secret in self._pairs]

        def take(count: int) -> NDArray[np.int64]:
            total, words = np.zeros(count, np.int64), np.empty(count, "<i8")
            zeros = bytes(8 * count)
            for adds, stream in streams:
                (np.add if adds else np.subtract)(total, stream.fill(words, zeros), out=total)
            return total

        return take
