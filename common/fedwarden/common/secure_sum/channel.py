"""A client's half of a packed sum: mask, tag and encrypt; then decrypt and check.

Each chunk carries three tags, `<weights, values> + pad` modulo 2**48, keyed from the group secret.
Tags add up as the values do. A changed value differs by less than 2**24, so it slips past one tag
with probability at most 2**-25, and past all three with at most 2**-75. The pads differ for each
sum, chunk and member, so a sum cannot be scaled, replayed, reordered or left short of a member.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fedwarden.common.errors import PeerError
from fedwarden.common.secure_sum import bfv
from fedwarden.common.secure_sum.chunks import (
    CHUNK_VALUES,
    SLOTS,
    TAGS,
    chunk_count,
    chunks_in,
    pack,
    piece_count,
    unpack,
)
from fedwarden.common.secure_sum.keystream import Keystream, derive
from fedwarden.common.secure_sum.masks import Masks


class ChecksumError(PeerError):
    """A sum is not what the cohort uploaded: the coordinator or a member spoiled it."""


@lru_cache(maxsize=1)
def group_cipher(secret: bytes) -> bfv.Cipher:
    return bfv.Cipher(derive(secret, bfv.SEED_BYTES, b"bfv key"))


class Channel:
    """One sum of `values` integers by `members`.

    Args:
        secret: The group secret.
        context: Unique to this sum, and the same at every client.
    """

    def __init__(self, secret: bytes, context: bytes, members: Sequence[str], values: int) -> None:
        self._cipher, self._context, self._values = group_cipher(secret), context, values
        self._weights = Keystream(secret, b"tag", context).take(TAGS * CHUNK_VALUES)
        self._weights = self._weights.reshape(TAGS, CHUNK_VALUES)
        shape = len(members), chunk_count(values), TAGS
        pads = Keystream(secret, b"pad", context).take(int(np.prod(shape))).reshape(shape)
        self._pads, self._summed_pads = dict(zip(members, pads, strict=True)), pads.sum(0)
        self.total = np.empty(values, np.int32)  # Filled in by `read`.

    def upload(self, member: str, values: NDArray[np.int32], masks: Masks) -> Iterator[bytes]:
        """Encrypt `values`, a piece at a time. Their sum must stay within +-2**23."""
        mask = masks.stream(self._context, b"packed")

        def encrypt(index: int) -> bytes:
            part = values[index * CHUNK_VALUES : (index + 1) * CHUNK_VALUES]
            chunk = np.zeros(CHUNK_VALUES, np.int64)
            chunk[: len(part)] = part
            slots = np.concatenate([pack(chunk), self._tags(chunk) + self._pads[member][index]])
            return self._cipher.encrypt(slots + mask(bfv.DEGREE))

        for piece in range(piece_count(self._values)):
            yield b"".join(map(encrypt, chunks_in(piece, self._values)))

    def read(self, piece: int, data: bytes) -> None:
        """Decrypt and check one piece of the sum.

        Raises:
            ChecksumError: The piece is malformed or not the members' sum.
        """
        for offset, index in enumerate(chunks_in(piece, self._values)):
            ciphertext = memoryview(data)[offset * bfv.SUM_BYTES :][: bfv.SUM_BYTES]
            part = self.total[index * CHUNK_VALUES : (index + 1) * CHUNK_VALUES]
            part[:] = self._open(index, ciphertext, self._summed_pads[index])[: len(part)]

    def _open(self, index: int, data: bfv.Bytes, pad: NDArray[np.int64]) -> NDArray[np.int64]:
        try:
            slots = self._cipher.decrypt(data)
        except PeerError as error:
            raise ChecksumError(str(error)) from None
        chunk = unpack(slots[:SLOTS])
        if ((self._tags(chunk) + pad - slots[SLOTS:]) << (64 - bfv.PLAIN_BITS)).any():
            raise ChecksumError(f"chunk {index} of the sum fails its checksum")
        return chunk

    def _tags(self, chunk: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.asarray(np.einsum("ij,j->i", self._weights, chunk))
