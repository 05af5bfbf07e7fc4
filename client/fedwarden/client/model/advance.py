"""From a model and a cohort's decrypted sum to the next model."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedwarden.client.model import change_norms, server_optimiser
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.common.secure_sum import quantisation


def advance(
    model: Checkpoint,
    total: NDArray[np.int32],
    units: NDArray[np.float64],
    rate: float,
    momentum: float = 0,
) -> Checkpoint:
    """Apply a sum, given in each tensor's `units`, at the server's rate."""
    average = quantisation.restore(total, model.layout.sizes, units)
    values, velocity = server_optimiser.sgd(model, average, rate, momentum)
    norms = change_norms.extended(model, total, units * rate)
    return replace(model, values=values, velocity=velocity, change_norms=norms)
