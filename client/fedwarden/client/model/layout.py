"""How a model's `state_dict` lies in one flat vector."""

import hashlib
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import zip_longest
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from fedwarden.common.ledger.bounds import BUFFERS, PARAMETERS
from fedwarden.common.secure_sum.quantisation import spans

# Each further digit of a refined value has this many bits. A full roster's sum fits a lane.
DIGITS, DIGIT_BITS = 4, 15
UNBOUNDED = 2  # The group of those digits. They are clipped instead, and so can do no harm.
# What one step of a counter counts as, so that counters do not widen the bound on other buffers.
COUNTER_UNIT = 2.0**-10


class Slot(BaseModel):
    """One tensor.

    Attributes:
        names: Its keys in the `state_dict`: several if weights are tied.
        kind: Parameters, buffers and variances are averaged. So is how far a counter, of integers
            or booleans, has come from its starting value. A fixed tensor keeps that value. Frozen
            and local ones are in no checkpoint.
        layer: Its place between input (0) and output.
        refined: Further digits of each value are summed too, so that a tiny value beside a huge one
            stays right.
    """

    model_config = ConfigDict(frozen=True)

    names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    kind: Literal[
        "parameter", "buffer", "variance", "counter", "fixed", "frozen", "local", "digits"
    ]
    layer: int
    refined: bool = False

    @property
    def size(self) -> int:
        """How many real numbers it holds."""
        return math.prod(self.shape) * (2 if self.dtype.startswith("complex") else 1)

    def __str__(self) -> str:
        form = "" if self.kind == "local" else f" {list(self.shape)} {self.dtype}"
        role = self.kind if self.kind in ("frozen", "local") else f"layer {self.layer}"
        return f"{'='.join(self.names)}{form} ({role})"


class Layout(BaseModel):
    """Every tensor of a model, in the order of their names.

    Attributes:
        head: The weight that has one row for each label, if there is one.
    """

    model_config = ConfigDict(frozen=True)

    slots: tuple[Slot, ...]
    head: str | None

    @cached_property
    def json_bytes(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode()

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.json_bytes).digest()

    def of_kind(self, *kinds: str) -> list[Slot]:
        return [slot for slot in self.slots if slot.kind in kinds]

    @cached_property
    def tensors(self) -> list[tuple[Slot, slice]]:
        """The tensors that are averaged, each with its place in the vector."""
        slots = self.of_kind("parameter", "buffer", "variance", "counter")
        return list(zip(slots, spans([slot.size for slot in slots]), strict=True))

    @cached_property
    def refined(self) -> NDArray[np.int64]:
        """The places in the vector that have further digits."""
        parts = (np.arange(span.start, span.stop) for slot, span in self.tensors if slot.refined)
        return np.concatenate([np.empty(0, np.int64), *parts])

    @cached_property
    def digits(self) -> list[slice]:
        """Where each further digit of those lies, after the tensors. A model has zeros there."""
        start, count = self.tensors[-1][1].stop, len(self.refined)
        return [
            slice(start + n * count, start + (n + 1) * count) for n in range(DIGITS if count else 0)
        ]

    @cached_property
    def averaged(self) -> list[tuple[Slot, slice]]:
        """All that lies in the vector: the tensors, and then any further digits as one more."""
        if not self.digits:
            return self.tensors
        shape, span = (DIGITS, len(self.refined)), slice(self.digits[0].start, self.digits[-1].stop)
        digits = Slot(names=("a buffer",), shape=shape, dtype="float32", kind="digits", layer=0)
        return [*self.tensors, (digits, span)]

    @cached_property
    def sizes(self) -> list[int]:
        return [slot.size for slot, _ in self.averaged]

    @cached_property
    def groups(self) -> NDArray[np.intp]:
        """For each part of the vector, whether it is bounded with the parameters or the buffers."""
        special = {"parameter": PARAMETERS, "digits": UNBOUNDED}
        return np.array([special.get(slot.kind, BUFFERS) for slot, _ in self.averaged], np.intp)

    def tensors_at(self, coordinates: NDArray[np.int64]) -> NDArray[np.intp]:
        """Which averaged tensor each of these places in the vector belongs to."""
        return np.searchsorted(np.cumsum(self.sizes), coordinates, "right")

    def learned_at(self, coordinates: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which of these places hold parameters."""
        return np.asarray(self.groups[self.tensors_at(coordinates)] == PARAMETERS)

    @cached_property
    def layers(self) -> int:
        return 1 + max(slot.layer for slot in self.slots)

    def difference(self, agreed: Layout, plain: Callable[[str], str] = str) -> str | None:
        """The first tensor in which this layout differs from the federation's, layers aside.

        Args:
            plain: Gives a name without any wrapper's prefix.
        """
        ours, theirs = (
            {tuple(map(plain, slot.names)): slot for slot in layout.slots}
            for layout in (self, agreed)
        )
        pairs: Iterable[tuple[Slot | None, Slot | None]] = zip_longest(
            (slot for names, slot in ours.items() if names not in theirs),
            (slot for names, slot in theirs.items() if names not in ours),
        )
        if ours.keys() == theirs.keys():
            pairs = ((ours[names], theirs[names]) for names in ours)
        for here, there in pairs:
            # It does no harm to send what is frozen here, but nothing else can be left out.
            if (
                not (here and there)
                or (here.shape, here.dtype) != (there.shape, there.dtype)
                or (there.kind == "frozen" and here.kind != "frozen")
            ):
                return (
                    f"this client has {here or 'nothing'} where the others have "
                    f"{there or 'nothing'}"
                )
        return None
