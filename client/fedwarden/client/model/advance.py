"""From a model and a cohort's decrypted sum to the next model."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedwarden.client.model import change_norms, server_optimiser
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.model.layout import COUNTER_UNIT, DIGIT_BITS
from fedwarden.common.config.charter import MAX_MEMBERS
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
    _settle_buffers(values, model, total, units)
    norms = change_norms.extended(model, total, units * rate)
    return replace(model, values=values, velocity=velocity, change_norms=norms)


def _settle_buffers(
    values: NDArray[np.float32],
    model: Checkpoint,
    total: NDArray[np.int32],
    units: NDArray[np.float64],
) -> None:
    """Add the buffers' further digits, and keep counters whole and variances positive."""
    layout, at = model.layout, model.layout.refined
    change, largest = np.zeros(len(at)), MAX_MEMBERS * 2 ** (DIGIT_BITS - 1)
    for place in reversed(layout.digits):
        change = np.ldexp(change + total[place].clip(-largest, largest), -DIGIT_BITS)
        values[place] = 0
    values[at] = model.values[at] + (total[at] + change) * units[layout.tensors_at(at)]
    for slot, span in layout.tensors:
        if slot.kind == "counter":
            values[span] = np.rint(values[span] / COUNTER_UNIT) * COUNTER_UNIT + 0  # No -0.
        elif slot.kind == "variance":
            # Rounding could make a variance negative. One that was exactly zero may stay zero.
            floor = np.minimum(model.values[span], np.finfo(np.float32).tiny)
            np.maximum(values[span], floor, out=values[span])
