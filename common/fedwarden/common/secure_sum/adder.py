"""The coordinator's half of a secure sum."""

import hashlib
from collections.abc import Collection, Iterable, Sequence

from fedwarden.common.errors import PeerError
from fedwarden.common.secure_sum import bfv
from fedwarden.common.secure_sum.chunks import chunks_in, piece_count


def split(data: bytes) -> list[memoryview]:
    """The ciphertexts in one piece of an upload."""
    starts = range(0, len(data), bfv.FRESH_BYTES)
    return [memoryview(data)[start : start + bfv.FRESH_BYTES] for start in starts]


def add_all(uploads: Iterable[Iterable[bfv.Bytes]]) -> bytes:
    """The sum of the same chunks of several uploads."""
    totals: list[bfv.Total] = []
    for chunks in uploads:
        _add(totals, chunks)
    return b"".join(total.to_bytes() for total in totals)


def _add(totals: list[bfv.Total], chunks: Iterable[bfv.Bytes]) -> None:
    for place, chunk in enumerate(chunks):
        if place == len(totals):
            totals.append(bfv.Total())
        totals[place].add(chunk)


class Intake:
    """Admits each piece of each member's upload once, and only if it is well formed.

    Args:
        sizes: The bytes in each piece.
        encrypted: The pieces are runs of ciphertexts.
    """

    def __init__(self, members: Collection[str], sizes: Sequence[int], *, encrypted: bool) -> None:
        self._sizes, self._encrypted, self.pieces = sizes, encrypted, len(sizes)
        self._received: dict[str, set[int]] = {member: set() for member in members}

    @property
    def missing(self) -> set[str]:
        """The members whose upload is not complete."""
        return {name for name, pieces in self._received.items() if len(pieces) < self.pieces}

    def admit(self, member: str, index: int, data: bytes) -> bool:
        """Whether the piece is new."""
        size = self._sizes[index] if index < self.pieces else 0
        if member not in self._received:
            raise PeerError("an upload came from outside the cohort")
        if not size or len(data) != size:
            raise PeerError(f"piece {index} has {len(data)} bytes instead of {size}")
        if index in self._received[member]:
            return False
        for chunk in split(data) if self._encrypted else ():
            bfv.check_fresh(chunk)
        self._received[member].add(index)
        return True


class Adder(Intake):
    """Adds packed pieces as they arrive, so that memory does not grow with the cohort."""

    def __init__(self, members: Collection[str], values: int) -> None:
        pieces = (chunks_in(index, values) for index in range(piece_count(values)))
        super().__init__(members, [len(p) * bfv.FRESH_BYTES for p in pieces], encrypted=True)
        self._totals: dict[int, list[bfv.Total]] = {}

    def add(self, member: str, index: int, data: bytes) -> bytes | None:
        """Add one piece, and return that piece of the sum if it is now complete."""
        if not self.admit(member, index, data):
            return None
        _add(self._totals.setdefault(index, []), split(data))
        if not all(index in pieces for pieces in self._received.values()):
            return None
        return b"".join(total.to_bytes() for total in self._totals.pop(index))


def upload_digest(piece_hashes: Iterable[bytes]) -> bytes:
    """What a member signs for, given the SHA-256 of each of its pieces in order."""
    return hashlib.sha256(b"fedwarden upload\0" + b"".join(piece_hashes)).digest()
