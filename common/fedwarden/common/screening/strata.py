"""The layout of a screened upload, in which every ciphertext is a fair sample of the model.

The vector is cut into rows of one value for each chunk, and each row is rotated at random. A chunk
therefore holds one value from every stretch of the model, whatever the shapes of its tensors. It
never holds more than the charter's budget, so a sample needs no blinding and keeps its checksum.
"""

import math
from functools import cached_property
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fedwarden.common.ledger.history import History
from fedwarden.common.secure_sum.chunks import CHUNK_VALUES
from fedwarden.common.secure_sum.keystream import Keystream

FALSE_ALARM_RATE = 1e-6
_BLOCK = 128  # Rows moved at a time, so that the transposition stays in the cache.


class Strata:
    """One round's layout. `seed` is public.

    Attributes:
        length: Of the vector once it is laid out, each chunk padded to a whole ciphertext.
    """

    def __init__(self, values: int, budget: float, seed: tuple[int, ...]) -> None:
        self._values, self._seed = values, repr(seed).encode()
        self.chunks = -(-values // max(1, min(CHUNK_VALUES, int(budget * values))))
        self._rows = -(-values // self.chunks)
        self.length = self.chunks * CHUNK_VALUES

    @classmethod
    def of(cls, history: History, budget: float | None = None) -> Self:
        """The layout of the next attempt, by default for the charter's budget."""
        seed = history.charter.run.seed, history.round, history.attempt
        return cls(history.started.values, budget or history.charter.screening.budget, seed)

    def coordinates(self, chunk: int) -> NDArray[np.int64]:
        """Where in the model's vector the values of a chunk come from, in order."""
        found = np.arange(self._rows) * self.chunks + (chunk + self._offsets) % self.chunks
        return found[found < self._values]

    def spread(
        self, vector: NDArray[np.int32], out: NDArray[np.int32] | None = None
    ) -> NDArray[np.int32]:
        """Lay `vector` out, in `out` if there is one: fresh memory costs more than the work."""
        laid = (np.empty(self.length, np.int32) if out is None else out).reshape(self.chunks, -1)
        laid[:, self._rows :] = 0
        for block in self._blocks:
            rows = vector[block.start * self.chunks : block.stop * self.chunks]
            if padding := -len(rows) % self.chunks:
                rows = np.pad(rows, (0, padding))
            laid[:, block] = _rotated(rows.reshape(-1, self.chunks), self._offsets[block]).T
        return laid.ravel()

    def gather(
        self, laid: NDArray[np.int32], out: NDArray[np.int32] | None = None
    ) -> NDArray[np.int32]:
        """Undo `spread`."""
        chunks = laid.reshape(self.chunks, CHUNK_VALUES)
        vector = np.empty(self._values, np.int32) if out is None else out
        for block in self._blocks:
            rows = _rotated(chunks[:, block].T, -self._offsets[block] % self.chunks)
            part = vector[block.start * self.chunks : block.stop * self.chunks]
            part[:] = rows.ravel()[: len(part)]
        return vector

    def heavy_chunk(self, laid: NDArray[np.int32]) -> int | None:
        """A chunk of a sum that holds more than chance allows, as a packed payload would.

        Updates made without regard to the rotations put independent values into a chunk, so two
        tail bounds keep the chance of a false alarm under `FALSE_ALARM_RATE`. Bernstein's is on
        a chunk's mass, which shows a few huge values. Hoeffding's is on how often a chunk is above
        its row's mean, which shows many small ones however heavy the honest tails are.
        """
        chunks = laid.reshape(self.chunks, CHUNK_VALUES)[:, : self._rows]
        masses, squares, largest = np.empty(self.chunks), 0.0, 0.0
        means = np.zeros(self._rows, np.float32)
        for index, chunk in enumerate(chunks):
            sizes = np.abs(chunk, dtype=np.float32)
            masses[index] = sizes.sum()
            squares, largest = squares + float(sizes @ sizes), max(largest, float(sizes.max()))
            means += sizes
        floors = (means / self.chunks).astype(np.int32)
        counts = np.array([np.count_nonzero(np.abs(chunk) > floors) for chunk in chunks])
        surprise = math.log(2 * self.chunks / FALSE_ALARM_RATE)
        bernstein = math.sqrt(2 * surprise * squares / self.chunks) + 2 / 3 * surprise * largest
        for totals, limit in ((masses, bernstein), (counts, math.sqrt(surprise * self._rows / 2))):
            if totals.max() - totals.mean() > limit:
                return int(totals.argmax())
        return None

    @cached_property
    def _offsets(self) -> NDArray[np.int64]:
        return Keystream(self._seed, b"strata").take(self._rows) % self.chunks

    @property
    def _blocks(self) -> list[slice]:
        return [slice(n, min(n + _BLOCK, self._rows)) for n in range(0, self._rows, _BLOCK)]


def _rotated(rows: NDArray[np.int32], offsets: NDArray[np.int64]) -> NDArray[np.int32]:
    doubled = np.empty((len(rows), 2, rows.shape[1]), np.int32)
    doubled[:, 0] = rows
    doubled[:, 1] = doubled[:, 0]
    windows = sliding_window_view(doubled.reshape(len(rows), -1), rows.shape[1], axis=1)
    return windows[np.arange(len(rows)), offsets]
