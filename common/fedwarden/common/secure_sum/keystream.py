"""Pseudorandom 64-bit words from a secret: HKDF-SHA256, then AES-256 in counter mode."""

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray


def derive(secret: bytes, length: int, *labels: bytes) -> bytes:
    """A key that is independent for each sequence of labels."""
    info = b"".join(len(label).to_bytes(4) + label for label in (b"fedwarden 1", *labels))
    return HKDF(hashes.SHA256(), length, None, info).derive(secret)


class Keystream:
    """One stream of words. Both ends of a pair get the same by taking the same amounts."""

    def __init__(self, secret: bytes, *labels: bytes) -> None:
        key = derive(secret, 32, *labels)
        self._aes = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def take(self, count: int) -> NDArray[np.int64]:
        return self.fill(np.empty(count, "<i8"), bytes(8 * count))

    def fill(self, words: NDArray[np.int64], zeros: bytes) -> NDArray[np.int64]:
        """As `take`, for a caller that can use both buffers again."""
        self._aes.update_into(zeros, words.view(np.uint8).data)
        return words
