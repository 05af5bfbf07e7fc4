"""Choosing the device that a client computes on."""

import torch

from fedwarden.common.errors import SetupError


def pick_device(name: str) -> torch.device:
    """The device called `name`; "auto" is CUDA when present."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return (torch.ones(1, device=name) + 1).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SetupError(f"cannot use device {name!r}: {error}. Try --device cpu.") from None
