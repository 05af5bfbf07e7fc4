"""How the average update moves the model. Every client runs this, and gets the same bits."""

import numpy as np
from numpy.typing import NDArray

from fedwarden.client.model.checkpoint import Checkpoint

Vector = NDArray[np.float32]


def sgd(
    model: Checkpoint, average: Vector, rate: float, momentum: float
) -> tuple[Vector, Vector | None]:
    """FedAvgM: the new values, in the memory of `average`, and the new velocity.

    The rate and the momentum act on parameters. Buffers just take the average.
    """
    values, velocity = average, np.zeros_like(average) if momentum else None
    for slot, span in model.layout.averaged:
        if slot.kind == "parameter":
            values[span] *= np.float32(rate)
            if velocity is not None:
                if model.velocity is not None:
                    values[span] += np.float32(momentum) * model.velocity[span]
                velocity[span] = values[span]
        values[span] += model.values[span]
    return values, velocity
