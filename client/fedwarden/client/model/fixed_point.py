"""One cohort's fixed-point units, and what its bound comes to in them."""

import math

import numpy as np
from numpy.typing import NDArray

from fedwarden.client.model.layout import DIGIT_BITS, UNBOUNDED, Layout
from fedwarden.common.ledger.bounds import GROUPS, Pair
from fedwarden.common.ledger.cohort import Cohort
from fedwarden.common.secure_sum import declared, quantisation, signed

_FLOAT_ERROR = 1.00001  # Covers an honest member's float32 arithmetic many times over.


def norms(
    vector: NDArray[np.float32] | NDArray[np.int32],
    layout: Layout,
    units: NDArray[np.float64] | None = None,
) -> Pair:
    """The norms of a vector's parameters and of its buffers, given each tensor's unit."""
    squares = np.array([quantisation.squares(vector[span]) for _, span in layout.averaged])
    squares *= 1 if units is None else units * units
    return tuple(math.sqrt(math.fsum(squares[layout.groups == group])) for group in GROUPS)


class FixedPoint:
    """The same at every client, bit for bit.

    Attributes:
        units: What one unit of each tensor is worth. A liar can make them coarser only as far as
            its bound allows, and can never make them too fine for another member's values.
    """

    def __init__(self, cohort: Cohort, layout: Layout) -> None:
        self._cohort, self._layout = cohort, layout
        if cohort.signed:  # An inspection adds products across tensors, so they share one unit.
            ranges = self._by_tensor(tuple(map(cohort.limit, GROUPS)))
        else:
            ranges = np.zeros(len(layout.sizes))
            for name, declaration in cohort.declarations.items():
                peaks = declared.peaks_of(declaration.peaks, len(layout.sizes))
                peaks *= self._by_tensor(cohort.shrink(name))
                ranges += cohort.weights[name] * np.minimum(
                    peaks, self._by_tensor(cohort.norms(name))
                )
        self.units = quantisation.units_for(ranges)

    def quantise(self, member: str, update: NDArray[np.float32]) -> NDArray[np.int32]:
        """A member's update, brought within its bound and weighted, in whole units."""
        scale = self._cohort.weights[member] * self._by_tensor(self._cohort.shrink(member))
        layout, factors = self._layout, scale / self.units
        quantised = quantisation.quantise(update, layout.sizes, factors)
        if layout.digits:
            # In an update, the first digit's place holds what float32 dropped from each change.
            rest = update[layout.refined].astype(float) + update[layout.digits[0]]
            rest *= factors[layout.tensors_at(layout.refined)]
            places: list[NDArray[np.int64] | slice] = [layout.refined, *layout.digits]
            for place in places:
                quantised[place] = digit = np.rint(rest)
                rest = np.ldexp(rest - digit, DIGIT_BITS)
        return quantised

    def within_bound(self, sum_norms: Pair) -> bool:
        """Whether a sum with these norms could come from the declared updates."""
        cohort = self._cohort
        return all(
            sum_norms[group]
            <= _FLOAT_ERROR * cohort.limit(group) + len(cohort.members) * self._rounding(group)
            for group in GROUPS
        )

    def share(self, member: str, group: int) -> float:
        """In a signed sum: the norm in units that a member has declared, with its weight."""
        unit = self.units[self._layout.groups == group].max(initial=quantisation.SMALLEST_UNIT)
        return self._cohort.weights[member] * self._cohort.norms(member)[group] / float(unit)

    def member_limit(self, member: str, group: int) -> int:
        """In a signed sum: a norm in units that the member's honest upload cannot pass."""
        if group == UNBOUNDED:  # Only an opened sample's one coordinate is ever measured there.
            return 1 << DIGIT_BITS
        size = int(np.sum(self._layout.sizes, where=self._layout.groups == group))
        return math.ceil(_FLOAT_ERROR * self.share(member, group) + math.sqrt(size) / 2)

    def witness(self, total: NDArray[np.int64]) -> tuple[int, NDArray[np.float32]] | None:
        """If a signed sum breaks its bound: in which group, and along which vector."""
        groups = self._layout.groups.astype(np.int8).repeat(self._layout.sizes)
        for group in GROUPS:
            limit = sum(self.member_limit(name, group) for name in self._cohort.members)
            vector = signed.witness(np.where(groups == group, total, 0), limit)
            if vector is not None:
                return group, vector
        return None

    def _rounding(self, group: int) -> float:
        """The most that one member's rounding can add to a norm: half a unit in every value."""
        squares = self._layout.sizes * self.units * self.units
        return math.sqrt(math.fsum(squares[self._layout.groups == group])) / 2

    def _by_tensor(self, pair: Pair) -> NDArray[np.float64]:
        return np.asarray(np.array([*pair, 0], float)[self._layout.groups])
