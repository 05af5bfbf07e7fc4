"""What every screening rule returns, and the checks and arithmetic that they share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
# For normal values, the standard deviation is this times the median absolute deviation.
MAD_TO_DEVIATION = 1.4826


@dataclass(frozen=True)
class Screened:
    """A rule's verdict on one round.

    Attributes:
        kept: Indices of the updates that count.
        update: Their aggregate, to add to the model.
        scores: How suspect each update is, higher for more. They order those that were left out.
    """

    kept: Indices
    update: Floats
    scores: Floats


Rule = Callable[[Floats, Floats, Floats], Screened]


class UpdateMatrix:
    """A rule's arguments, without the updates that are zero, NaN or infinite.

    Those would stall or steer the published rules. Indices given to `result` count among the rest.
    """

    def __init__(self, updates: ArrayLike, model: ArrayLike, weights: ArrayLike | None) -> None:
        every, self.model = np.asarray(updates, float), np.asarray(model, float)
        shares = np.ones(every.shape[:1]) if weights is None else np.asarray(weights, float)
        if every.ndim != 2 or (self.model.shape, shares.shape) != (
            every.shape[1:],
            every.shape[:1],
        ):
            raise ValueError(
                "updates, model and weights must have the shapes (clients, parameters), "
                f"(parameters,) and (clients,), not {every.shape}, {self.model.shape} and "
                f"{shares.shape}"
            )
        if not (np.isfinite(self.model).all() and np.isfinite(shares).all() and (shares > 0).all()):
            raise ValueError("the model must be finite, and every weight positive")
        with np.errstate(over="ignore", invalid="ignore"):
            norms = _norms(every)
        self._count, self._usable = len(every), np.flatnonzero(np.isfinite(norms) & (norms > 0))
        self.updates = every if len(self._usable) == len(every) else every[self._usable]
        self.norms, self.weights = norms[self._usable], shares[self._usable]

    def __len__(self) -> int:
        return len(self._usable)

    def result(self, kept: ArrayLike, scores: ArrayLike, clip: float = np.inf) -> Screened:
        """The weighted mean of the `kept` updates, each first shortened to at most `clip`."""
        chosen, all_scores = np.asarray(kept, np.intp), np.full(self._count, np.inf)
        all_scores[self._usable] = scores
        factors = np.zeros(len(self))
        factors[chosen] = self.weights[chosen] / self.weights[chosen].sum()
        update = (factors * np.minimum(1, clip / self.norms)) @ self.updates
        return Screened(self._usable[chosen], update, all_scores)


def cosines(vectors: Floats, others: Floats) -> Floats:
    """Between each row of `vectors` and each of `others`; 0 where either is zero."""
    lengths = np.outer(_norms(vectors), _norms(others))
    return np.asarray(vectors @ others.T / np.where(lengths > 0, lengths, 1))


def _norms(vectors: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)))
