"""The form of an upload that can be inspected: one masked value in each coefficient, and no tags.

Its sender signs its digest, and each client decrypts every upload by itself and adds the
plaintexts. So nobody else can alter it, and no upload's noise can spoil the others.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fedwarden.common.secure_sum import bfv, channel
from fedwarden.common.secure_sum.adder import add_all, split
from fedwarden.common.secure_sum.chunks import PIECE_CHUNKS
from fedwarden.common.secure_sum.keystream import Keystream
from fedwarden.common.secure_sum.masks import Mask

PIECE_VALUES = PIECE_CHUNKS * bfv.DEGREE
MODULUS = 1 << bfv.PLAIN_BITS


def piece_sizes(values: int) -> list[int]:
    """The bytes in each piece of an upload."""
    counts = (min(PIECE_VALUES, values - start) for start in range(0, values, PIECE_VALUES))
    return [-(-count // bfv.DEGREE) * bfv.FRESH_BYTES for count in counts]


def span(piece: int) -> slice:
    return slice(piece * PIECE_VALUES, (piece + 1) * PIECE_VALUES)


def encrypt(secret: bytes, values: NDArray[np.int32], mask: Mask) -> Iterator[bytes]:
    """An upload, a piece at a time."""
    cipher = channel.group_cipher(secret)
    for piece in range(len(piece_sizes(len(values)))):
        part = values[span(piece)]
        chunks = np.pad(part, (0, -len(part) % bfv.DEGREE)).reshape(-1, bfv.DEGREE)
        yield b"".join(cipher.encrypt(chunk + mask(bfv.DEGREE)) for chunk in chunks)


def decrypt(secret: bytes, piece: bytes) -> NDArray[np.int64]:
    """One piece's values, which are still masked, and its padding."""
    cipher = channel.group_cipher(secret)
    return np.concatenate([cipher.decrypt(add_all([[chunk]])) for chunk in split(piece)])


def centred(number: int) -> int:
    """The number nearest to zero that is the same modulo the plaintext modulus."""
    return (number + MODULUS // 2) % MODULUS - MODULUS // 2


def centre(values: NDArray[np.int64]) -> None:
    """As `centred`, in place."""
    values <<= 64 - bfv.PLAIN_BITS
    values >>= 64 - bfv.PLAIN_BITS


def project(vector: NDArray[np.float32], values: NDArray[np.int64]) -> int:
    """The inner product with a vector of whole numbers. Overflow is harmless modulo 2**48."""
    return centred(int(vector.astype(np.int64) @ values[: len(vector)]))


def project_mask(vector: NDArray[np.float32], stream: Keystream) -> int:
    """The inner product of `vector` with one pair's mask."""
    parts = (vector[span(piece)] for piece in range(len(piece_sizes(len(vector)))))
    return centred(sum(project(part, stream.take(len(part))) for part in parts))


def witness(total: NDArray[np.int64], limit: int) -> NDArray[np.float32] | None:
    """A vector along which `total` is longer than `limit`; None if its norm is within that.

    It is short enough that no honest member's projection on it wraps around the modulus.
    """
    vector = np.zeros(len(total), np.float32)
    if (beyond := np.abs(total) > limit).any():
        vector[beyond.argmax()] = 1
        return vector
    # The running total can overflow, but only after it has first passed the limit.
    if not (beyond := np.cumsum(total * total) > limit * limit).any():
        return None
    end = int(beyond.argmax()) + 1
    vector[:end] = total[:end]
    return vector
