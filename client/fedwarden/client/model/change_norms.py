"""How far each layer and each row of the head moved in recent rounds, for the scan."""

import numpy as np
from numpy.typing import NDArray

from fedwarden.client.model.checkpoint import Checkpoint

ROUNDS_KEPT = 21  # The newest, and the twenty that the scan compares it with.
_BLOCK = 1 << 16  # This many squares of 24-bit numbers cannot overflow 64 bits.


def extended(
    model: Checkpoint, total: NDArray[np.int32], units: NDArray[np.float64]
) -> NDArray[np.float64]:
    """The model's `change_norms`, with a row for a sum whose tensors count in these units."""
    layout = model.layout
    layers, head_rows = [0.0] * layout.layers, []
    for (slot, span), unit in zip(layout.averaged, units.tolist(), strict=True):
        if slot.kind == "parameter":
            layers[slot.layer] += _sum_of_squares(total[span]) * unit * unit
            if layout.head in slot.names:
                rows = total[span].reshape(slot.shape[0], -1)
                head_rows = [_sum_of_squares(row) * unit * unit for row in rows]
    return np.array([*model.change_norms, np.sqrt(layers + head_rows)][-ROUNDS_KEPT:])


def _sum_of_squares(integers: NDArray[np.int32]) -> int:
    """Exact, unlike a sum of floats, whose order differs between processors."""
    blocks = (integers[i : i + _BLOCK].astype(np.int64) for i in range(0, len(integers), _BLOCK))
    return sum(int(block @ block) for block in blocks)
