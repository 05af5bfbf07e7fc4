"""The default scan: this round's step against recent certified steps.

Only ratios are used, so no constant depends on the model's width or the learning rate.
"""

import numpy as np

from fedwarden.client.defence.findings import Finding
from fedwarden.client.model.checkpoint import Checkpoint

# One layer's step varies more than the whole model's, and one label's more again.
LAYER_FACTOR, LABEL_FACTOR = 2, 3
RECENT = slice(-6, -1)
STEADY_TOLERANCE = 0.3


def scan(after: Checkpoint, limit: float) -> Finding:
    """Raise an alarm if the step to `after` is over `limit` times the usual one."""
    if len(after.steps) < 2:
        return Finding(verdict="clean")  # Nothing to compare with; the first audit covers it.
    layers, rows = np.hsplit(after.steps, [after.layout.layers])
    whole = np.linalg.norm(layers, axis=1)
    # While steps are still shrinking fast, the median lags behind them.
    ratio = _ratios(whole, min(np.median(whole[RECENT]), 1.5 * whole[-2]), limit)
    by_layer = _ratios(layers, np.median(layers[RECENT], axis=0), limit)
    by_label = rows[-1]
    if rows.size:  # With skewed data a label's row moves only when its holders take part.
        by_label = _ratios(rows, np.maximum(rows[RECENT].max(0), np.median(rows[RECENT])), limit)
    if not ratio <= 1 + (limit - 1) * _tolerance(whole[RECENT]):
        reason = f"the step is {ratio:.1f} times the usual size"
    elif not by_layer.max() <= LAYER_FACTOR * limit:
        reason = f"layer {by_layer.argmax()} moved {by_layer.max():.1f} times as far as usual"
    elif not by_label.max(initial=0) <= LABEL_FACTOR * limit:
        reason = f"label {by_label.argmax()} moved {by_label.max():.1f} times as far as usual"
    else:
        return Finding(verdict="clean")
    return Finding(verdict="alarm", reason=reason, labels=[by_label.argmax()] if rows.size else [])


def _tolerance(recent: np.ndarray) -> float:
    """How much of the limit's margin applies: more at the start, and less after steady steps."""
    if len(recent) < 5 or not recent.min() > 0:
        return 2 if len(recent) < 3 else 1
    return float(min(1, STEADY_TOLERANCE + 3.5 * (recent.max() / recent.min() - 1)))


def _ratios(sizes: np.ndarray, recent: np.ndarray | float, limit: float) -> np.ndarray:
    """The last of `sizes` over the usual size."""
    # Once the data is memorised, steps are tiny and erratic. One that would have been ordinary
    # not long before raises no alarm.
    usual = np.maximum(recent, 1.25 * np.median(sizes[:-1], axis=0) / limit)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(sizes[-1] == 0, 0, sizes[-1] / usual)
