"""The coordinator's half of a secure sum."""

from collections import defaultdict
from collections.abc import Collection

from fedwarden.common.errors import PeerError
from fedwarden.common.secure_sum import bfv
from fedwarden.common.secure_sum.chunks import chunks_in, piece_count


class Adder:
    """Adds pieces as they arrive, so that memory does not grow with the cohort."""

    def __init__(self, members: Collection[str], values: int) -> None:
        self._values = values
        self._pieces = piece_count(values)
        self._received: dict[str, set[int]] = {member: set() for member in members}
        self._totals: dict[int, list[bfv.Total]] = defaultdict(list)
        self._finished: dict[int, bytes] = {}

    @property
    def missing(self) -> set[str]:
        """The members whose upload is not complete."""
        return {name for name, pieces in self._received.items() if len(pieces) < self._pieces}

    def add(self, member: str, index: int, data: bytes) -> None:
        """Add one piece. A repeat is ignored, and a refused piece leaves the sum untouched."""
        size, count = bfv.FRESH_BYTES, len(chunks_in(index, self._values))
        if member not in self._received:
            raise PeerError("an upload came from outside the cohort")
        if not count or len(data) != count * size:
            raise PeerError(f"piece {index} has {len(data)} bytes instead of {count * size}")
        if index in self._received[member]:
            return
        chunks = [memoryview(data)[start : start + size] for start in range(0, len(data), size)]
        for chunk in chunks:
            bfv.check_fresh(chunk)
        totals = self._totals[index]
        totals += [bfv.Total() for _ in range(count - len(totals))]
        for total, chunk in zip(totals, chunks, strict=True):
            total.add(chunk)
        self._received[member].add(index)
        if all(index in pieces for pieces in self._received.values()):
            self._finished[index] = b"".join(total.to_bytes() for total in self._totals.pop(index))

    def take(self, index: int) -> bytes:
        """Hand over one piece of the finished sum."""
        return self._finished.pop(index)
