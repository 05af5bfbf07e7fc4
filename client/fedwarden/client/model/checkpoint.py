"""A model as every client stores it, and the digest by which the ledger names it."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from fedwarden.client.model.layout import Layout

FORMAT = 1


class BadCheckpointError(ValueError):
    """Bytes that are not the checkpoint that the ledger names."""


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model, and how it changed in recent rounds.

    Attributes:
        values: The averaged tensors, as float32.
        fixed: The bytes of the other tensors.
        change_norms: One row for each recent round, oldest first: the norm of each layer's change,
            then of each head row's. The digest covers it, so a client that catches up can trust it.
        velocity: The last change to `values`, where the charter has server momentum.
        frozen: The digest of the frozen tensors, if there are any.
        local: This site's local tensors, as safetensors. They are no part of the digest, and are
            stored apart, so that they cannot be passed on with the model.
    """

    layout: Layout
    values: NDArray[np.float32]
    fixed: NDArray[np.uint8]
    change_norms: NDArray[np.float64]
    velocity: NDArray[np.float32] | None = None
    frozen: bytes = b""
    local: bytes = b""

    @cached_property
    def digest(self) -> bytes:
        return _digest(self._arrays())

    @classmethod
    def of_vector(cls, layout: Layout, values: NDArray[np.float32]) -> Checkpoint:
        """An inspection's vector, which is stored and passed on as a model is."""
        return cls(
            layout, values + np.float32(0), np.empty(0, np.uint8), np.empty((0, 0))
        )  # No -0.

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(self._arrays())

    @classmethod
    def from_bytes(cls, content: bytes, digest: bytes) -> Checkpoint:
        """Open a checkpoint. Nothing in it is interpreted until it matches `digest`."""
        try:
            arrays = safetensors.numpy.load(content)
        except safetensors.SafetensorError, ValueError, TypeError, KeyError, AttributeError:
            raise BadCheckpointError("it is not a checkpoint") from None
        if _digest(arrays) != digest:
            raise BadCheckpointError("its digest is not the one in the ledger")
        if arrays["format"].item() != FORMAT:
            raise BadCheckpointError("it needs another release of fedwarden")
        layout = _layout(arrays["layout"].tobytes())
        parts = arrays["values"], arrays["fixed"], arrays["steps"], arrays.get("velocity")
        checkpoint = cls(layout, *parts, frozen=bytes(arrays.get("frozen", b"")))
        checkpoint.__dict__["digest"] = digest
        return checkpoint

    def with_local(self, local: bytes) -> Checkpoint:
        checkpoint = replace(self, local=local)
        checkpoint.__dict__["digest"] = self.digest
        return checkpoint

    def splice(self, clean: Checkpoint, cut: int) -> Checkpoint:
        """This model's first `cut` layers with their buffers, and the rest from `clean`."""
        values = clean.values.copy()
        for slot, span in self.layout.averaged:
            if slot.layer < cut:
                values[span] = self.values[span]
        return replace(clean, values=values, local=self.local)

    @property
    def head(self) -> NDArray[np.float32] | None:
        """The head's weight, with one row for each label."""
        found = (pair for pair in self.layout.averaged if self.layout.head in pair[0].names)
        return next((self.values[span].reshape(slot.shape[0], -1) for slot, span in found), None)

    def _arrays(self) -> dict[str, NDArray[np.generic]]:
        return {
            "format": np.array([FORMAT], np.uint8),
            "layout": np.frombuffer(self.layout.json_bytes, np.uint8),
            "values": self.values,
            "fixed": self.fixed,
            "steps": self.change_norms,
            **({} if self.velocity is None else {"velocity": self.velocity}),
            **({"frozen": np.frombuffer(self.frozen, np.uint8)} if self.frozen else {}),
        }


@lru_cache(maxsize=4)
def _layout(json_bytes: bytes) -> Layout:
    return Layout.model_validate_json(json_bytes)


def _digest(arrays: dict[str, NDArray[np.generic]]) -> bytes:
    digest = hashlib.sha256(b"fedwarden checkpoint\0")
    for name, array in sorted(arrays.items()):
        digest.update(f"{name!r} {array.dtype.str} {list(array.shape)}\0".encode())
        digest.update(array.reshape(-1).data)
    return digest.digest()
