"""Fixed point without a range to configure.

Each member marks, for each tensor, the power of two that bounds its change. The secure sum of the
marks is a histogram that names nobody, and every client derives the same ranges from it. A value
travels as a whole number of units, and a unit is a fixed share of its tensor's range.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from fedwarden.common.secure_sum.channel import ChecksumError
from fedwarden.common.secure_sum.chunks import BINS

LOWEST = -64  # Bin b holds changes below 2**(LOWEST + b). Bin 0 means "no change".
LARGEST = 2.0 ** (LOWEST + BINS - 1)
# Weights add up to 1, so a sum stays within one member's range: 2**22 units, plus rounding.
RANGE_BITS = 22
# The range follows the largest change, but no further than 2**12 times the median. A liar can
# therefore make the unit at most 64 times that of 16-bit fixed point over the median's range.
SPREAD_BITS = 12


def spans(sizes: Sequence[int]) -> Iterator[slice]:
    """Where each tensor lies in the flat vector."""
    return (slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0)))


def peaks(update: NDArray[np.float32], sizes: Sequence[int]) -> NDArray[np.float32]:
    """Each tensor's largest change; NaN if it holds one."""
    parts = (update[span] for span in spans(sizes))
    return np.array([np.maximum(p.max(initial=0), -p.min(initial=0)) for p in parts], np.float32)


def marks(largest: NDArray[np.float32]) -> NDArray[np.int32]:
    """One member's one-hot contribution to the histogram, from its `peaks`."""
    bins = np.where(largest > 0, np.maximum(np.frexp(largest)[1] - LOWEST, 1), 0)
    return np.eye(BINS, dtype=np.int32)[bins].ravel()


def ranges(histogram: NDArray[np.int32], members: int) -> NDArray[np.float32]:
    """Each tensor's range: the largest change that the sum will carry."""
    counts = histogram.reshape(-1, BINS)
    if (counts < 0).any() or (counts.sum(1) != members).any():
        raise ChecksumError("the scale sum does not hold one mark for each member")
    # Members who left a tensor alone say nothing about the size of its changes.
    below = counts[:, 1:].cumsum(1)
    changed = below[:, -1:]
    median, top = (2 * below >= changed).argmax(1), (below == changed).argmax(1)
    return np.asarray(np.ldexp(np.float32(1), LOWEST + 1 + np.minimum(top, median + SPREAD_BITS)))


def units(tensor_ranges: NDArray[np.float32]) -> NDArray[np.float64]:
    """What one unit of each tensor is worth."""
    return np.asarray(np.ldexp(tensor_ranges.astype(float), -RANGE_BITS))


def quantise(
    update: NDArray[np.float32],
    sizes: Sequence[int],
    tensor_ranges: NDArray[np.float32],
    weight: float,
) -> NDArray[np.int32]:
    """Clip to the ranges, weight, and round to whole units."""
    quantised = np.empty(len(update), np.int32)
    for span, limit in zip(spans(sizes), tensor_ranges, strict=True):
        part = np.clip(update[span], -limit, limit)
        part *= np.float32(weight * 2**RANGE_BITS / float(limit))
        quantised[span] = np.rint(part, out=part)
    return quantised


def restore(
    total: NDArray[np.int32], sizes: Sequence[int], tensor_ranges: NDArray[np.float32]
) -> NDArray[np.float32]:
    """The weighted average. Units are powers of two, so every host gets the same bits."""
    average = total.astype(np.float32)
    for span, limit in zip(spans(sizes), tensor_ranges, strict=True):
        average[span] *= np.ldexp(limit, -RANGE_BITS)
    return average
