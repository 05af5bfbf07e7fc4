"""How a vector is cut up: values into chunks of one ciphertext, chunks into message pieces."""

import numpy as np
from numpy.typing import NDArray

from fedwarden.common.secure_sum.bfv import DEGREE, PLAIN_BITS

TAGS = 3  # Checksums in each chunk; channel.py says why three.
LANE_BITS = PLAIN_BITS // 2  # Each coefficient holds two values.
SLOTS = DEGREE - TAGS
CHUNK_VALUES = 2 * SLOTS
PIECE_CHUNKS = 8  # 0.5 MiB up and 1 MiB down, well inside gRPC's default limit of 4 MiB.
PIECE_VALUES = PIECE_CHUNKS * CHUNK_VALUES


def chunk_count(values: int) -> int:
    return -(-values // CHUNK_VALUES)


def piece_count(values: int) -> int:
    return -(-values // PIECE_VALUES)


def chunks_in(piece: int, values: int) -> range:
    """Which chunks a piece carries; none for a piece past the end."""
    return range(chunk_count(values))[piece * PIECE_CHUNKS : (piece + 1) * PIECE_CHUNKS]


def pack(values: NDArray[np.int64]) -> NDArray[np.int64]:
    """Put two signed values in each coefficient, so that adding coefficients adds both."""
    return (values[SLOTS:] << LANE_BITS) + values[:SLOTS]


def unpack(slots: NDArray[np.int64]) -> NDArray[np.int64]:
    """Undo `pack` on coefficients that are known only modulo 2**PLAIN_BITS."""
    low = slots << (64 - LANE_BITS) >> (64 - LANE_BITS)
    high = (slots - low) << (64 - PLAIN_BITS) >> (64 - LANE_BITS)
    return np.concatenate([low, high])
