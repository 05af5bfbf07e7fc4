"""A client's half of a secure sum: mask, tag and encrypt; then decrypt and check.

Each chunk carries three tags, `<weights, values> + pad` modulo 2**48, keyed from the group secret.
Tags add up as the values do. A changed value differs by less than 2**24, so it slips past one tag
with probability at most 2**-25, and past all three with at most 2**-75. The pads differ for each
sum, chunk and member, so a sum cannot be scaled, replayed, reordered or left short of a member.
"""

from collections.abc import Iterable, Iterator, Sequence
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
        self._pads = dict(zip(members, pads, strict=True))
        self.total = np.empty(values, np.int32)  # Filled in by `read`.

    def upload(
        self, member: str, values: NDArray[np.int32], masks: Masks | None
    ) -> Iterator[bytes]:
        """Encrypt `values`, a piece at a time. Their sum must stay within +-2**23."""
        mask = masks.stream(self._context) if masks else None

        def encrypt(index: int) -> bytes:
            part = values[index * CHUNK_VALUES : (index + 1) * CHUNK_VALUES]
            chunk = np.zeros(CHUNK_VALUES, np.int64)
            chunk[: len(part)] = part
            slots = np.concatenate([pack(chunk), self._tags(chunk) + self._pads[member][index]])
            return self._cipher.encrypt(slots + mask(bfv.DEGREE) if mask else slots)

        for piece in range(piece_count(self._values)):
            yield b"".join(map(encrypt, chunks_in(piece, self._values)))

    def read(self, piece: int, data: bytes, members: Iterable[str] | None = None) -> None:
        """Decrypt and check one piece of the sum of `members`, by default all of them.

        Raises:
            ChecksumError: The piece is malformed or not their sum.
        """
        indices = chunks_in(piece, self._values)
        pads = sum(self._pads[name][indices.start : indices.stop] for name in members or self._pads)
        for offset, index in enumerate(indices):
            ciphertext = memoryview(data)[offset * bfv.SUM_BYTES :][: bfv.SUM_BYTES]
            part = self.total[index * CHUNK_VALUES : (index + 1) * CHUNK_VALUES]
            part[:] = self._open(index, ciphertext, np.asarray(pads)[offset])[: len(part)]

    def sample(self, member: str, index: int, data: bytes) -> NDArray[np.int64]:
        """Decrypt one chunk of one unmasked upload. Any other chunk or member's fails its tags."""
        return self._open(index, data, self._pads[member][index])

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
