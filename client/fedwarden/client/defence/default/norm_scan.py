"""The default scan: how far this round moved the model, against how far recent rounds did.

Only ratios are used, so no constant depends on the model's width or the learning rate. The
constants were fitted to the lab's runs; docs/results.md gives the false alarms on other seeds.
"""

import numpy as np

from fedwarden.client.defence.findings import Finding
from fedwarden.client.model.checkpoint import Checkpoint

RECENT_ROUNDS = 5  # They set the usual size.
_RECENT = slice(-RECENT_ROUNDS - 1, -1)
# One layer's change varies more than the whole model's, and one label's more again, so the limit
# is multiplied by these.
LAYER_FACTOR, LABEL_FACTOR = 2, 3
# Early changes shrink so fast that their median lags. The usual size is at most this many times
# the previous round's.
LAG_LIMIT = 1.5
# Once the data is memorised, changes are tiny and erratic. One of up to this many times the median
# of all recorded rounds is never over the limit.
ORDINARY_SIZE = 1.25
# The margin between the usual size and the limit is doubled until this many rounds are recorded.
EARLY_ROUNDS, EARLY_MARGIN = 3, 2
# After rounds of one size it shrinks to this share, and grows back by this much for each unit by
# which the largest recent change exceeds the smallest.
STEADY_MARGIN, MARGIN_PER_SPREAD = 0.3, 3.5


def scan(after: Checkpoint, limit: float) -> Finding:
    """Raise an alarm if the change that led to `after` is over `limit` times the usual one."""
    if len(after.change_norms) < 2:
        return Finding(verdict="clean")  # Nothing to compare with; the first audit covers it.
    layers, rows = np.hsplit(after.change_norms, [after.layout.layers])
    whole = np.linalg.norm(layers, axis=1)
    ratio = _ratios(whole, min(np.median(whole[_RECENT]), LAG_LIMIT * whole[-2]), limit)
    by_layer = _ratios(layers, np.median(layers[_RECENT], axis=0), limit)
    by_label = rows[-1]
    if rows.size:  # With skewed data a label's row moves only when its holders take part.
        by_label = _ratios(rows, np.maximum(rows[_RECENT].max(0), np.median(rows[_RECENT])), limit)
    # Each test is written with `not`, so that a NaN raises the alarm.
    if not ratio <= 1 + (limit - 1) * _margin(whole[_RECENT]):
        reason = f"the model moved {ratio:.1f} times as far as usual"
    elif not by_layer.max() <= LAYER_FACTOR * limit:
        reason = f"layer {by_layer.argmax()} moved {by_layer.max():.1f} times as far as usual"
    elif not by_label.max(initial=0) <= LABEL_FACTOR * limit:
        reason = f"label {by_label.argmax()} moved {by_label.max():.1f} times as far as usual"
    else:
        return Finding(verdict="clean")
    return Finding(verdict="alarm", reason=reason, labels=[by_label.argmax()] if rows.size else [])


def _margin(recent: np.ndarray) -> float:
    """How much of the limit's margin applies: more at the start, and less after steady rounds."""
    if len(recent) < RECENT_ROUNDS or not recent.min() > 0:
        return EARLY_MARGIN if len(recent) < EARLY_ROUNDS else 1
    return float(min(1, STEADY_MARGIN + MARGIN_PER_SPREAD * (recent.max() / recent.min() - 1)))


def _ratios(sizes: np.ndarray, recent: np.ndarray | float, limit: float) -> np.ndarray:
    """The last of `sizes` over the usual size."""
    usual = np.maximum(recent, ORDINARY_SIZE * np.median(sizes[:-1], axis=0) / limit)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.where(sizes[-1] == 0, 0, sizes[-1] / usual))
