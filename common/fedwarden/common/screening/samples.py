"""Which coordinates of the updates a screened round shows, and how they travel."""

import os

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from numpy.typing import NDArray

from fedwarden.common.secure_sum.keystream import Keystream, derive

MAX_VALUES = 16_378  # Of one update, in all its samples together, whatever the budget.
_NONCE_BYTES, _TAG_BYTES = 12, 16


def size(values: int, budget: float, openings: int) -> int:
    """How many coordinates a sample has.

    The first sample gets half of the budget, and each opening after a sum half of what is left. So
    however often the sum of updates to one model is repeated, they stay within the budget.
    """
    return min(MAX_VALUES, int(budget * values)) >> (1 + openings)


def coordinates(values: int, count: int, seed: bytes) -> NDArray[np.int64]:
    """One random coordinate from each of `count` equal stretches of the model."""
    edges = np.arange(count + 1) * values // max(count, 1)
    return np.asarray(edges[:-1] + Keystream(seed, b"coordinates").take(count) % np.diff(edges))


def sealed_bytes(count: int) -> int:
    return _NONCE_BYTES + 4 * count + _TAG_BYTES


def seal(secret: bytes, context: bytes, sample: NDArray[np.float32]) -> bytes:
    """Encrypt a sample for the clients. Its digest then commits to it, and hides it."""
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + _cipher(secret).encrypt(nonce, sample.astype("<f4").tobytes(), context)


def unseal(secret: bytes, context: bytes, sealed: bytes, count: int) -> NDArray[np.float32]:
    """A sample. One that does not open, or is not finite, counts as zeros."""
    try:
        plain = _cipher(secret).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], context)
    except InvalidTag, ValueError:
        plain = b""
    sample = np.frombuffer(plain if len(plain) == 4 * count else bytes(4 * count), "<f4")
    return sample if np.isfinite(sample).all() else np.zeros(count, np.float32)


def _cipher(secret: bytes) -> AESGCM:
    return AESGCM(derive(secret, 32, b"samples"))
