"""How a model's `state_dict` lies in one flat vector."""

import hashlib
import math
from functools import cached_property
from itertools import zip_longest
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from fedwarden.common.ledger.bounds import BUFFERS, PARAMETERS
from fedwarden.common.secure_sum.quantisation import spans


class Slot(BaseModel):
    """One tensor.

    Attributes:
        names: Its keys in the `state_dict`: several if weights are tied.
        kind: Parameters, buffers and variances are averaged. A fixed tensor, of integers or
            booleans, keeps its starting value.
        layer: Its place between input (0) and output.
    """

    model_config = ConfigDict(frozen=True)

    names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    kind: Literal["parameter", "buffer", "variance", "fixed"]
    layer: int

    @property
    def size(self) -> int:
        """How many real numbers it holds."""
        return math.prod(self.shape) * (2 if self.dtype.startswith("complex") else 1)

    def __str__(self) -> str:
        return f"{'='.join(self.names)} {list(self.shape)} {self.dtype} (layer {self.layer})"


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
        return self.model_dump_json().encode()

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.json_bytes).digest()

    @cached_property
    def sizes(self) -> list[int]:
        """The sizes of the tensors that are averaged."""
        return [slot.size for slot in self.slots if slot.kind != "fixed"]

    @cached_property
    def averaged(self) -> list[tuple[Slot, slice]]:
        """The tensors that are averaged, each with its place in the vector."""
        slots = (slot for slot in self.slots if slot.kind != "fixed")
        return list(zip(slots, spans(self.sizes), strict=True))

    @cached_property
    def groups(self) -> NDArray[np.intp]:
        """For each averaged tensor, whether it is bounded with the parameters or the buffers."""
        learned = [slot.kind == "parameter" for slot, _ in self.averaged]
        return np.where(learned, PARAMETERS, BUFFERS)

    def tensors_at(self, coordinates: NDArray[np.int64]) -> NDArray[np.intp]:
        """Which averaged tensor each of these places in the vector belongs to."""
        return np.searchsorted(np.cumsum(self.sizes), coordinates, "right")

    def learned_at(self, coordinates: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which of these places hold parameters."""
        return np.asarray(self.groups[self.tensors_at(coordinates)] == PARAMETERS)

    @cached_property
    def layers(self) -> int:
        return 1 + max(slot.layer for slot in self.slots)

    def difference(self, agreed: "Layout") -> str | None:
        """The first tensor in which this layout differs from the federation's, layers aside."""
        ours, theirs = ({slot.names[0]: slot for slot in layout.slots} for layout in (self, agreed))
        if ours.keys() == theirs.keys():
            pairs = zip_longest(self.slots, agreed.slots)
        else:
            pairs = zip_longest(
                (slot for name, slot in ours.items() if name not in theirs),
                (slot for name, slot in theirs.items() if name not in ours),
            )
        for here, there in pairs:
            if not (here and there) or here != there.model_copy(update={"layer": here.layer}):
                return (
                    f"this client has {here or 'nothing'} where the others have "
                    f"{there or 'nothing'}"
                )
        return None
