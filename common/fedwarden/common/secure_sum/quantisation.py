"""Fixed point: a value travels as a whole number of its tensor's units, and is never clipped."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

# A sum's range is this many bits of units. With rounding it stays within 2**23, which fits a lane,
# and the product of two such norms fits the plaintext modulus.
RANGE_BITS = 22
SMALLEST_UNIT = 2.0**-100  # For a tensor that nobody changed. Its inverse still fits a float32.
_BLOCK = 1 << 16  # This many squares of 24-bit numbers cannot overflow 64 bits.


def spans(sizes: Sequence[int]) -> Iterator[slice]:
    """Where each tensor lies in the flat vector."""
    return (slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0)))


def peaks(update: NDArray[np.float32], sizes: Sequence[int]) -> NDArray[np.float32]:
    """Each tensor's largest change; NaN if it holds one."""
    parts = (update[span] for span in spans(sizes))
    return np.array([np.maximum(p.max(initial=0), -p.min(initial=0)) for p in parts], np.float32)


def squares(vector: NDArray[np.float32] | NDArray[np.int32]) -> float:
    """The sum of squares. For integers it is exact before one last rounding, on every host."""
    wide = np.int64 if vector.dtype.kind == "i" else np.float64
    blocks = (vector[i : i + _BLOCK].astype(wide) for i in range(0, len(vector), _BLOCK))
    return float(sum(np.einsum("i,i", block, block).item() for block in blocks))


def units_for(ranges: NDArray[np.float64]) -> NDArray[np.float64]:
    """Units that hold these ranges. They are powers of two, so every host gets the same bits."""
    units = np.ldexp(1.0, np.frexp(ranges)[1] - RANGE_BITS)
    return np.where(ranges > 0, np.maximum(units, SMALLEST_UNIT), SMALLEST_UNIT)


def quantise(
    update: NDArray[np.float32], sizes: Sequence[int], factors: NDArray[np.float64]
) -> NDArray[np.int32]:
    """Multiply each tensor by its factor, and round."""
    quantised = np.empty(len(update), np.int32)
    for span, factor in zip(spans(sizes), factors, strict=True):
        part = update[span] * np.float32(factor)
        quantised[span] = np.rint(part, out=part)
    return quantised


def restore(
    total: NDArray[np.int32], sizes: Sequence[int], units: NDArray[np.float64]
) -> NDArray[np.float32]:
    average = total.astype(np.float32)
    for span, unit in zip(spans(sizes), units, strict=True):
        average[span] *= np.float32(unit)
    return average
