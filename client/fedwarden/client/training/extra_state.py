"""Extra state that is no tensor. It stays at the site, stored as bytes among the local tensors."""

import io
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

_SUFFIX = " (saved)"


def pack(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The entries of a `state_dict` that are no tensors, less those that need code to load."""
    packed = {}
    for name, value in state.items():
        if not torch.is_tensor(value):
            with suppress(Exception):  # Pickling fails in as many ways as there are classes.
                torch.save(value, file := io.BytesIO())
                saved = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
                _load(saved, "cpu")
                packed[name + _SUFFIX] = saved
    return packed


def unstored(state: Mapping[str, Any], packed: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """The entries that `pack` left out, each with a note for the user."""
    return {
        name: f"{name} holds an object that only a pickle could store, so it is lost in a restart "
        "and is in no export. Return tensors, numbers, strings, lists and dicts from "
        "get_extra_state."
        for name, value in state.items()
        if not torch.is_tensor(value) and name + _SUFFIX not in packed
    }


def unpack(tensors: Mapping[str, torch.Tensor], device: str | None = "cpu") -> dict[str, Any]:
    """What `pack` put among these tensors. With no device, each part goes back where it was."""
    return {
        name.removesuffix(_SUFFIX): _load(saved, device)
        for name, saved in tensors.items()
        if name.endswith(_SUFFIX)
    }


def _load(saved: torch.Tensor, device: str | None) -> Any:
    return torch.load(io.BytesIO(saved.numpy().tobytes()), device, weights_only=True)
