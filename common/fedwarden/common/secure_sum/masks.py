"""Pairwise masks: they hide each upload from every key holder, and cancel in the cohort's sum."""

from collections.abc import Callable, Iterable

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from numpy.typing import NDArray

from fedwarden.common.errors import PeerError
from fedwarden.common.secure_sum.keystream import Keystream

Mask = Callable[[int], NDArray[np.int64]]


def agree(key: X25519PrivateKey, other: bytes) -> bytes:
    """The secret shared with the holder of another mask key."""
    try:
        return key.exchange(X25519PublicKey.from_public_bytes(other))
    except ValueError:  # The wrong length, or a point of low order that anyone could predict.
        raise PeerError("a ready message holds an invalid mask key") from None


class Masks:
    """One member's shared secrets with the rest of a cohort."""

    def __init__(self, key: X25519PrivateKey, cohort_keys: Iterable[bytes]) -> None:
        own = key.public_key().public_bytes_raw()
        self._pairs = [(own < other, agree(key, other)) for other in cohort_keys if other != own]

    def stream(self, *labels: bytes) -> Mask:
        """A source of masks, uniform modulo 2**64. The same labels must never hide other values."""
        streams = [(adds, Keystream(secret, b"mask", *labels)) for adds, secret in self._pairs]

        def take(count: int) -> NDArray[np.int64]:
            total, words, zeros = (
                np.zeros(count, np.int64),
                np.empty(count, "<i8"),
                bytes(8 * count),
            )
            for adds, stream in streams:
                (np.add if adds else np.subtract)(total, stream.fill(words, zeros), out=total)
            return total

        return take
