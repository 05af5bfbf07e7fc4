"""The coarse sizes that a member declares in clear: its update's norms, and each tensor's peak.

Each is rounded up to a level, and a level stands for the same float on every host.
"""

import bisect
import math

import numpy as np
from numpy.typing import NDArray

LOWEST, HIGHEST = -64, 64  # Powers of two. Smaller changes are declared as the lowest.
LARGEST = 2.0 ** (HIGHEST - 1)  # A change that an update may not reach.
# Eighth roots of two, so that a norm is declared at most 9% too high. `pow` differs among hosts.
_ROOTS = 1.0, 1.0905, 1.1892, 1.2968, 1.4142, 1.5422, 1.6818, 1.834
MAX_NORM_LEVEL = len(_ROOTS) * (HIGHEST + 16 - LOWEST)  # 2**16 is the root of 4 billion values.
MAX_PEAK_LEVEL = (HIGHEST - LOWEST) // 2 + 1
MAX_PEAKS = 8192  # In a model with more tensors, neighbours share one, so that a statement fits.


def norm_level(norm: float) -> int:
    """The lowest level whose norm is at least this. Level 0 means no change."""
    return bisect.bisect_left(range(MAX_NORM_LEVEL + 1), norm, key=norm_of)


def norm_of(level: int) -> float:
    octave, root = divmod(level - 1, len(_ROOTS))
    return math.ldexp(_ROOTS[root], LOWEST + octave) if level else 0.0


def peak_count(tensors: int) -> int:
    return -(-tensors // _sharing(tensors))


def peak_levels(peaks: NDArray[np.float32]) -> bytes:
    """For each tensor, the power of four above its largest change. Level 0 means no change."""
    shared = np.maximum.reduceat(peaks, range(0, len(peaks), _sharing(len(peaks))))
    levels = np.maximum(np.frexp(shared)[1] - LOWEST + 1, 0) // 2 + 1
    return np.where(shared > 0, levels, 0).astype(np.uint8).tobytes()


def peaks_of(levels: bytes, tensors: int) -> NDArray[np.float64]:
    each = np.frombuffer(levels, np.uint8).astype(int).repeat(_sharing(tensors))[:tensors]
    return np.where(each > 0, np.ldexp(1.0, LOWEST + 2 * (each - 1)), 0)


def _sharing(tensors: int) -> int:
    return -(-tensors // MAX_PEAKS)
