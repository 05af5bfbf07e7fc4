"""Screening rules as their authors published them, and two baselines.

Each takes `updates` (clients, parameters), the `model` that they change, and `weights` such as
sample counts. Where the authors' code gives 0/0, these give 0.
"""

import numpy as np
from numpy.typing import ArrayLike

from fedwarden.common.screening.result import Floats, Screened, UpdateMatrix, cosines

SAME_DIRECTION, FAR = 1e-6, 100  # Scope keeps a client from being its own neighbour this way.


def alignins(
    updates: ArrayLike,
    model: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    top: float = 0.3,
    direction_radius: float = 1.0,
    sign_radius: float = 1.0,
) -> Screened:
    """AlignIns: keep updates that are typical in direction and in signs, then clip them."""
    matrix = UpdateMatrix(updates, model, weights)
    if not matrix:
        return matrix.result([], [])
    scores = np.maximum(
        _deviations(direction_alignment(matrix)) / direction_radius,
        _deviations(sign_alignment(matrix, top)) / sign_radius,
    )
    # Two updates lie exactly one deviation from their median, and neither is the odd one.
    kept = np.flatnonzero(scores < 1) if len(matrix) > 2 else np.arange(len(matrix))
    radius = np.quantile(matrix.norms[kept], 0.5, method="lower") if len(kept) else np.inf
    return matrix.result(kept, scores, float(radius))


def direction_alignment(matrix: UpdateMatrix) -> Floats:
    """AlignIns's TDA: each update's cosine with the model."""
    return cosines(matrix.updates, matrix.model[None])[:, 0]


def sign_alignment(matrix: UpdateMatrix, top: float = 0.3) -> Floats:
    """AlignIns's MPSA: the share of each update's largest values that have the majority's sign."""
    signs = (matrix.updates > 0).view(np.int8) - (matrix.updates < 0).view(np.int8)
    agrees = signs == np.sign(signs.sum(0, np.int32)).astype(np.int8)
    count = max(1, int(top * signs.shape[1]))
    largest = (np.argpartition(np.abs(update), -count)[-count:] for update in matrix.updates)
    return np.array([row[at].mean() for row, at in zip(agrees, largest, strict=True)])


def _deviations(scores: Floats) -> Floats:
    spread = scores.std()
    return np.abs(scores - np.median(scores)) / (spread if spread > 1e-12 else np.inf)


def scope(
    updates: ArrayLike, model: ArrayLike, weights: ArrayLike | None = None, *, power: float = 2
) -> Screened:
    """Scope: walk from the most central update to its nearest neighbours. `kept` is the path."""
    matrix = UpdateMatrix(updates, model, weights)
    distances = scope_distances(matrix, power)
    scores = distances.sum(1)
    if (distances < SAME_DIRECTION).all():
        return matrix.result(range(len(matrix)), scores)
    distances[distances < SAME_DIRECTION] = FAR
    path = [int(distances.sum(1).argmin())]
    while (nearest := int(distances[path[-1]].argmin())) not in path:
        path.append(nearest)
    return matrix.result(path, scores)


def scope_distances(matrix: UpdateMatrix, power: float = 2) -> Floats:
    """Cosine distances between the updates' sharpened relative changes."""
    sharpened, before = np.zeros_like(matrix.updates), np.abs(matrix.model)
    for update, row in zip(matrix.updates, sharpened, strict=True):  # A row at a time, for memory.
        sizes = np.abs(matrix.model + update) + before
        np.divide(update, sizes, out=row, where=sizes > 0)
        np.copysign(np.abs(row) ** power, row, out=row)
    return 1 - cosines(sharpened, sharpened)


def median_clip(updates: ArrayLike, model: ArrayLike, weights: ArrayLike | None = None) -> Screened:
    """Keep every update, shortened to at most the median norm."""
    matrix = UpdateMatrix(updates, model, weights)
    radius = np.median(matrix.norms) if matrix else np.inf
    return matrix.result(range(len(matrix)), matrix.norms, float(radius))


def multi_krum(
    updates: ArrayLike,
    model: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    attackers: int | None = None,
) -> Screened:
    """Multi-Krum: drop the `attackers` updates that lie furthest from their nearest neighbours.

    By default that is the most that the rule tolerates, (clients - 3) / 2.
    """
    matrix = UpdateMatrix(updates, model, weights)
    count = len(matrix)
    dropped = max(0, (count - 3) // 2) if attackers is None else min(attackers, max(0, count - 1))
    squares = matrix.norms**2
    distances = squares[:, None] + squares - 2 * (matrix.updates @ matrix.updates.T)
    scores = np.sort(distances)[:, 1 : max(2, count - dropped - 1)].sum(1)
    return matrix.result(np.sort(np.argsort(scores, kind="stable")[: count - dropped]), scores)
