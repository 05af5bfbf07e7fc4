"""How far each layer and each row of the head moved in recent rounds, for the scan."""

import numpy as np
from numpy.typing import NDArray

from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.common.secure_sum.quantisation import squares

ROUNDS_KEPT = 21  # The newest, and the twenty that the scan compares it with.


def extended(
    model: Checkpoint, total: NDArray[np.int32], units: NDArray[np.float64]
) -> NDArray[np.float64]:
    """The model's `change_norms`, with a row for a sum whose tensors count in these units."""
    layout = model.layout
    layers, head_rows = [0.0] * layout.layers, []
    for (slot, span), unit in zip(layout.averaged, units.tolist(), strict=True):
        if slot.kind == "parameter":
            layers[slot.layer] += squares(total[span]) * unit * unit
            if layout.head in slot.names:
                rows = total[span].reshape(slot.shape[0], -1)
                head_rows = [squares(row) * unit * unit for row in rows]
    return np.array([*model.change_norms, np.sqrt(layers + head_rows)][-ROUNDS_KEPT:])
